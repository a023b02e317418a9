//! Watchpoints in the live program. The oracles are GDB's own watchpoints, which single-step, and those of the past.

use std::process::Command;

use super::Program;
use crate::harness::{Server, Session};
use crate::support::gdb::Gdb;
use crate::support::run;

const OLD_THREAD: &str = "with a thread";

fn program() -> Program {
    Program::build("watched.c", &["-static", "-pthread"])
}

/// Stops at the start of the function that the first argument names, with breakpoint 2 at the end of the program.
fn start_on(cpu: Option<&str>, program: &Program, args: &[&str]) -> Session {
    let server = Server::start("run", |command| {
        command.envs(cpu.map(|cpu| ("QEMU_CPU", cpu))).args(["--emulate", "--"]).arg(&program.path).args(args)
    });
    let mut gdb = server.debug();
    gdb.run_all(&[&format!("tbreak {}", args[0]), "continue", "break done"]);
    gdb
}

fn start(program: &Program, args: &[&str]) -> Session {
    start_on(None, program, args)
}

fn number(gdb: &mut Gdb, expression: &str) -> u64 {
    gdb.run(&format!("output (unsigned long long) ({expression})")).trim().parse().unwrap()
}

/// A stop at a watchpoint.
#[derive(Debug, PartialEq)]
struct Hit {
    pc: u64,
    /// The values that GDB has shown, the old one first.
    values: Vec<u64>,
}

/// Repeats `command` for as long as it stops at a watchpoint.
fn hits(gdb: &mut Gdb, command: &str) -> Vec<Hit> {
    let mut hits = Vec::new();
    loop {
        let answer = gdb.run(command);
        let values = answer.lines().filter_map(|line| line.split_once("alue = "));
        let values: Vec<u64> = values.map(|(_, value)| value.parse().expect(&answer)).collect();
        if values.is_empty() {
            return hits;
        }
        hits.push(Hit { pc: number(gdb, "$pc"), values });
        assert!(hits.len() < 50, "{hits:?}");
    }
}

fn hits_by_stepping(mut gdb: Session) -> Vec<Hit> {
    gdb.run_all(&["set can-use-hw-watchpoints 0", "watch area.word"]);
    hits(&mut gdb, "continue")
}

fn last_values(hits: &[Hit]) -> Vec<u64> {
    hits.iter().map(|hit| *hit.values.last().unwrap()).collect()
}

/// Returns the mnemonic of the A64 instruction before each hit.
fn instructions(gdb: &mut Gdb, hits: &[Hit]) -> Vec<String> {
    let mnemonic = |hit: &Hit| gdb.run(&format!("x/i {}", hit.pc - 4)).split('\t').nth(1).unwrap().trim().to_owned();
    hits.iter().map(mnemonic).collect()
}

/// Goes back from the end, and checks that the past has the same hits, on the other side of each instruction.
fn assert_same_in_reverse(gdb: &mut Gdb, live: &[Hit]) {
    gdb.expect("monitor info record", &["(0 gaps)"]);
    for hit in live.iter().rev() {
        let values: Vec<_> = hit.values.iter().rev().map(|value| format!("alue = {value}\n")).collect();
        gdb.expect("reverse-continue", &Vec::from_iter(values.iter().map(String::as_str)));
        assert_eq!(number(gdb, "$pc"), hit.pc - 4);
    }
}

#[test]
fn every_kind_of_store_stops_where_single_stepping_does_and_again_in_reverse() {
    let program = program();
    for (case, count) in [("plain", 5), ("stores", 12), ("calls", 2)] {
        let expected = hits_by_stepping(start(&program, &[case]));
        assert_eq!(expected.len(), count, "{case}");
        let mut gdb = start(&program, &[case]);
        gdb.expect("watch area.word", &["Hardware watchpoint"]);
        assert_eq!(hits(&mut gdb, "continue"), expected, "{case}");
        assert_same_in_reverse(&mut gdb, &expected);
        if case == "stores" {
            let mut gdb = start(&program, &[case, OLD_THREAD]);
            gdb.run("watch area.word");
            assert_eq!(hits(&mut gdb, "continue"), expected);
        }
    }
}

#[test]
fn a_32_bit_program_stops_where_single_stepping_does() {
    for state in ["-marm", "-mthumb"] {
        let program = Program::build("watched.c", &["-static", "-pthread", state]);
        let expected = hits_by_stepping(start(&program, &["plain"]));
        assert!(expected.len() >= 5, "{expected:?}");
        let mut gdb = start(&program, &["plain"]);
        gdb.expect("watch area.word", &["Hardware watchpoint"]);
        assert_eq!(hits(&mut gdb, "continue"), expected);
        gdb.expect("monitor info record", &["(0 gaps)"]);
    }
}

#[test]
fn rwatch_stops_after_each_load_and_awatch_after_each_store_too() {
    let program = program();
    let loads = ["ldr", "ldp", "ldur", "ld2", "ldadd", "ldrb"];
    for args in [&["loads"][..], &["loads", OLD_THREAD]] {
        for (command, stores) in [("rwatch area.word", &[][..]), ("awatch area.word", &["str", "dc"])] {
            let mut gdb = start(&program, args);
            gdb.run(command);
            let hits = hits(&mut gdb, "continue");
            assert_eq!(instructions(&mut gdb, &hits), [stores, &loads].concat());
            assert_same_in_reverse(&mut gdb, &hits);
        }
    }
}

#[test]
fn an_access_to_one_field_is_not_taken_for_one_to_the_first() {
    let program = program();
    let mut gdb = start(&program, &["plain"]);
    gdb.run_all(&["awatch area.before", "awatch area.before[0]"]);
    let answer = gdb.expect("continue", &["New value = {0, 0, 1}\n"]);
    assert!(!answer.contains("area.before[0]"), "{answer}");
}

#[test]
fn an_exclusive_pair_gets_through_with_one_stop_for_each_half() {
    let program = program();
    for args in [&["exclusive"][..], &["exclusive", OLD_THREAD]] {
        for (command, expected) in [
            ("watch area.word", &["stxr", "str", "stxr"][..]),
            ("rwatch area.word", &["ldxr", "ldxr"]),
            ("awatch area.word", &["ldxr", "stxr", "str", "ldxr", "stxr"]),
        ] {
            let mut gdb = start(&program, args);
            gdb.run(command);
            let hits = hits(&mut gdb, "continue");
            assert_eq!(instructions(&mut gdb, &hits), expected);
            assert_eq!(number(&mut gdb, "area.word"), 6);
        }
    }
}

#[test]
fn sve_stores_are_seen_and_so_are_its_loads_unless_a_warning_says_not() {
    let program = program();
    let expected = hits_by_stepping(start_on(Some("max"), &program, &["scalable"]));
    assert_eq!(last_values(&expected), [0x0101_0101_0101_0101, 2, 3]);
    let mut gdb = start_on(Some("max"), &program, &["scalable"]);
    gdb.run("watch area.word");
    assert_eq!(hits(&mut gdb, "continue"), expected);

    let mut gdb = start_on(Some("max"), &program, &["scalable"]);
    gdb.run("rwatch area.word");
    let answer = gdb.run("continue");
    assert!(answer.contains("Value = 3\n") || answer.contains("QEMU hides from rwatch"), "{answer}");
}

#[test]
fn a_memory_set_or_copy_stops_after_its_last_instruction() {
    let program = program();
    // QEMU has these instructions from version 8.2 on.
    let without_etmdb = run(Command::new(program.qemu()).args(["-cpu", "max"]).arg(&program.path).arg("copies"));
    let mut gdb = start_on(Some("max"), &program, &["copies"]);
    gdb.run("watch area.word");
    if !without_etmdb.status.success() {
        gdb.expect("continue", &["SIGILL"]);
        return;
    }
    let hits = hits(&mut gdb, "continue");
    assert_eq!(last_values(&hits), [0x0101_0101_0101_0101, 0]);
    assert_eq!(instructions(&mut gdb, &hits), ["sete", "cpye"]);
}

#[test]
fn next_step_and_finish_end_at_a_hit() {
    let program = program();
    let mut gdb = start(&program, &["plain"]);
    gdb.run_all(&["watch area.word", "next"]);
    gdb.expect("step", &["Old value = 0\nNew value = 2\n", "area.after[0] = 3;"]);
    gdb.run_all(&["continue", "continue"]);
    gdb.expect("next", &["Old value = 10\nNew value = 11\n", "bump ()"]);
    gdb.expect("finish", &["plain ()"]);
    gdb.expect("step", &["bump ()"]);
    gdb.expect("finish", &["Old value = 11\nNew value = 12\n", "sink = 1;"]);
    gdb.expect("reverse-stepi", &["Old value = 12\nNew value = 11\n"]);
    gdb.run_all(&["delete", "continue"]);
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn a_breakpoint_on_the_store_or_just_after_it_is_hit_once() {
    let program = program();
    let mut gdb = start(&program, &["plain"]);
    gdb.run_all(&["watch area.word", "continue"]);
    let after = number(&mut gdb, "$pc");

    let mut gdb = start(&program, &["plain"]);
    gdb.run_all(&["watch area.word", &format!("break *{}", after - 4), &format!("break *{after}")]);
    gdb.expect("continue", &["Breakpoint 4, "]);
    gdb.expect("continue", &["Old value = 0\nNew value = 2\n", "Breakpoint 5, "]);
    assert_eq!(number(&mut gdb, "$pc"), after);
    gdb.expect("continue", &["Old value = 2\n"]);
}

#[test]
fn a_signal_that_comes_with_a_hit_is_not_lost() {
    let program = program();
    for stops in [true, false] {
        let mut gdb = start(&program, &["signalled"]);
        gdb.run_all(&[if stops { "handle SIGUSR1 stop" } else { "handle SIGUSR1 nostop noprint" }, "watch area.word"]);
        gdb.expect("continue", &["Old value = 0\nNew value = 512\n", "syscall ()"]);
        if stops {
            gdb.expect("continue", &["received signal SIGUSR1"]);
        }
        gdb.expect("continue", &["Breakpoint 2, done"]);
        assert_eq!(number(&mut gdb, "sink"), libc::SIGUSR1 as u64);
    }
}

#[test]
fn threads_older_and_younger_than_the_watchpoint_hit_it() {
    let program = program();
    let mut gdb = start(&program, &["threads", OLD_THREAD]);
    gdb.run("watch area.word");
    gdb.expect("continue", &["Thread 3 ", "hit Hardware watchpoint", "Old value = 0\nNew value = 1\n"]);
    gdb.expect("backtrace", &["add (amount=0x1)"]);
    gdb.expect("continue", &["Thread 2 ", "hit Hardware watchpoint", "Old value = 1\nNew value = 11\n"]);
    gdb.expect("monitor info record", &["(0 gaps)"]);
    gdb.expect("reverse-continue", &["Thread 2 ", "Old value = 11\nNew value = 1\n"]);
}

#[test]
fn a_child_process_is_not_watched() {
    let program = program();
    let mut gdb = start(&program, &["forks"]);
    gdb.run("watch area.word");
    assert_eq!(last_values(&hits(&mut gdb, "continue")), [7]);
}

#[test]
fn one_instruction_that_hits_several_watchpoints_stops_for_each_that_changes() {
    let program = program();
    let mut gdb = start(&program, &["stores"]);
    gdb.run_all(&["watch area.word", "ignore 3 4", "continue", "delete 3"]);
    // The next instruction that stores is a DC ZVA.
    gdb.run_all(&["watch area.after[3]", "watch area.before[0]", "watch area.word"]);
    let answers = [(); 2].map(|()| (gdb.run("continue"), number(&mut gdb, "$pc")));
    assert_eq!(answers[0].1, answers[1].1);
    for expression in ["area.before[0]", "area.word"] {
        assert!(
            answers.iter().any(|(answer, _)| answer.contains(&format!("{expression}\n\nOld value"))),
            "{answers:?}"
        );
    }
    gdb.expect("continue", &["Old value = 0\nNew value = 7\n"]);
}

#[test]
fn watchpoints_may_be_many_or_long() {
    let program = program();
    let mut gdb = start(&program, &["scattered"]);
    // The plugin has room for fewer ranges than this.
    gdb.run("python [gdb.execute(f'watch many[{3 * n}]', to_string=True) for n in range(620)]");
    gdb.expect("continue", &["many[1800]\n\nOld value = 0", "New value = 2"]);
    gdb.expect("continue", &["many[0]\n\nOld value = 0", "New value = 3"]);

    let mut gdb = start(&program, &["scattered"]);
    gdb.expect("watch many", &["Hardware watchpoint"]);
    gdb.expect("continue", &["New value = ", "many[1800] = 2;"]);
}

#[test]
fn a_watchpoint_needs_no_recording() {
    let program = program();
    for commands in [&["monitor record stop"][..], &["monitor record stop", "monitor record btrace etm values=off"]] {
        let mut gdb = start(&program, &["calls"]);
        gdb.run_all(commands);
        gdb.run("watch area.word");
        assert_eq!(last_values(&hits(&mut gdb, "continue")), [2, 3]);
    }
}
