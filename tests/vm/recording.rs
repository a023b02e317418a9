//! Sinks, buffers and permissions.

use crate::bench::Bench;
use crate::guest::GUEST_PORT;
use crate::support::assert_in_order;

pub const PARANOID: &str = "/proc/sys/kernel/perf_event_paranoid";
const YAMA: &str = "/proc/sys/kernel/yama/ptrace_scope";

/// A command that runs `command` as a user with no privileges, who may lock only what perf itself allows.
pub fn unprivileged(command: &str) -> String {
    format!("echo user:x:1000:1000::/tmp:/bin/sh >/etc/passwd && ulimit -l 0 && exec su user -c '{command}'")
}

#[test]
fn an_unknown_sink_is_refused_and_a_known_one_takes_over_the_recording() {
    let bench = Bench::take();
    let unknown = "there is no sink named etr. The sinks are: tmc_etf0, tmc_etr0";
    let (status, output) = bench.shell("etmdb run --listen :0 --sink etr ./journey");
    assert_eq!(status, 1);
    assert_in_order(&output, &[unknown]);

    let commands = [
        "stepi 3",
        "record btrace etm sink=etr",
        "stepi 2",
        // This one fails only after the old event has been closed.
        "record btrace etm buffer-size=4096M",
        "stepi 2",
        "info record",
        "record btrace etm sink=tmc_etf0 buffer-size=100000",
        "stepi 4",
        "info record",
        "record stop",
        "stepi",
        "info record",
    ];
    let expected = [
        unknown,
        "cannot set up a trace buffer of 4194304 KiB",
        "Source: CoreSight ETMv4.\nSink: tmc_etr0.\nBuffer size: 4096kB.\nRecorded 7 instructions",
        "(0 gaps)",
        "Sink: tmc_etf0.\nBuffer size: 128kB.\nRecorded 11 instructions",
        "(0 gaps)",
        "No recording is currently active",
    ];
    assert_in_order(&bench.debug("./journey", &commands), &expected);
}

#[test]
fn an_unprivileged_user_is_told_each_limit_and_gets_the_buffer_that_fits() {
    let bench = Bench::take();
    let (status, output) = bench.shell(&unprivileged("etmdb run --listen :0 ./journey"));
    assert_eq!(status, 1);
    assert_in_order(&output, &["kernel.perf_event_paranoid is 3", "sysctl kernel.perf_event_paranoid=2"]);

    bench.shell(&format!("echo 2 >{PARANOID}"));
    let (status, output) = bench.shell(&unprivileged("etmdb run --listen :0 --buffer-size 4M ./journey"));
    assert_eq!(status, 1);
    assert_in_order(&output, &["4096 KiB does not fit the limit on locked memory", "ulimit -l"]);

    let server = bench.start(&unprivileged(&format!("etmdb run --listen 0.0.0.0:{GUEST_PORT} ./journey")));
    assert_in_order(&server.wait_for_output("Listening on"), &["512 KiB instead of 4096 KiB", "ulimit -l"]);
    let transcript = bench.gdb(&["stepi 5", "info record"]);
    assert_in_order(&transcript, &["Buffer size: 512kB.\nRecorded 5 instructions", "(0 gaps)"]);
    assert_eq!(server.wait(), 0);
    bench.shell(&format!("echo 3 >{PARANOID}"));
}

#[test]
fn what_cannot_be_debugged_is_refused_with_the_reason() {
    let bench = Bench::take();
    // The second is journey with x86-64's e_machine.
    bench.shell(
        "cp journey foreign && printf '\\76' | dd of=foreign bs=1 seek=18 conv=notrunc; cp journey data; chmod -x data",
    );
    let idle = bench.start("exec ./features-static idle");
    idle.wait_for_output("idle");
    let attach = format!("etmdb attach --listen :0 {}", idle.pid());
    let refused = |command: &str, reason: &str| {
        let (status, output) = bench.shell(command);
        assert_eq!(status, 1, "{output}");
        assert_in_order(&output, &[reason]);
    };
    refused("etmdb run --listen :0 ./absent", "cannot run ./absent: No such file");
    refused("etmdb run --listen :0 journey", "write ./journey");
    refused("etmdb run --listen :0 ./foreign", "not an AArch64 program");
    refused("etmdb run --listen :0 ./data", "Permission denied");
    refused("etmdb attach --listen :0 4000000", "there is no such process");
    refused(&unprivileged(&attach), "belongs to another user");
    bench.shell(&format!("echo 1 >{YAMA}"));
    refused(&unprivileged("sleep 5 & etmdb attach --listen :0 $!; exit $?"), "sysctl kernel.yama.ptrace_scope=0");
    bench.shell(&format!("echo 0 >{YAMA}"));

    let server = bench.serve("attach", &idle.pid().to_string());
    refused(&attach, &format!("process {} is already tracing it", server.pid()));
    bench.gdb(&["kill"]);
    assert_eq!((server.wait(), idle.wait()), (0, 128 + 9));
}

#[test]
fn without_coresight_it_is_an_ordinary_server() {
    let bench = Bench::take();
    assert_eq!(bench.shell("rmmod fakecs").0, 0);
    let transcript = bench.debug("--no-record ./journey", &["record btrace etm", "break fibonacci", "continue"]);
    assert_in_order(&transcript, &["this machine cannot trace: no CPU has a tracer", "Breakpoint 1, fibonacci ("]);
    assert_eq!(bench.shell("insmod /lib/modules/fakecs.ko").0, 0);
}
