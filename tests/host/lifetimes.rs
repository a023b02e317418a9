//! Several threads in the past, and histories and connections that outlast a process.

use crate::commands::load_script_without_python;
use crate::cross::Program;
use crate::harness::{Server, samples};
use crate::support::gdb::Gdb;
use crate::support::{self, assert_in_order};

fn relay() -> Program {
    Program::build("relay.c", &["-O0", "-static", "-pthread"])
}

/// Runs a command once for each of relay.c's runners. Each time, it must stop in that runner's call of `take_turn`.
#[track_caller]
fn expect_turns(gdb: &mut Gdb, command: &str, runners: &[&str]) {
    for runner in runners {
        gdb.expect(command, &["take_turn ()"]);
        gdb.expect("bt 2", &["#1 ", &format!(" in {runner}_runner ()")]);
    }
}

#[test]
fn continues_meet_the_hits_of_all_threads_in_order_although_two_have_exited() {
    let program = relay();
    let mut gdb = program.serve().debug();
    gdb.run_all(&["tbreak done", "continue", "break take_turn"]);
    expect_turns(&mut gdb, "reverse-continue", &["third", "second", "first", "third", "second", "first"]);
    expect_turns(&mut gdb, "continue", &["second", "third", "first", "second", "third"]);
    gdb.expect("continue", &["No more reverse-execution history"]);
    gdb.run("delete");
    gdb.expect("continue", &["exited normally"]);
}

/// Returns the number of the instruction that each thread is at.
fn positions(gdb: &mut Gdb) -> Vec<u64> {
    let answer = gdb.run("thread apply all -q monitor info record");
    answer.lines().filter_map(|line| line.split_once("At instruction ")?.1.trim_end_matches('.').parse().ok()).collect()
}

#[test]
fn the_other_threads_stand_where_they_were_and_a_step_moves_one() {
    let program = relay();
    let mut gdb = program.serve().debug();
    gdb.run_all(&["tbreak done", "continue", "break take_turn"]);
    expect_turns(&mut gdb, "reverse-continue", &["third", "second", "first"]);
    let before = positions(&mut gdb);

    // It is the main thread's second turn, so the other two are in `run`, between their first turns and their second.
    let stacks = gdb.run("thread apply all bt");
    assert_eq!(stacks.matches(" in run (").count() + stacks.matches("#0  run (").count(), 3);
    assert_eq!(stacks.matches(" in first_runner ").count(), 1);
    assert!(!stacks.contains("second_runner") && !stacks.contains("third_runner"));

    gdb.run("reverse-stepi");
    let mut moves = Vec::from_iter(before.iter().zip(positions(&mut gdb)).map(|(before, after)| before - after));
    moves.sort_unstable();
    assert_eq!(moves, [0, 0, 1]);
}

#[test]
fn the_threads_of_a_file_are_ordered_where_it_has_timestamps() {
    let samples = samples();
    let server = Server::start("replay", |command| {
        command.arg(samples.join("workers.perf.data")).arg("--sysroot").arg(&samples)
    });
    let mut gdb = server.debug();
    gdb.run_all(&["break take_turn", "ignore 1 1000"]);
    gdb.expect("reverse-continue", &["No more reverse-execution history"]);
    gdb.expect("info breakpoints", &["already hit 100 times"]);
}

#[test]
fn history_can_be_walked_and_saved_after_the_exit() {
    let program = relay().with_args(&["42"]);
    let saved = program.directory.path().join("saved");
    let mut gdb = program.serve().debug();
    gdb.expect("continue", &["The process exited with code 052"]);
    gdb.expect("print $_exitcode", &["$1 = void\n"]);
    gdb.expect(&format!("monitor record save {}", saved.display()), &["Saved the history and a core to"]);
    gdb.run("break take_turn");
    expect_turns(&mut gdb, "reverse-continue", &["third", "second"]);
    gdb.run("delete");
    gdb.expect("continue", &["No more reverse-execution history"]);
    gdb.expect("continue", &["exited with code 052]"]);
    gdb.expect("print $_exitcode", &["$2 = 42\n"]);
    gdb.quit();
    assert!(support::wait(&mut gdb.server.child).unwrap().success());

    let mut replayed = Server::replay(&saved).debug();
    replayed.run("break take_turn");
    expect_turns(&mut replayed, "reverse-continue", &["third", "second"]);

    let mut unrecorded = program.serve_with(&["--no-record"]).debug();
    unrecorded.expect("continue", &["exited with code 052]"]);
    unrecorded.expect("print $_exitcode", &["$1 = 42\n"]);
}

#[test]
fn history_outlasts_a_fatal_signal() {
    let program = Program::build("accidents.c", &["-O0"]).with_args(&["null"]);
    let mut gdb = program.serve().debug();
    gdb.expect("continue", &["received signal SIGSEGV"]);
    gdb.expect("continue", &["The process terminated with signal SIGSEGV"]);
    gdb.run("reverse-stepi");
    gdb.expect("bt", &[" in dispatch (", " in main ("]);
    gdb.expect("continue", &["No more reverse-execution history"]);
    gdb.expect("continue", &["Program terminated with signal SIGSEGV"]);
}

#[test]
fn extended_remote_runs_the_program_again() {
    let program = relay();
    let mut server = program.serve();
    let mut gdb = Gdb::start();
    gdb.load_script();
    gdb.run_all(&[&format!("target extended-remote 127.0.0.1:{}", server.port), "break done"]);
    gdb.expect("continue", &["done ()"]);

    gdb.expect("run 7", &["done ()"]);
    gdb.run("tbreak take_turn");
    expect_turns(&mut gdb, "reverse-continue", &["third"]);
    gdb.expect("info record", &["(0 gaps)"]);
    gdb.run("delete");
    gdb.expect("continue", &["No more reverse-execution history"]);
    gdb.expect("continue", &["The process exited with code 07"]);
    gdb.expect("continue", &["exited with code 07]"]);
    gdb.expect("print $_exitcode", &["$1 = 7\n"]);

    // No process can have so high an id.
    gdb.expect_error("attach 2147483000", &["2147483000 failed"]);
    gdb.expect("starti", &["_start ("]);
    gdb.expect("kill", &["killed]"]);
    gdb.quit();
    assert!(support::wait(&mut server.child).unwrap().success());
    assert_in_order(&server.log(), &["2147483000"]);
}

#[test]
fn a_thread_can_be_stepped_back_while_another_is_on_a_breakpoint() {
    let program = relay();
    let mut gdb = program.serve().debug();
    gdb.run("break second_runner");
    gdb.expect("continue", &["Breakpoint 1, second_runner ()"]);
    gdb.run("thread 1");
    assert!(!gdb.run("reverse-stepi").contains("SIGTRAP"));
    gdb.expect("monitor info record", &["Replay in progress"]);
    gdb.expect("thread", &["Current thread is 1 "]);
    gdb.run("delete");
    assert!(!gdb.expect("continue", &["No more reverse-execution history"]).contains("SIGTRAP"));
    assert!(!gdb.expect("continue", &["exited normally"]).contains("SIGTRAP"));
}

fn waiting() -> Program {
    Program::build("waiting.c", &["-O0", "-static", "-pthread"])
}

#[test]
fn a_thread_that_waits_sees_memory_and_code_as_they_were_at_the_stop() {
    let expect_round_one = |gdb: &mut Gdb| {
        gdb.run_all(&["thread 1", "frame function main"]);
        gdb.expect("print total + 0 * calls", &[" = 20\n"]);
        gdb.expect("print calls", &[" = 2\n"]);
        gdb.expect("print/x *(int *) code", &[" = 0x52800020\n"]);
    };
    let program = waiting();
    // The waiting thread has run since the stop in one case, and not in the other.
    for later in ["tbreak hit if round == 4", "tbreak done"] {
        let mut gdb = program.serve().debug();
        gdb.run("break hit if round == 1");
        gdb.expect("continue", &["hit (round=1)"]);
        expect_round_one(&mut gdb);

        gdb.run(later);
        gdb.expect("continue", &["Temporary breakpoint 2, "]);
        gdb.expect("reverse-continue", &["hit (round=1)"]);
        expect_round_one(&mut gdb);

        gdb.run_all(&["monitor record goto end", "maintenance flush register-cache"]);
        gdb.expect("print calls = 9", &[" = 9\n"]);
    }
}

#[test]
fn a_jump_is_shown_while_another_thread_is_on_a_breakpoint() {
    let program = waiting();
    for has_python in [true, false] {
        let mut gdb = program.serve().debug();
        if has_python {
            gdb.load_script();
        } else {
            load_script_without_python(&mut gdb, &program);
        }
        gdb.run_all(&["break hit", "continue", "thread 1"]);
        gdb.expect("record goto begin", &[" in _start ()"]);
        gdb.expect("bt 1", &["#0 ", " in _start ()"]);
        gdb.expect("info breakpoints", &["already hit 1 time"]);
        gdb.expect("record stop", &["logs are deleted"]);
        gdb.expect("bt -1", &[" in main ()"]);
    }
}

#[test]
fn a_jump_takes_the_other_threads_along() {
    let program = relay();
    let mut gdb = program.serve().debug();
    gdb.load_script();
    gdb.run_all(&["tbreak done", "continue", "record goto begin", "break take_turn"]);
    expect_turns(&mut gdb, "continue", &["first", "second"]);
    // The bookmark is in a thread that has exited, and so is not listed at the end.
    gdb.run("bookmark");
    expect_turns(&mut gdb, "continue", &["third", "first", "second"]);
    gdb.run_all(&["thread 1", "record goto end", "goto-bookmark 1"]);
    expect_turns(&mut gdb, "continue", &["third", "first", "second"]);
}

#[test]
fn the_end_of_history_is_in_a_thread_that_is_alive_or_says_that_it_is_not() {
    let program = relay();
    let mut gdb = program.serve().debug();
    gdb.load_script();
    gdb.run_all(&["tbreak done", "continue", "tbreak third_runner"]);
    gdb.expect("reverse-continue", &["third_runner ()"]);
    gdb.expect("continue", &["No more reverse-execution history", "done ()"]);
    gdb.run("tbreak third_runner");
    gdb.expect("reverse-continue", &["third_runner ()"]);
    gdb.expect("record goto end", &["has exited"]);
}

#[test]
fn a_live_hit_is_not_reported_again_when_another_thread_returns_to_the_present() {
    let ways_back: [fn(&mut Gdb); 3] = [
        |gdb| gdb.run_all(&["record goto end"]),
        |gdb| gdb.run_all(&["record goto end", "thread 2", "print done()"]),
        |gdb| {
            gdb.expect("continue", &["]\ntake_turn () at"]);
            gdb.run("thread 1");
        },
    ];
    let program = relay();
    for return_to_the_present in ways_back {
        let mut gdb = program.serve().debug();
        gdb.load_script();
        gdb.run("break take_turn");
        expect_turns(&mut gdb, "continue", &["first", "second"]);
        expect_turns(&mut gdb, "reverse-continue", &["first"]);
        return_to_the_present(&mut gdb);
        expect_turns(&mut gdb, "continue", &["third"]);
    }
}

#[test]
fn a_watchpoint_warns_when_steps_have_parted_the_threads() {
    const WARNING: &str = "at different times";
    let program = waiting();
    let mut gdb = program.serve().debug();
    gdb.run_all(&["tbreak done", "continue", "reverse-stepi", "watch calls"]);
    assert!(!gdb.expect("reverse-continue", &["Old value = 5\nNew value = 4\n"]).contains(WARNING));
    assert!(!gdb.run("monitor record goto end").contains(WARNING));
    gdb.run_all(&["maintenance flush register-cache", "disable", "thread 1"]);

    // The steps go back through `pthread_join`, and so past all that the other thread did.
    loop {
        let answer = gdb.run("reverse-stepi");
        assert!(!answer.contains("No more reverse-execution history"));
        if answer.contains(" in clone (") {
            break;
        }
    }
    gdb.run("enable");
    gdb.expect("continue", &[WARNING]);
}
