//! Jumps, edits, calls and signals from GDB, mixed with moves through the past.

use crate::cross::Program;

fn meddling() -> Program {
    Program::build("meddling.c", &["-O0", "-static"])
}

const WATCH_FLAG_FROM_THE_END: &[&str] = &["tbreak done", "continue", "reverse-stepi", "watch flag"];
/// The warning that a watchpoint's change was perhaps not made by the instruction that it stopped at.
const DOUBT: &str = "may be from beyond";

#[test]
fn a_watchpoint_finds_the_last_writer_again_after_a_jump() {
    let program = meddling();
    let (last_write, first_write) = ("Old value = 2\nNew value = 0\n", "Old value = 0\nNew value = 1\n");
    let mut gdb = program.serve().debug();
    gdb.load_script();
    gdb.run_all(WATCH_FLAG_FROM_THE_END);
    assert!(!gdb.expect("reverse-continue", &[last_write, "flag = 2;"]).contains(DOUBT));
    assert!(!gdb.run("record goto end").contains(DOUBT));
    assert!(!gdb.expect("reverse-continue", &[last_write, "flag = 2;"]).contains(DOUBT));
    assert!(!gdb.run("record goto begin").contains(DOUBT));
    assert!(!gdb.expect("continue", &[first_write]).contains(DOUBT));

    let mut gdb = program.serve().debug();
    gdb.run_all(WATCH_FLAG_FROM_THE_END);
    gdb.expect("reverse-continue", &[last_write]);
    gdb.run_all(&["monitor record goto end", "maintenance flush register-cache"]);
    gdb.expect("reverse-continue", &["old value may be stale", last_write, "flag = 2;"]);
    gdb.expect("reverse-continue", &[first_write]);
}

#[test]
fn a_watchpoint_does_not_credit_the_program_with_an_edit() {
    let program = meddling();
    let mut gdb = program.serve().debug();
    gdb.run_all(&["tbreak begin", "continue", "set var flag = 50"]);
    gdb.run_all(WATCH_FLAG_FROM_THE_END);
    assert!(!gdb.expect("reverse-continue", &["Old value = 2\nNew value = 0\n"]).contains(DOUBT));
    assert!(!gdb.expect("reverse-continue", &["New value = 50"]).contains(DOUBT));
    let answer = gdb.expect("reverse-continue", &[DOUBT, "Old value = 50", "flag = 1;"]);
    assert_eq!(answer.matches(DOUBT).count(), 1);
}

#[test]
fn a_pending_signal_waits_for_calls_and_gives_way_to_another() {
    let program = meddling();
    let mut gdb = program.serve().debug();
    gdb.expect("continue", &["signal SIGUSR1"]);
    gdb.run("reverse-stepi");
    gdb.expect("continue", &["No more reverse-execution history"]);
    gdb.expect("print branch(3)", &["$1 = 7\n"]);
    gdb.expect("continue", &["signal SIGUSR1"]);
    gdb.expect("continue", &["exited with code 012"]);

    let mut gdb = program.serve().debug();
    gdb.expect("continue", &["signal SIGUSR1"]);
    gdb.expect("print branch(3)", &["$1 = 7\n"]);
    gdb.run("reverse-stepi");
    gdb.expect("continue", &["No more reverse-execution history"]);
    gdb.expect("continue", &["signal SIGUSR1"]);
    gdb.expect("continue", &["exited with code 012"]);

    let mut gdb = program.serve().debug();
    gdb.expect("continue", &["signal SIGUSR1"]);
    gdb.run("reverse-stepi");
    gdb.expect("signal SIGUSR2", &["signal was not sent", "No more reverse-execution history"]);
    gdb.expect("signal SIGUSR2", &["exited with code 014"]);
}

#[test]
fn a_signal_that_a_jump_has_skipped_stays_skipped() {
    let program = meddling();
    let mut gdb = program.serve().debug();
    gdb.expect("continue", &["signal SIGUSR1"]);
    const AARCH64_SYS_GETPID: u32 = 172;
    // The thread makes its system call again, as a harmless one, and so comes to the pc of the signal by running.
    gdb.run_all(&["break *$pc", &format!("set $x8 = {AARCH64_SYS_GETPID}")]);
    gdb.expect("jump *$pc - 4", &["Breakpoint 1,"]);
    gdb.run_all(&["reverse-stepi", "stepi"]);
    gdb.expect("print branch(3)", &["$1 = 7\n"]);
    gdb.run("delete");
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn a_pending_signal_outlasts_the_connection() {
    let program = meddling();
    let server = program.serve();
    let mut first = server.connect();
    first.expect("continue", &["signal SIGUSR1"]);
    first.run("disconnect");

    let mut second = server.connect();
    second.expect("info program", &["It stopped with signal SIGUSR1"]);
    second.expect("continue", &["exited with code 012"]);
}

/// Returns the last word of the name of each frame whose pc is known.
fn frames(backtrace: &str) -> Vec<&str> {
    let lines = backtrace.lines().filter(|line| line.starts_with('#') && !line.contains(" <unavailable> in "));
    lines.map(|line| line.split(" (").next().unwrap().rsplit(' ').next().unwrap()).collect()
}

#[test]
fn the_backtrace_in_a_call_from_gdb_has_no_false_callers() {
    let program = meddling();
    let mut gdb = program.serve().debug();
    gdb.run_all(&["tbreak done", "continue", "print branch(3)", "reverse-stepi"]);
    assert_eq!(frames(&gdb.run("bt")), ["branch"]);
    gdb.run_all(&["tbreak leaf", "reverse-continue"]);
    assert_eq!(frames(&gdb.run("bt")), ["leaf", "branch"]);

    // GDB still knows where a call that has not returned was made.
    let mut gdb = program.serve().debug();
    gdb.run_all(&["tbreak done", "continue", "break leaf"]);
    gdb.expect_error("print branch(3)", &["stopped while in a function called from GDB"]);
    gdb.run("reverse-stepi");
    assert_eq!(frames(&gdb.run("bt")), ["leaf", "branch", "gdb>", "done", "main"]);
}

#[test]
fn a_register_that_cannot_be_written_says_why() {
    let program = meddling();
    let mut gdb = program.serve().debug();
    gdb.run_all(&["tbreak done", "continue", "reverse-stepi"]);
    gdb.expect_error("set var $x9 = 12345", &["The past cannot be changed."]);
}

#[test]
fn a_breakpoint_goes_with_its_library_when_another_takes_its_place() {
    let program = Program::build("reloading.c", &["-O0"]);
    let flags = ["-g", "-shared", "-fPIC", "-Wl,-Ttext-segment=0x60000000"];
    let first = program.compile("plugin.c", "first.so", &flags);
    let other = program.compile("plugin.c", "other.so", &[&flags[..], &["-Dplugin_entry=other_entry"]].concat());
    let program = program.with_args(&[&first, &other, &first, &other]);
    let mut gdb = program.serve().debug();
    gdb.run_all(&["set breakpoint pending on", "break plugin_entry"]);
    let mut expect_only = |command, pieces: &[&str]| {
        let answer = gdb.expect(command, pieces);
        assert!(!answer.contains("other_entry") && !answer.contains("SIGTRAP"));
    };
    expect_only("continue", &["plugin_entry (", "n=1)"]);
    expect_only("continue", &["plugin_entry (", "n=3)"]);
    expect_only("reverse-continue", &["plugin_entry (", "n=1)"]);
    expect_only("continue", &["No more reverse-execution history", "n=3)"]);
    expect_only("continue", &["exited normally"]);
}

#[test]
fn a_bookmark_is_refused_once_history_has_started_again() {
    let program = Program::build("rounds.c", &["-O0", "-static"]);
    let restart = ["monitor record stop", "stepi 9", "monitor record", "stepi"];
    // A round is about 20 kB of trace.
    let wrap_the_buffer = ["tbreak mark", "continue"];
    for loss in [&restart[..], &wrap_the_buffer] {
        let mut gdb = program.serve_with(&["--buffer-size", "8K", "--sink", "tmc_etf0"]).debug();
        gdb.run_all(&["tbreak add", "continue"]);
        gdb.expect("monitor bookmark", &["Saved bookmark 1"]);
        gdb.run_all(loss);
        gdb.expect_error("monitor goto-bookmark 1", &["its place is gone"]);
    }
}
