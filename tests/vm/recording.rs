//! Sinks, buffers and permissions.

use crate::bench::{Bench, PARANOID, unprivileged};
use crate::guest::GUEST_PORT;
use crate::support::assert_in_order;

const YAMA: &str = "/proc/sys/kernel/yama/ptrace_scope";

#[test]
fn an_unknown_sink_is_refused_and_a_known_one_takes_over_the_recording() {
    let bench = Bench::take();
    let unknown = "there is no sink named etr. The sinks are: tmc_etf0, tmc_etr0";
    bench.assert_refused("etmdb run --listen :0 --sink etr ./journey", &[unknown]);

    let mut gdb = bench.debug("./journey");
    gdb.run("stepi 3");
    gdb.expect_error("record btrace etm sink=etr", &[unknown]);
    gdb.run("stepi 2");
    // This request fails only after the old event has been closed.
    gdb.expect_error("record btrace etm buffer-size=4096M", &["cannot set up a trace buffer of 4194304 KiB"]);
    gdb.run("stepi 2");
    let status = "Source: CoreSight ETMv4.\nSink: tmc_etr0.\nBuffer size: 4096kB.\nRecorded 7 instructions";
    gdb.expect("info record", &[status, "(0 gaps)"]);
    gdb.run_all(&["record btrace etm sink=tmc_etf0 buffer-size=100000", "stepi 4"]);
    gdb.expect("info record", &["Sink: tmc_etf0.\nBuffer size: 128kB.\nRecorded 11 instructions", "(0 gaps)"]);
    gdb.run_all(&["record stop", "stepi"]);
    gdb.expect("info record", &["No recording is currently active"]);
}

#[test]
fn an_unprivileged_user_is_told_each_limit_and_gets_the_buffer_that_fits() {
    let bench = Bench::take();
    let reasons = ["kernel.perf_event_paranoid is 3", "sysctl kernel.perf_event_paranoid=2"];
    bench.assert_refused(&unprivileged("etmdb run --listen :0 ./journey"), &reasons);

    bench.set(PARANOID, 2);
    let reasons = ["4096 KiB does not fit the limit on locked memory", "ulimit -l"];
    bench.assert_refused(&unprivileged("etmdb run --listen :0 --buffer-size 4M ./journey"), &reasons);

    let server = bench.start(&unprivileged(&format!("etmdb run --listen 0.0.0.0:{GUEST_PORT} ./journey")));
    assert_in_order(&server.wait_for_output("Listening on"), &["512 KiB instead of 4096 KiB", "ulimit -l"]);
    let mut gdb = bench.session(server);
    gdb.run("stepi 5");
    gdb.expect("info record", &["Buffer size: 512kB.\nRecorded 5 instructions", "(0 gaps)"]);
}

#[test]
fn what_cannot_be_debugged_is_refused_with_the_reason() {
    let bench = Bench::take();
    // `foreign` is journey with x86-64's e_machine.
    bench.succeed(
        "cp journey foreign && printf '\\76' | dd of=foreign bs=1 seek=18 conv=notrunc; cp journey data; chmod -x data",
    );
    let idle = bench.start("exec ./features-static idle");
    idle.wait_for_output("idle");
    let attach = format!("etmdb attach --listen :0 {}", idle.pid());
    let refused = |command: &str, reason: &str| bench.assert_refused(command, &[reason]);
    refused("etmdb run --listen :0 ./absent", "cannot run ./absent: No such file");
    refused("etmdb run --listen :0 journey", "write ./journey");
    refused("etmdb run --listen :0 ./foreign", "not an AArch64 program");
    refused("etmdb run --listen :0 ./data", "Permission denied");
    refused("etmdb attach --listen :0 4000000", "there is no such process");
    refused(&unprivileged(&attach), "belongs to another user");
    bench.set(YAMA, 1);
    let attach_to_sibling = "sleep 1000 & etmdb attach --listen :0 $!; status=$?; kill $!; exit $status";
    refused(&unprivileged(attach_to_sibling), "sysctl kernel.yama.ptrace_scope=0");

    let server = bench.serve("attach", &idle.pid().to_string());
    refused(&attach, &format!("process {} is already tracing it", server.pid()));
    bench.session(server).expect("kill", &["killed]"]);
    assert_eq!(idle.wait(), 128 + 9);
}

#[test]
fn without_coresight_it_is_an_ordinary_server() {
    let bench = Bench::take();
    bench.unload("coresight_etm4x");
    let mut gdb = bench.debug("--no-record ./journey");
    gdb.expect_error("record btrace etm", &["this machine cannot trace: no CPU has a tracer"]);
    gdb.run("break fibonacci");
    gdb.expect("continue", &["Breakpoint 1, fibonacci ("]);
}
