//! Several threads in the past, and histories and connections that outlast a process.

use crate::cross::Program;
use crate::harness::{Server, etmdb, public_data, samples};
use crate::support::{self, assert_in_order, gdb};

/// Repeats a command, and prints the caller of each stop that has one.
fn callers(command: &str, count: usize) -> String {
    format!(
        "python [(gdb.execute('{command}'), print('by', gdb.newest_frame().older().name())) for _ in range({count})]"
    )
}

fn printed_callers(transcript: &str) -> Vec<&str> {
    transcript.lines().filter_map(|line| line.strip_prefix("by ")?.strip_suffix("_runner")).collect()
}

fn relay() -> Program {
    Program::build("relay.c", &["-O0", "-static", "-pthread"])
}

#[test]
fn continues_meet_the_hits_of_all_threads_in_order_although_two_have_exited() {
    let (back, forward) = (callers("reverse-continue", 6), callers("continue", 5));
    let commands = ["tbreak done", "continue", "break take_turn", &back, &forward, "continue", "delete", "continue"];
    let transcript = relay().debug(&commands);
    let expected =
        ["third", "second", "first", "third", "second", "first", "second", "third", "first", "second", "third"];
    assert_eq!(printed_callers(&transcript), expected, "{transcript}");
    assert_in_order(&transcript, &["No more reverse-execution history", "exited normally"]);
}

#[test]
fn the_other_threads_stand_where_they_were_and_a_step_moves_one() {
    let back = callers("reverse-continue", 3);
    let commands = [
        "tbreak done",
        "continue",
        "break take_turn",
        &back,
        "thread apply all -q monitor info record",
        "thread apply all bt",
    ];
    let step = ["echo step\\n", "reverse-stepi", "thread apply all -q monitor info record"];
    let transcript = relay().debug(&[&commands[..], &step].concat());
    let (before, after) = transcript.split_once("by first_runner").unwrap().1.split_once("step\n").unwrap();
    // It is the main thread's second turn, so the other two are in `run`, between their first turns and their second.
    assert_eq!(before.matches(" in run (").count() + before.matches("#0  run (").count(), 3, "{transcript}");
    assert_eq!(before.matches(" in first_runner ").count(), 1, "{transcript}");
    assert!(!before.contains("second_runner") && !before.contains("third_runner"), "{transcript}");

    let positions = |text: &str| -> Vec<u64> {
        text.lines()
            .filter_map(|line| line.split_once("At instruction ")?.1.trim_end_matches('.').parse().ok())
            .collect()
    };
    let mut moves: Vec<u64> =
        positions(before).iter().zip(positions(after)).map(|(before, after)| before - after).collect();
    moves.sort_unstable();
    assert_eq!(moves, [0, 0, 1], "{transcript}");
}

#[test]
#[ignore = "needs the public traces"]
fn the_threads_of_a_file_are_ordered_where_it_has_timestamps() {
    let samples = samples();
    let server = Server::start("replay", |command| {
        command.arg(samples.join("workers.perf.data")).arg("--sysroot").arg(&samples)
    });
    let transcript = server.gdb(&["break take_turn", "ignore 1 1000", "reverse-continue", "info breakpoints"]);
    assert_in_order(&transcript, &["already hit 100 times"]);

    let transcript = Server::replay(&public_data("traces/juno_r1_1")).gdb(&["reverse-continue", "monitor info record"]);
    assert_in_order(&transcript, &["no timestamps order the threads", "At instruction 1."]);
}

#[test]
fn history_can_be_walked_and_saved_after_the_exit() {
    let program = relay().with_args(&["42"]);
    let saved = program.directory.path().join("saved");
    let (back, save) = (callers("reverse-continue", 2), format!("monitor record save {}", saved.display()));
    let commands = [
        "continue",
        "print $_exitcode",
        &save,
        "break take_turn",
        &back,
        "delete",
        "continue",
        "continue",
        "print $_exitcode",
    ];
    let mut server = program.serve_with(&[]);
    let transcript = server.gdb(&commands);
    assert_eq!(printed_callers(&transcript), ["third", "second"], "{transcript}");
    assert_in_order(
        &transcript,
        &["The process exited with code 052", "$1 = void", "Saved the history to", "exited with code 052]", "$2 = 42"],
    );
    assert!(support::wait(&mut server.child).unwrap().success());
    let replayed = Server::replay(&saved).gdb(&["break take_turn", &back]);
    assert_eq!(printed_callers(&replayed), ["third", "second"], "{replayed}");

    let unrecorded = program.serve_with(&["--no-record"]).gdb(&["continue", "print $_exitcode"]);
    assert_in_order(&unrecorded, &["exited with code 052]", "$1 = 42"]);
}

#[test]
fn history_outlasts_a_fatal_signal() {
    let program = Program::build("accidents.c", &["-O0"]).with_args(&["null"]);
    let transcript = program.debug(&["continue", "continue", "reverse-stepi", "bt", "continue", "continue"]);
    assert_in_order(
        &transcript,
        &[
            "SIGSEGV",
            "The process terminated with signal SIGSEGV",
            " in dispatch ",
            " in main ",
            "Program terminated with signal SIGSEGV",
        ],
    );
}

#[test]
fn extended_remote_runs_the_program_again() {
    let program = relay();
    let mut server = program.serve_with(&[]);
    let (target, back) = (format!("target extended-remote 127.0.0.1:{}", server.port), callers("reverse-continue", 1));
    let commands =
        [gdb::LOAD_SCRIPT, &target, "break done", "continue", "run 7", "tbreak take_turn", &back, "info record"];
    let ending =
        ["delete", "continue", "continue", "continue", "print $_exitcode", "attach 2147483000", "starti", "kill"];
    let transcript = gdb::run(&[&commands[..], &ending].concat());
    assert_in_order(
        &transcript,
        &["done ()", "done ()", "by third_runner", "(0 gaps)", "$1 = 7", "2147483000 failed", "_start", "killed]"],
    );
    assert!(support::wait(&mut server.child).unwrap().success());
    assert_in_order(&server.log(), &["2147483000"]);
}

#[test]
fn a_thread_can_be_stepped_back_while_another_is_on_a_breakpoint() {
    let look = ["monitor info record", "thread"];
    let commands =
        [&["break second_runner", "continue", "thread 1", "reverse-stepi"], &look[..], &["delete", "c", "c"]];
    let transcript = relay().debug(&commands.concat());
    let expected =
        ["second_runner ()", "Replay in progress", "Current thread is 1 ", "No more reverse", "exited normally"];
    assert_in_order(&transcript, &expected);
    assert!(!transcript.contains("SIGTRAP"), "{transcript}");
}

fn waiting() -> Program {
    Program::build("waiting.c", &["-O0", "-static", "-pthread"])
}

#[test]
fn a_thread_that_waits_sees_memory_and_code_as_they_were_at_the_stop() {
    let look = [
        "thread 1",
        "frame function main",
        "echo @",
        "print total + 0 * calls",
        "print calls",
        "print/x *(int *) code",
        "echo @",
    ];
    let live = [&["break hit if round == 1", "continue"], &look[..]].concat();
    // It has run since in the one case, and not in the other.
    for later in ["tbreak hit if round == 4", "tbreak done"] {
        let back = [&[later, "continue", "reverse-continue"], &look[..], &["monitor record goto end"]].concat();
        let edit = ["maintenance flush register-cache", "print calls = 9"];
        let transcript = waiting().debug(&[&live[..], &back, &edit].concat());
        assert_in_order(
            &transcript,
            &[
                "@$1 = 20\n$2 = 2\n$3 = 0x52800020\n@",
                "hit (round=1)",
                "@$4 = 20\n$5 = 2\n$6 = 0x52800020\n@",
                "$7 = 9",
            ],
        );
    }
}

#[test]
fn a_jump_is_shown_while_another_thread_is_on_a_breakpoint() {
    let program = waiting();
    let plain = program.directory.path().join("etmdb.gdb");
    std::fs::write(&plain, support::succeed(etmdb().args(["gdb-script", "--no-python"]))).unwrap();
    for script in [gdb::LOAD_SCRIPT, &format!("source {}", plain.display())] {
        let jump = ["thread 1", "record goto begin", "bt 1", "info breakpoints", "record stop", "bt -1"];
        let transcript = program.debug(&[&[script, "break hit", "continue"], &jump[..]].concat());
        assert_in_order(&transcript, &["#0 ", " in _start ()", "already hit 1 time", "deleted", " in main ()"]);
    }
}

#[test]
fn a_jump_takes_the_other_threads_along() {
    let start = [gdb::LOAD_SCRIPT, "tbreak done", "continue", "record goto begin", "break take_turn"];
    let (two, three) = (callers("continue", 2), callers("continue", 3));
    // The bookmark is in a thread that has exited, and so is not listed at the end.
    let again = [&two, "bookmark", &three, "thread 1", "record goto end", "goto-bookmark 1", &three];
    let transcript = relay().debug(&[&start[..], &again].concat());
    let expected = ["first", "second", "third", "first", "second", "third", "first", "second"];
    assert_eq!(printed_callers(&transcript), expected, "{transcript}");
}

#[test]
fn the_end_of_history_is_in_a_thread_that_is_alive_or_says_that_it_is_not() {
    let back = ["tbreak third_runner", "reverse-continue"];
    let commands =
        [&[gdb::LOAD_SCRIPT, "tbreak done", "continue"][..], &back, &["continue"], &back, &["record goto end"]];
    let transcript = relay().debug(&commands.concat());
    assert_in_order(&transcript, &["third_runner ()", "No more reverse", "done ()", "third_runner ()", "has exited"]);
}

#[test]
fn a_live_hit_is_not_reported_again_when_another_thread_returns_to_the_present() {
    let (live, back, on) = (callers("continue", 2), callers("reverse-continue", 1), callers("continue", 1));
    for way_back in
        [&["record goto end"][..], &["record goto end", "thread 2", "print done()"], &["continue", "thread 1"]]
    {
        let commands = [&[gdb::LOAD_SCRIPT, "break take_turn", &live, &back], way_back, &[&on]];
        let transcript = relay().debug(&commands.concat());
        assert_eq!(printed_callers(&transcript), ["first", "second", "first", "third"], "{transcript}");
        assert!(way_back[0] != "continue" || transcript.contains("]\ntake_turn () at"), "{transcript}");
    }
}

#[test]
fn a_watchpoint_warns_when_steps_have_parted_the_threads() {
    let start = ["tbreak done", "continue", "reverse-stepi", "watch calls"];
    // Back through `pthread_join`, and so past all that the other thread did.
    let part = "python while gdb.newest_frame().name() != 'clone': gdb.execute('reverse-stepi', to_string=True)";
    let search =
        ["reverse-continue", "monitor record goto end", "maintenance flush register-cache", "disable", "echo @"];
    let transcript = waiting().debug(&[&start[..], &search, &["thread 1", part, "enable", "continue"]].concat());
    let warnings: Vec<_> = transcript.split('@').map(|text| text.contains("at different times")).collect();
    assert_eq!((warnings.first(), warnings.last()), (Some(&false), Some(&true)), "{transcript}");
}
