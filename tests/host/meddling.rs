//! Jumps, edits, calls and signals from GDB, mixed with moves through the past.

use crate::cross::Program;
use crate::support::assert_in_order;
use crate::support::gdb::LOAD_SCRIPT;

fn meddling() -> Program {
    Program::build("meddling.c", &["-O0", "-static"])
}

const WATCH: &[&str] = &["tbreak done", "continue", "reverse-stepi", "watch flag"];

#[test]
fn a_watchpoint_finds_the_last_writer_again_after_a_jump() {
    let program = meddling();
    let last = "Old value = 2\nNew value = 0\n";
    let jumps = ["reverse-continue", "record goto end", "reverse-continue", "record goto begin", "continue"];
    let transcript = program.debug(&[&[LOAD_SCRIPT], WATCH, &jumps].concat());
    assert_in_order(&transcript, &[last, last, "flag = 2;", "Old value = 0\nNew value = 1\n"]);
    assert!(!transcript.contains("may be from beyond"), "{transcript}");

    let jump = ["reverse-continue", "monitor record goto end", "maintenance flush register-cache", "reverse-continue"];
    let transcript = program.debug(&[WATCH, &jump, &["reverse-continue"]].concat());
    assert_in_order(&transcript, &[last, "old value may be stale", "flag = 2;", "Old value = 0\nNew value = 1\n"]);
}

#[test]
fn a_watchpoint_does_not_credit_the_program_with_an_edit() {
    let edit = ["tbreak begin", "continue", "set var flag = 50"];
    let transcript = meddling().debug(&[&edit, WATCH, &["reverse-continue"; 3]].concat());
    assert_in_order(&transcript, &["New value = 50", "may be from beyond", "Old value = 50", "flag = 1;"]);
    assert_eq!(transcript.matches("may be from beyond").count(), 1, "{transcript}");
}

#[test]
fn a_pending_signal_waits_for_calls_and_gives_way_to_another() {
    let program = meddling();
    let (there_and_back, call) = (["reverse-stepi", "continue"], ["print branch(3)"]);
    for detour in [[&there_and_back[..], &call], [&call, &there_and_back]] {
        let transcript = program.debug(&[&["continue"], &detour.concat()[..], &["continue"; 3]].concat());
        let (_, rest) = transcript.split_once("$1 = 7\n").expect(&transcript);
        assert_in_order(rest, &["signal SIGUSR1", "exited with code 012"]);
    }
    let transcript = program.debug(&["continue", "reverse-stepi", "signal SIGUSR2", "signal SIGUSR2"]);
    assert_in_order(&transcript, &["signal was not sent", "No more reverse", "exited with code 014"]);
}

#[test]
fn a_signal_that_a_jump_has_skipped_stays_skipped() {
    // The thread makes its system call again, as a harmless one, and so comes to the pc of the signal by running.
    let again = ["continue", "break *$pc", "set $x8 = 172", "jump *$pc - 4"];
    let detour = ["reverse-stepi", "stepi", "print branch(3)", "delete", "continue"];
    let transcript = meddling().debug(&[&again[..], &detour].concat());
    assert_in_order(&transcript, &["signal SIGUSR1", "Breakpoint 1,", "$1 = 7", "exited normally"]);
}

#[test]
fn a_pending_signal_outlasts_the_connection() {
    let server = meddling().serve_with(&[]);
    assert_in_order(&server.gdb(&["continue", "disconnect"]), &["signal SIGUSR1"]);
    assert_in_order(&server.gdb(&["continue"; 3]), &["signal SIGUSR1", "exited with code 012"]);
}

#[test]
fn the_backtrace_in_a_call_from_gdb_has_no_false_callers() {
    let program = meddling();
    let frames = |text: &str| -> Vec<String> {
        let lines = text.lines().filter(|line| line.starts_with('#') && !line.contains(" <unavailable> in "));
        lines.map(|line| line.split(" (").next().unwrap().rsplit(' ').next().unwrap().into()).collect()
    };
    let start = ["tbreak done", "continue"];
    let finished = ["print branch(3)", "reverse-stepi", "bt", "tbreak leaf", "reverse-continue", "bt"];
    assert_eq!(frames(&program.debug(&[&start[..], &finished].concat())), ["branch", "leaf", "branch"]);
    // GDB still knows where a call that has not returned was made.
    let unfinished = ["break leaf", "print branch(3)", "reverse-stepi", "bt"];
    assert_eq!(frames(&program.debug(&[&start[..], &unfinished].concat())), ["leaf", "branch", "gdb>", "done", "main"]);
}

#[test]
fn a_register_that_cannot_be_written_says_why() {
    let transcript = meddling().debug(&["tbreak done", "continue", "reverse-stepi", "set var $x9 = 12345"]);
    assert_in_order(&transcript, &["The past cannot be changed."]);
}

#[test]
fn a_breakpoint_goes_with_its_library_when_another_takes_its_place() {
    let program = Program::build("reloading.c", &["-O0"]);
    let flags = ["-g", "-shared", "-fPIC", "-Wl,-Ttext-segment=0x60000000"];
    let first = program.compile("plugin.c", "first.so", &flags);
    let other = program.compile("plugin.c", "other.so", &[&flags[..], &["-Dplugin_entry=other_entry"]].concat());
    let start = ["set breakpoint pending on", "break plugin_entry", "continue", "continue"];
    let commands = [&start[..], &["reverse-continue", "continue", "continue", "continue"]].concat();
    let transcript = program.with_args(&[&first, &other, &first, &other]).debug(&commands);
    assert_in_order(&transcript, &["n=1)", "n=3)", "n=1)", "No more reverse", "exited normally"]);
    assert!(!transcript.contains("other_entry") && !transcript.contains("SIGTRAP"), "{transcript}");
}

#[test]
fn a_bookmark_is_refused_once_history_has_started_again() {
    let mark = ["tbreak turn", "continue", "monitor bookmark"];
    let again = ["monitor record stop", "stepi 9", "monitor record", "stepi"];
    for loss in [&again[..], &["tbreak mark", "continue"]] {
        let commands = [&mark[..], loss, &["monitor goto-bookmark 1"]].concat();
        assert_in_order(&Program::build("long_run.c", &["-static"]).debug(&commands), &["its place is gone"]);
    }
}
