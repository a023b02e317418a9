//! Calling the program's functions in the past.

use crate::cross::Program;
use crate::harness::{Server, Session};
use crate::interrupts::SEND_INTERRUPT;
use crate::tools::record;

/// Returns two sessions, of a live process and of a recording, that stand where `vals` has four elements.
fn sessions(program: &Program) -> [Session; 2] {
    let mut live = program.serve().debug();
    live.expect("continue", &["signal SIGABRT"]);
    [live, Server::replay(&record(program, &[], &[])).debug()].map(|mut gdb| {
        gdb.run_all(&["break checkpoint", "reverse-continue", "reverse-continue"]);
        gdb
    })
}

#[test]
fn a_call_sees_the_past_and_changes_nothing() {
    for flags in [&["-O0"][..], &["-O0", "-static"]] {
        let program = Program::build("../values/callable.cpp", flags);
        for mut gdb in sessions(&program) {
            let before = gdb.run("info registers") + &gdb.run("x/64gx $sp - 256");
            gdb.expect("print vals.size()", &["= 4\n"]);
            gdb.expect("print vals[3]", &[": 16\n"]);
            gdb.expect("print span()", &["= {first = 1, last = 16, count = 4}\n"]);
            gdb.expect("print mean(2.5)", &["= 21.25\n"]);
            gdb.expect("print length(\"hello\")", &["= 105\n"]);
            gdb.expect("print count_call()", &["= 1\n"]);
            gdb.expect("print count_call()", &["= 1\n"]);
            gdb.expect("print calls", &["= 0\n"]);
            gdb.expect("call dump()", &["\\u{1b}[2Jend\n", "<1><4><9><16>"]);
            gdb.expect_error("print calls = 2", &["Cannot access memory"]);
            gdb.expect_error("print $x0 = 1", &["Could not write register"]);
            gdb.run_all(&["stepi", "reverse-stepi"]);
            assert_eq!(gdb.run("info registers") + &gdb.run("x/64gx $sp - 256"), before);

            gdb.run_all(&["reverse-continue", "up"]);
            gdb.expect("print vals.size() * 10 + i", &["= 33\n"]);
            assert!(!gdb.server.log().contains("end\n"));
        }
    }
}

#[test]
fn a_call_that_cannot_be_exact_ends_with_the_reason() {
    let program = Program::build("../values/callable.cpp", &["-O0"]);
    for mut gdb in sessions(&program) {
        let stack = gdb.run("backtrace");
        for (call, reason) in [
            ("remove_file()", "makes the system call unlinkat"),
            ("crash()", "0x8 is not mapped"),
            ("timer()", "such as a timer"),
            ("spin()", "may never end"),
        ] {
            gdb.expect_error(&format!("print {call}"), &["The call was given up", reason]);
            assert_eq!(gdb.run("backtrace"), stack);
            gdb.expect("print vals.size()", &["= 4\n"]);
        }
    }
}

#[test]
fn ctrl_c_ends_a_call() {
    let program = Program::build("../values/callable.cpp", &["-O0"]);
    let [mut gdb, _] = sessions(&program);
    let stack = gdb.run("backtrace");
    gdb.run(&SEND_INTERRUPT.replace("events.cont", "events.inferior_call"));
    gdb.expect_error("call spin_slowly()", &["The call was given up", "interrupted"]);
    assert_eq!(gdb.run("backtrace"), stack);
    gdb.expect("print vals.size()", &["= 4\n"]);
}
