//! Every thread's history, under each topology of sinks, and with each way of losing trace.

use crate::bench::Bench;
use crate::guest::GUEST_PORT;
use crate::recording::{PARANOID, unprivileged};
use crate::support::assert_in_order;

pub const PARAMETERS: &str = "/sys/module/fakecs/parameters";
const DEVICES: &str = "/sys/bus/coresight/devices";

pub const LIST_CALLS: &[&str] = &[
    "break done",
    "continue",
    "info threads",
    "info record",
    "set record function-call-history-size unlimited",
    "thread apply 2-5 record function-call-history 1",
];

/// The initials of the functions that a thread of crew.c calls.
pub fn expected_calls(number: u32) -> String {
    let states = std::iter::successors(Some(number), |state| Some(state.wrapping_mul(1103515245).wrapping_add(12345)));
    states.skip(1).take(60).map(|state| ['r', 'g', 'b'][(state >> 16) as usize % 3]).collect()
}

/// The same from each thread's listing, with `|` for a gap. One at the start shows only in a later `info record`.
pub fn listed_calls(transcript: &str) -> Vec<String> {
    let initial = |line: &str| match line.split_whitespace().nth(1) {
        _ if line.starts_with("[gap") => Some('|'),
        Some(name @ ("red" | "green" | "blue")) => name.chars().next(),
        _ => None,
    };
    let listing = |number| {
        let (_, rest) = transcript.split_once(&format!("\"hand{number}\"):\n")).expect(transcript);
        let (_, status) = transcript.rsplit_once(&format!("\"hand{number}\"):\n")).unwrap();
        let starts_late = status.split("\nThread ").next().unwrap().contains("History starts at");
        let calls = rest.lines().take_while(|line| !line.starts_with("Thread ")).filter_map(initial);
        starts_late.then_some('|').into_iter().chain(calls).collect()
    };
    (0..4).map(listing).collect()
}

#[track_caller]
pub fn assert_exact(transcript: &str) {
    assert_eq!(listed_calls(transcript), Vec::from_iter((0..4).map(expected_calls)), "{transcript}");
    assert_in_order(transcript, &["(0 gaps)"]);
}

/// Some thread has a gap, and nothing is wrong or missing anywhere else.
#[track_caller]
pub fn assert_exact_but_for_gaps(transcript: &str) {
    let listed = listed_calls(transcript);
    assert!(listed.iter().any(|calls| calls.contains('|')), "{listed:?}\n{transcript}");
    for (calls, expected) in listed.iter().zip((0..4).map(expected_calls)) {
        let runs: Vec<_> = calls.split('|').collect();
        let is_true = match runs[..] {
            [first, .., last] => expected.starts_with(first) && expected.ends_with(last),
            _ => *calls == expected,
        };
        assert!(is_true && runs.iter().all(|run| expected.contains(run)), "{calls}\n{expected}\n{transcript}");
    }
}

/// The rig loses trace once, in the way that `fault` names.
#[track_caller]
pub fn assert_loss_is_shown(bench: &Bench, fault: &str) -> String {
    let transcript = bench.debug(&format!("./crew move {PARAMETERS}/{fault}"), LIST_CALLS);
    assert_eq!(bench.shell(&format!("cat {PARAMETERS}/{fault}")).1, "0\n", "{fault} did not occur");
    assert_exact_but_for_gaps(&transcript);
    assert_in_order(&transcript, &["the kernel dropped trace"]);
    transcript
}

#[track_caller]
pub fn assert_refused(bench: &Bench, command: &str, reasons: &[&str]) {
    let (status, output) = bench.shell(command);
    assert_eq!(status, 1, "{output}");
    assert_in_order(&output, reasons);
}

#[test]
fn threads_run_in_parallel_on_a_shared_sink() {
    let bench = Bench::take();
    let transcript = bench.debug("./crew move", &[LIST_CALLS, &["record save /tmp/crew.etmdb"]].concat());
    assert_exact(&transcript);
    assert_in_order(&transcript, &["Sink: tmc_etr0.", "Mode: parallel. Threads share the sink"]);
    assert_exact(&bench.debug("--sink tmc_etf0 ./crew move", LIST_CALLS));

    let replay = bench.serve("replay", "crew.etmdb");
    assert_exact(&bench.gdb(&LIST_CALLS[2..]));
    assert_eq!(replay.wait(), 0);
}

#[test]
fn a_shared_sinks_unreported_losses_are_gaps() {
    let bench = Bench::take();
    assert_loss_is_shown(&bench, "skip_copy");
    assert_loss_is_shown(&bench, "stale");
    assert_in_order(&assert_loss_is_shown(&bench, "refuse"), &["could not start a tracer"]);
}

#[test]
fn a_ring_that_wraps_leaves_each_thread_its_newest_calls() {
    let commands = [LIST_CALLS, &["thread apply 2-5 info record"]].concat();
    let transcript = Bench::take().debug("--buffer-size 8K ./crew move", &commands);
    for (number, calls) in (0..).zip(listed_calls(&transcript)) {
        let (newest, expected) = (calls.rsplit('|').next().unwrap(), expected_calls(number));
        assert!(newest.len() < expected.len() && expected.ends_with(newest), "{calls}\n{expected}\n{transcript}");
        // The loss is a gap if some older trace was read in time, and otherwise the start of history.
        assert!(calls.contains('|'), "{transcript}");
    }
    assert_in_order(&transcript, &["the trace buffer wrapped"]);
}

#[test]
fn threads_take_turns_in_exact_mode_and_one_that_escapes_has_gaps() {
    let bench = Bench::take();
    let transcript = bench.debug("--no-record ./crew stay", &[&["record btrace etm mode=exact"], LIST_CALLS].concat());
    assert_exact(&transcript);
    assert_in_order(&transcript, &["pinned to CPU 1", "Mode: exact.", "hide races. Pinned to CPU 1."]);

    let transcript = bench.debug("--mode exact ./crew move", LIST_CALLS);
    assert_exact_but_for_gaps(&transcript);
    assert_in_order(&transcript, &["A thread ran on CPU 0, which is not traced. The program sets its own affinity"]);
}

#[test]
fn threads_that_have_exited_keep_their_names_and_their_calls() {
    let bench = Bench::take();
    let commands = ["break done", "continue", "record save /tmp/left.etmdb", "break red", "reverse-continue"];
    assert_in_order(
        &bench.debug("./crew leave", &commands),
        &["Breakpoint 1, done", " \"hand", "hit Breakpoint 2, red"],
    );
    let replay = bench.serve("replay", "left.etmdb");
    assert_exact(&bench.gdb(&LIST_CALLS[2..]));
    assert_eq!(replay.wait(), 0);
}

#[test]
fn tracing_survives_an_exec_by_another_thread() {
    let bench = Bench::take();
    for mode in ["parallel", "exact"] {
        let transcript = bench.debug(&format!("--mode {mode} ./crew exec"), &["continue", "reverse-stepi", "x/i $pc"]);
        assert_in_order(&transcript, &["is executing new program: /tmp/features-static", "SIGSEGV", "blr"]);
    }
}

#[test]
fn pins_are_undone_in_children_and_on_each_way_out() {
    let bench = Bench::take();
    let masks =
        |pid: &str| bench.shell(&format!("cat /proc/{pid}/task/*/status | sed -n 's/^Cpus_allowed_list:.//p'")).1;
    let server = bench.serve("run", "--mode exact ./crew wait");
    bench.gdb(&["break done", "continue", "detach"]);
    assert_eq!(server.wait(), 0);
    let output = server.wait_for_output("child ");
    let child = output.split_once("child ").unwrap().1.split('.').next().unwrap();
    let pid = bench.shell(&format!("cut -d' ' -f4 /proc/{child}/stat")).1.trim().to_owned();
    assert_eq!((masks(child), masks(&pid)), ("0-1\n".into(), "0-1\n".repeat(5)));

    let server = bench.serve("attach", &format!("--cpus 0 {pid}"));
    assert_eq!(masks(&pid), "0\n".repeat(5));
    bench.shell(&format!("kill {}", server.pid()));
    assert_eq!((server.wait(), masks(&pid)), (0, "0-1\n".repeat(5)));
    bench.shell(&format!("kill {pid} {child}"));
}

#[test]
fn per_core_sinks_need_no_context_ids_and_serve_two_recordings() {
    let bench = Bench::take();
    bench.rewire("topology=per-core");
    let other = bench.start("exec etmdb run --listen :0 ./journey");
    other.wait_for_output("Listening on");
    let packets = ["maintenance btrace packet-history 1,+10"];
    let transcript = bench.debug("--timestamps on ./crew move", &[LIST_CALLS, &packets].concat());
    assert_exact(&transcript);
    assert_in_order(&transcript, &["trace-on", "timestamp"]);
    assert_in_order(&transcript, &["Sink: tmc_etr0 for CPU 0, tmc_etr1 for CPU 1.", "Each CPU has its own sink"]);
    bench.shell(&format!("kill {}", other.pid()));
    assert_eq!(other.wait(), 0);

    let reasons = ["CPU 1 (no path to tmc_etr0)", "cpus=0", "sink=default"];
    assert_refused(&bench, "etmdb run --listen :0 --sink tmc_etr0 ./crew stay", &reasons);
    bench.rewire("");
}

#[test]
fn trbe_gives_raw_trace_and_a_collision_is_a_gap() {
    let bench = Bench::take();
    bench.rewire("topology=trbe");
    let transcript = bench.debug("./crew move", LIST_CALLS);
    assert_exact(&transcript);
    assert_in_order(&transcript, &["Source: CoreSight ETE.\nSink: trbe0 for CPU 0, trbe1 for CPU 1."]);
    assert_loss_is_shown(&bench, "collide");
    bench.rewire("");
}

#[test]
fn a_cpu_with_no_tracer_is_refused_until_the_process_is_kept_off_it() {
    let bench = Bench::take();
    bench.rewire("no_tracer=0");
    let start = ["record btrace etm", "record btrace etm cpus=1,5", "record btrace etm cpus=1"];
    let transcript = bench.debug("--no-record ./crew stay", &[&start, LIST_CALLS].concat());
    assert_in_order(&transcript, &["CPU 0 (no tracer)", "cpus=1", "CPU 5 (offline or absent)", "pinned to CPU 1"]);
    assert_exact(&transcript);
    bench.rewire("");
}

#[test]
fn a_sink_that_is_in_use_is_refused_with_the_reason() {
    let bench = Bench::take();
    let run = "etmdb run --listen :0 ./journey";
    let first = bench.serve("run", "--mode exact ./journey");
    assert_refused(&bench, run, &["another etmdb is recording into tmc_etr0"]);
    bench.shell(&format!("kill {}", first.pid()));
    assert_eq!(first.wait(), 0);

    let capture = |on| format!("echo {on} >{DEVICES}/tmc_etr0/enable_sink && echo {on} >{DEVICES}/etm0/enable_source");
    assert_eq!(bench.shell(&capture(1)).0, 0);
    assert_refused(&bench, run, &["CPUs 0-1 will not start", "enable_source"]);
    assert_eq!(bench.shell(&capture(0)).0, 0);
}

#[test]
fn in_a_pid_namespace_threads_need_exact_mode() {
    let bench = Bench::take();
    let contained = |options: &str| {
        let listen = format!("--listen 0.0.0.0:{GUEST_PORT}");
        format!("unshare -p -f --mount-proc etmdb run {listen} {options} ./crew stay")
    };
    assert_refused(&bench, &contained("--mode parallel"), &["PID namespace", "mode=exact"]);

    let server = bench.start(&contained(""));
    server.wait_for_output("Listening on");
    let again = ["thread 2", "info record", "record btrace etm"];
    let transcript = bench.gdb(&[&LIST_CALLS[..4], &again].concat());
    let expected =
        ["A new thread is not recorded", "(0 gaps)", "Mode: one thread.", "not being recorded", "mode=exact"];
    assert_in_order(&transcript, &expected);
    assert_eq!(server.wait(), 0);

    let server = bench.start(&contained("--mode exact"));
    server.wait_for_output("Listening on");
    assert_exact(&bench.gdb(LIST_CALLS));
    assert_eq!(server.wait(), 0);
}

#[test]
fn an_unprivileged_users_threads_share_the_locked_memory() {
    let bench = Bench::take();
    bench.shell(&format!("echo 2 >{PARANOID}"));
    let server = bench.start(&unprivileged(&format!("etmdb run --listen 0.0.0.0:{GUEST_PORT} ./crew move")));
    server.wait_for_output("Listening on");
    let transcript = bench.gdb(LIST_CALLS);
    assert_in_order(&transcript, &["256 KiB instead of 512 KiB"]);
    assert_exact(&transcript);
    assert_eq!(server.wait(), 0);
    bench.shell(&format!("echo 3 >{PARANOID}"));
}

#[test]
fn each_hit_is_counted_once_although_another_thread_visits_the_past() {
    let visit = ["continue", "thread 1", "reverse-stepi", "thread 1", "record goto end"];
    let commands = [&["break red"][..], &visit.repeat(3), &["ignore 1 1000", "break done", "continue", "info break"]];
    let transcript = Bench::take().debug("./crew stay", &commands.concat());
    let calls = (0..4).map(expected_calls).collect::<String>().matches('r').count();
    assert_in_order(&transcript, &["Breakpoint 2, done", &format!("already hit {calls} times")]);
    assert!(!transcript.contains("SIGTRAP"), "{transcript}");
}
