//! The calls that the four working threads of crew.c make, and those that GDB lists for them.

use crate::bench::{Bench, provoke};
use crate::support::assert_in_order;
use crate::support::gdb::Gdb;

/// Lets every thread make its calls, and returns what GDB printed meanwhile.
#[track_caller]
pub fn run_to_done(gdb: &mut Gdb) -> String {
    gdb.run("break done");
    gdb.expect("continue", &["Breakpoint 1, done ("])
}

/// Returns the initials of the functions that each thread calls.
pub fn expected_calls() -> [String; 4] {
    [0, 1, 2, 3].map(|seed: u32| {
        let next = |state: &u32| Some(state.wrapping_mul(1103515245).wrapping_add(12345));
        let states = std::iter::successors(Some(seed), next).skip(1).take(60);
        states.map(|state| ['r', 'g', 'b'][(state >> 16) as usize % 3]).collect()
    })
}

/// Returns each thread's answer to a command.
pub fn ask_each(gdb: &mut Gdb, command: &str) -> [String; 4] {
    // GDB numbers the threads in the order in which it hears of them.
    let threads = gdb.run("info threads");
    [0, 1, 2, 3].map(|hand| {
        let name = format!("\"hand{hand}\"");
        let line = threads.lines().find(|line| line.contains(&name)).unwrap_or_else(|| panic!("{name} is absent"));
        let number = line[1..].split_whitespace().next().unwrap();
        gdb.expect(&format!("thread apply {number} {command}"), &[&format!("{name}):\n")])
    })
}

/// Returns each thread's whole `record function-call-history`.
pub fn listings(gdb: &mut Gdb) -> [String; 4] {
    gdb.run("set record function-call-history-size unlimited");
    ask_each(gdb, "record function-call-history 1")
}

/// Returns the initials of the calls in each listing, with `|` for a gap.
pub fn calls_in(listings: &[String; 4]) -> [String; 4] {
    let initial = |line: &str| match line.split_whitespace().nth(1) {
        _ if line.starts_with("[gap") => Some('|'),
        Some(name @ ("red" | "green" | "blue")) => name.chars().next(),
        _ => None,
    };
    listings.each_ref().map(|listing| listing.lines().filter_map(initial).collect())
}

/// Adds a `|` for a loss at the start of a history, which only the thread's `info record` shows.
pub fn mark_late_starts(mut calls: [String; 4], statuses: &[String; 4]) -> [String; 4] {
    for (calls, status) in calls.iter_mut().zip(statuses) {
        if status.contains("History starts at") {
            calls.insert(0, '|');
        }
    }
    calls
}

/// Asserts that the selected thread has no gap, and that each working thread has exactly its calls.
#[track_caller]
pub fn assert_exact(gdb: &mut Gdb) {
    gdb.expect("info record", &["(0 gaps)"]);
    assert_eq!(calls_in(&listings(gdb)), expected_calls());
}

/// Asserts that a whole session with `etmdb run ARGUMENTS` is exact, and that `info record` has these pieces.
#[track_caller]
pub fn assert_run_is_exact(bench: &Bench, arguments: &str, status: &[&str]) {
    let mut gdb = bench.debug(arguments);
    run_to_done(&mut gdb);
    gdb.expect("info record", status);
    assert_exact(&mut gdb);
}

/// Returns each thread's calls, with `|` for a gap and for a loss at the start of its history.
pub fn calls_and_losses(gdb: &mut Gdb) -> [String; 4] {
    mark_late_starts(calls_in(&listings(gdb)), &ask_each(gdb, "info record"))
}

/// Asserts that nothing is wrong or missing, but where a thread has a gap.
#[track_caller]
pub fn assert_true_between_gaps(listed: &[String; 4]) {
    for (calls, expected) in listed.iter().zip(expected_calls()) {
        let runs: Vec<_> = calls.split('|').collect();
        let is_true = match runs[..] {
            [first, ref middle @ .., last] => {
                let rest = expected.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
                middle.iter().fold(rest, |rest, run| Some(rest?.split_once(run)?.1)).is_some()
            }
            _ => *calls == expected,
        };
        assert!(is_true, "{calls}\n{expected}");
    }
}

/// Asserts that some thread has a gap, and that nothing is wrong or missing anywhere else.
#[track_caller]
pub fn assert_exact_but_for_gaps(listed: &[String; 4]) {
    assert!(listed.iter().any(|calls| calls.contains('|')), "{listed:?}");
    assert_true_between_gaps(listed);
}

/// Asserts that a session with `etmdb run ARGUMENTS` is true between any gaps, and that `info record` has these pieces.
///
/// That is all that holds for events of single threads on a shared sink, where the drivers race.
#[track_caller]
pub fn assert_run_is_true(bench: &Bench, arguments: &str, status: &[&str]) {
    let mut gdb = bench.debug(arguments);
    run_to_done(&mut gdb);
    gdb.expect("info record", status);
    let calls = calls_and_losses(&mut gdb);
    assert!(calls.concat().contains(['r', 'g', 'b']), "{calls:?}");
    assert_true_between_gaps(&calls);
}

/// Has the board lose trace once, in the way that `fault` names. Returns what GDB printed as the process ran.
#[track_caller]
pub fn assert_loss_is_shown(bench: &Bench, fault: &str) -> String {
    // The fault waits for CPUs to meet in a sink, which is up to the scheduler.
    provoke(fault, || {
        bench.habits("");
        let mut gdb = bench.debug("--mode parallel ./crew move");
        // From here on, every thread's slice has one of its calls.
        gdb.run("tbreak red");
        gdb.expect("continue", &["Temporary breakpoint 1, red ("]);
        bench.habits(fault);
        gdb.run("break done");
        let said = gdb.expect("continue", &["Breakpoint 2, done ("]);
        if bench.losses() == 0 {
            return None;
        }
        assert_exact_but_for_gaps(&calls_and_losses(&mut gdb));
        assert_in_order(&listings(&mut gdb).concat(), &["the kernel dropped trace"]);
        Some(said)
    })
}
