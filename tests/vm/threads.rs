//! Every thread's history, under each topology of sinks, and with each way of losing trace.

use crate::bench::{Bench, PARANOID, provoke, unprivileged};
use crate::crew::{
    ask_each, assert_exact, assert_exact_but_for_gaps, assert_loss_is_shown, assert_run_is_exact, assert_run_is_true,
    assert_true_between_gaps, calls_and_losses, calls_in, expected_calls, listings, mark_late_starts, run_to_done,
};
use crate::guest::GUEST_PORT;
use crate::stretches::{assert_stretches_ran, record, stretches};
use crate::support::assert_in_order;

const DEVICES: &str = "/sys/bus/coresight/devices";

#[test]
fn threads_run_in_parallel_on_a_shared_sink() {
    let bench = Bench::take();
    let mut gdb = bench.debug("--mode parallel ./crew move");
    run_to_done(&mut gdb);
    gdb.expect("info record", &["Sink: tmc_etr0.", "Mode: parallel. Threads share the sink"]);
    let calls = calls_and_losses(&mut gdb);
    assert_true_between_gaps(&calls);
    gdb.run("record save /tmp/crew.etmdb");
    gdb.end();

    assert_eq!(calls_and_losses(&mut bench.session(bench.serve("replay", "crew.etmdb"))), calls);
    assert_run_is_true(&bench, "--mode parallel --sink tmc_etf0 ./crew move", &["Sink: tmc_etf0."]);
}

#[test]
fn a_shared_sinks_unreported_losses_are_gaps() {
    let bench = Bench::take();
    assert_loss_is_shown(&bench, "skipped-copy=3");
    assert_loss_is_shown(&bench, "stale-copy=3");
    assert_in_order(&assert_loss_is_shown(&bench, "claimed-sink=3"), &["could not start a tracer"]);
}

#[test]
fn a_ring_that_wraps_leaves_each_thread_its_newest_calls() {
    let bench = Bench::take();
    // A thread that the scheduler has left until last can fit in the ring.
    let answers = provoke("a loss of calls in every thread", || {
        let mut gdb = bench.debug("--values off --mode parallel --buffer-size 8K ./crew move");
        run_to_done(&mut gdb);
        let (listings, statuses) = (listings(&mut gdb), ask_each(&mut gdb, "info record"));
        let calls = mark_late_starts(calls_in(&listings), &statuses);
        assert_true_between_gaps(&calls);
        let are_all_cut = calls.iter().zip(expected_calls()).all(|(calls, expected)| !calls.ends_with(&expected));
        are_all_cut.then(|| listings.concat() + &statuses.concat())
    });
    // The loss is a gap if some older trace was read in time, and otherwise the start of history.
    assert_in_order(&answers, &["the trace buffer wrapped"]);
}

#[test]
fn threads_take_turns_in_exact_mode_and_one_that_escapes_has_gaps() {
    let bench = Bench::take();
    let mut gdb = bench.debug("--no-record ./crew stay");
    gdb.expect("record btrace etm mode=exact", &["pinned to CPU 1"]);
    run_to_done(&mut gdb);
    gdb.expect("info record", &["Mode: exact.", "hide races. Pinned to CPU 1."]);
    assert_exact(&mut gdb);
    gdb.end();

    let mut gdb = bench.debug("--mode exact ./crew move");
    let warning = "A thread ran on CPU 0, which is not traced. The program sets its own affinity";
    assert_in_order(&run_to_done(&mut gdb), &[warning]);
    assert_exact_but_for_gaps(&calls_in(&listings(&mut gdb)));
}

#[test]
fn threads_that_have_exited_keep_their_names_and_their_calls() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./crew leave");
    run_to_done(&mut gdb);
    gdb.run_all(&["record save /tmp/left.etmdb", "break red"]);
    gdb.expect("reverse-continue", &[" \"hand", "hit Breakpoint 2, red ("]);
    gdb.end();

    assert_exact(&mut bench.session(bench.serve("replay", "left.etmdb")));
}

#[test]
fn tracing_survives_an_exec_by_another_thread() {
    for (board, options) in [("", ""), ("", "--mode exact"), ("--topology per-core", "--mode parallel")] {
        let bench = Bench::take_with(board);
        let mut gdb = bench.debug(&format!("{options} ./crew exec"));
        gdb.expect("continue", &["is executing new program: /tmp/features-static", "SIGSEGV"]);
        gdb.run("reverse-stepi");
        gdb.expect("x/i $pc", &["\tblr\t"]);
    }
}

#[test]
fn pins_are_undone_in_children_and_on_each_way_out() {
    let bench = Bench::take();
    let server = bench.serve("run", "--mode exact ./crew wait");
    let mut gdb = bench.connect();
    run_to_done(&mut gdb);
    gdb.expect("detach", &["detached]"]);
    assert_eq!(server.wait(), 0);
    let output = server.wait_for_output("child ");
    let child = output.split_once("child ").unwrap().1.split('.').next().unwrap();
    let pid = bench.succeed(&format!("cut -d' ' -f4 /proc/{child}/stat")).trim().to_owned();
    assert_eq!((bench.affinities(child), bench.affinities(&pid)), ("0-1\n".into(), "0-1\n".repeat(5)));

    let server = bench.serve("attach", &format!("--cpus 0 {pid}"));
    assert_eq!(bench.affinities(&pid), "0\n".repeat(5));
    bench.succeed(&format!("kill {}", server.pid()));
    assert_eq!((server.wait(), bench.affinities(&pid)), (0, "0-1\n".repeat(5)));
    bench.succeed(&format!("kill {pid} {child}"));
}

#[test]
fn per_core_sinks_need_no_context_ids_and_serve_two_recordings() {
    let bench = Bench::take_with("--topology per-core");
    let other = bench.start("exec etmdb run --listen :0 ./journey");
    other.wait_for_output("Listening on");
    let mut gdb = bench.debug("--timestamps on ./crew move");
    run_to_done(&mut gdb);
    gdb.expect("info record", &["Sink: tmc_etr0 for CPU 0, tmc_etr1 for CPU 1.", "Each CPU has its own sink"]);
    assert_exact(&mut gdb);
    gdb.expect("maintenance btrace packet-history 1,+10", &["trace-on", "timestamp"]);
    gdb.end();
    bench.succeed(&format!("kill {}", other.pid()));
    assert_eq!(other.wait(), 0);

    let reasons = ["CPU 1 (no path to tmc_etr0)", "cpus=0", "sink=default"];
    bench.assert_refused("etmdb run --listen :0 --sink tmc_etr0 ./crew stay", &reasons);
}

#[test]
fn trbe_gives_raw_trace_and_a_collision_is_a_gap() {
    let bench = Bench::take_with("--topology trbe");
    assert_run_is_exact(&bench, "./crew move", &["Source: CoreSight ETE.\nSink: trbe0 for CPU 0, trbe1 for CPU 1."]);

    // A TRBE that reaches the end of its buffer loses trace until the driver has taken its interrupt.
    let log = bench.step_log("./long-journey");
    let kept = stretches(&record(&bench, "--buffer-size 16K ./long-journey"), &[]);
    assert!(kept.len() > 1 && log.ends_with(kept.last().unwrap()), "{} stretches", kept.len());
    assert_stretches_ran(&kept, &log);
}

#[test]
fn a_cpu_with_no_tracer_is_refused_until_the_process_is_kept_off_it() {
    let bench = Bench::take_with("--no-tracer 0");
    let mut gdb = bench.debug("--no-record ./crew stay");
    gdb.expect_error("record btrace etm", &["CPU 0 (no tracer)", "cpus=1"]);
    gdb.expect_error("record btrace etm cpus=1,5", &["CPU 5 (offline or absent)"]);
    gdb.expect("record btrace etm cpus=1", &["pinned to CPU 1"]);
    run_to_done(&mut gdb);
    assert_exact(&mut gdb);
}

#[test]
fn a_sink_that_is_in_use_is_refused_with_the_reason() {
    let bench = Bench::take();
    let run = "etmdb run --listen :0 ./journey";
    let first = bench.serve("run", "--mode exact ./journey");
    bench.assert_refused(run, &["another etmdb is recording into tmc_etr0"]);
    bench.succeed(&format!("kill {}", first.pid()));
    assert_eq!(first.wait(), 0);

    let capture = |on| format!("echo {on} >{DEVICES}/tmc_etr0/enable_sink && echo {on} >{DEVICES}/etm0/enable_source");
    bench.succeed(&capture(1));
    bench.assert_refused(run, &["CPUs 0-1 will not start", "enable_source"]);
    bench.succeed(&capture(0));
}

#[test]
fn in_a_pid_namespace_threads_take_turns() {
    let bench = Bench::take();
    let contained = |options: &str| {
        let listen = format!("--listen 0.0.0.0:{GUEST_PORT}");
        format!("unshare -p -f --mount-proc etmdb run {listen} {options} ./crew stay")
    };
    bench.assert_refused(&contained("--mode parallel"), &["PID namespace", "mode=exact"]);

    let mut gdb = bench.session(bench.start(&contained("")));
    assert_in_order(&run_to_done(&mut gdb), &["The threads take turns", "PID namespace"]);
    assert_exact(&mut gdb);
}

#[test]
fn an_unprivileged_users_threads_share_the_locked_memory() {
    let bench = Bench::take_with("--topology per-core");
    bench.set(PARANOID, 2);
    let server = bench.start(&unprivileged(&format!("etmdb run --listen 0.0.0.0:{GUEST_PORT} ./crew move")));
    let mut gdb = bench.session(server);
    assert_in_order(&run_to_done(&mut gdb), &["256 KiB instead of 4096 KiB"]);
    assert_exact(&mut gdb);
}

#[test]
fn each_hit_is_counted_once_although_another_thread_visits_the_past() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./crew stay");
    gdb.run("break red");
    for _ in 0..3 {
        gdb.expect("continue", &["hit Breakpoint 1, red ("]);
        for command in ["thread 1", "reverse-stepi", "thread 1", "record goto end"] {
            assert!(!gdb.run(command).contains("SIGTRAP"));
        }
    }
    gdb.run_all(&["ignore 1 1000", "break done"]);
    gdb.expect("continue", &["Breakpoint 2, done ("]);
    let calls = expected_calls().concat().matches('r').count();
    gdb.expect("info breakpoints 1", &[&format!("already hit {calls} times")]);
}
