//! Each way in which a machine can keep etmdb from tracing, provoked for real, and what the user is told.

use crate::bench::{Bench, PARANOID, unprivileged};
use crate::crew::{assert_exact_but_for_gaps, assert_run_is_exact, calls_and_losses, run_to_done};
use crate::server::plant_traps;
use crate::support::assert_in_order;

fn run(options: &str) -> String {
    format!("etmdb run --listen :0 {options} ./journey")
}

#[test]
fn each_errno_of_a_blocked_system_call_has_its_cure() {
    let bench = Bench::take();
    for (errno, cure) in [
        (libc::EPERM, "CAP_PERFMON"),
        (libc::ENOSYS, "seccomp"),
        (libc::ENOENT, "Load the coresight modules again"),
        (libc::ENODEV, "gone offline"),
        (libc::ENOMEM, "out of memory"),
        (libc::ESRCH, "has exited"),
        (libc::E2BIG, "may be too old"),
    ] {
        bench.assert_refused(&format!("./hardship refuse {errno} {}", run("")), &[cure, "--no-record"]);
    }
    // The level is not to blame here.
    bench.set(PARANOID, 2);
    bench.assert_refused(&format!("./hardship refuse {} {}", libc::EACCES, run("")), &["a security module"]);
}

#[test]
fn the_kernel_and_whole_cpus_each_need_their_own_permission() {
    let bench = Bench::take();
    for (level, options, reasons) in [
        (3, "--scope cpu", ["tracing whole CPUs is not permitted", "perf_event_paranoid=0"]),
        (1, "--scope cpu", ["paranoid is 1", "perf_event_paranoid=0"]),
        (2, "--kernel on", ["tracing the kernel is not permitted", "perf_event_paranoid=1"]),
        (1, "--kernel on", ["/proc/kcore cannot be read", "as root"]),
    ] {
        bench.set(PARANOID, level);
        bench.assert_refused(&unprivileged(&run(options)), &reasons);
    }
    bench.set(PARANOID, 3);
    bench.set("/proc/sys/kernel/kptr_restrict", 2);
    bench.assert_refused(&run("--kernel on"), &["/proc/kallsyms", "kptr_restrict=1"]);
    bench.set("/proc/sys/kernel/kptr_restrict", 0);
    bench.assert_refused(&format!("unshare -pf --mount-proc {}", run("--scope cpu")), &["PID namespace"]);
}

#[test]
fn each_missing_module_is_named() {
    let bench = Bench::take();
    bench.unload("coresight_funnel");
    bench.assert_refused(&run(""), &["CPUs 0-1 (no path to a sink)", "funnel and replicator modules"]);
    bench.unload("coresight_tmc");
    bench.assert_refused(&run(""), &["no CoreSight sink", "coresight-tmc"]);
    bench.unload("coresight_etm4x coresight_etb10 coresight_trbe coresight");
    for command in [&run(""), "etmdb doctor"] {
        bench.assert_refused(command, &["no cs_etm PMU", "Load the coresight modules"]);
    }
}

#[test]
fn perf_and_a_second_etmdb_are_in_the_way_of_whole_cpus() {
    let bench = Bench::take();
    let busy = ["another tool is using CoreSight", "Stop it"];
    let perf = "perf record -q -N -B --no-bpf-event -o /dev/null -e cs_etm//u -C 1";
    bench.assert_refused(&format!("{perf} sh -c '{} >out 2>&1'; cat out; exit 1", run("")), &busy);

    let bench = Bench::take_with("--topology per-core");
    for (first, second) in [("--scope cpu --cpus 0", "--cpus 1"), ("--cpus 0", "--scope cpu --cpus 1")] {
        let first = bench.serve("run", &format!("{first} ./journey"));
        bench.assert_refused(&run(second), &busy);
        bench.succeed(&format!("kill {}", first.pid()));
        assert_eq!(first.wait(), 0);
    }
}

#[test]
fn every_way_out_leaves_an_attached_process_as_it_was() {
    let bench = Bench::take();
    let program = bench.start("exec ./features-static idle-thread");
    program.wait_for_output("idle");
    let pid = program.pid();
    let masks = || bench.affinities(pid);

    // Somewhere between too few to attach and enough to trace, it is the events that do not fit.
    let attach = format!("timeout 60 etmdb attach --stdio --cpus 1 {pid}");
    let squeeze = format!("for limit in $(seq 10 30); do (ulimit -n $limit; {attach}) && break; done");
    assert_in_order(&bench.shell(&squeeze).1, &["too many open files", "ulimit -Hn", "Recording ETM trace"]);
    assert_eq!(masks(), "0-1\n0-1\n");

    let server = bench.serve("attach", &format!("--mode exact {pid}"));
    assert_eq!(masks(), "1\n1\n");
    let mut gdb = bench.connect();
    plant_traps(&mut gdb);
    gdb.expect_error("monitor quietly maintenance internal-error", &[]);
    assert_eq!((server.wait(), masks()), (101, "0-1\n0-1\n".into()), "{}", server.output());

    let server = bench.serve("attach", &format!("--mode exact {pid}"));
    let mut gdb = bench.connect();
    plant_traps(&mut gdb);
    gdb.run("disconnect");
    server.wait_for_output("GDB has gone");
    assert_eq!(masks(), "0-1\n0-1\n");
    bench.succeed(&format!("kill {}", server.pid()));
    assert_eq!(server.wait(), 0);

    let server = bench.serve("attach", &format!("--scope cpu --cpus 0 {pid}"));
    assert_eq!(masks(), "0\n0\n");
    bench.succeed(&format!("kill -INT {}", server.pid()));
    assert_eq!((server.wait(), masks()), (0, "0-1\n0-1\n".into()));

    // The process would die of any breakpoint that was left.
    let mut gdb = bench.session(bench.serve("attach", &format!("--no-record {pid}")));
    gdb.run("set var released = 1");
    gdb.expect("detach", &["detached]"]);
    assert_eq!(program.wait(), 10);
}

#[test]
fn an_offline_cpu_is_left_out_and_is_a_gap_if_it_comes_back() {
    let bench = Bench::take();
    let online = |on: u8| bench.succeed(&format!("echo {on} >/sys/devices/system/cpu/cpu1/online"));
    online(0);
    bench.assert_refused(&run("--cpus 0-1"), &["CPU 1 (offline or absent)", "cpus=0"]);
    let (status, report) = bench.shell("etmdb doctor");
    assert!(status == 0 && report.contains("CPU 0") && !report.contains("CPU 1"), "{report}");
    assert_run_is_exact(&bench, "./crew move", &[]);

    for (scope, warning) in [("thread", "A thread ran on CPU 1, which is not traced"), ("cpu", "A CPU has come online")]
    {
        // Whole CPUs lose their events even if they are back before the process runs.
        online(u8::from(scope == "cpu"));
        let server = bench.serve("run", &format!("--scope {scope} ./crew move"));
        online(0);
        online(1);
        let mut gdb = bench.session(server);
        assert_in_order(&run_to_done(&mut gdb), &[warning]);
        assert_exact_but_for_gaps(&calls_and_losses(&mut gdb));
    }
}

#[test]
fn records_that_the_kernel_drops_are_a_gap_and_tracing_goes_on() {
    let bench = Bench::take();
    let mut gdb = bench.debug("--values off ./hardship flood");
    gdb.run("break done");
    gdb.expect("continue", &["Breakpoint 1, done ("]);
    // The loss can reach as far as this stop, so it is the next instruction that must be traced.
    gdb.run_all(&["delete", "stepi"]);
    assert!(!gdb.run("reverse-stepi").contains("gap"));
    gdb.expect("x/i $pc", &["<done>:\tret"]);
    gdb.expect("reverse-continue", &["the kernel dropped its records of the trace"]);
}
