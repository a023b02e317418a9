//! `record why`, and the warning on arriving where most is unknown.

use crate::cross::Program;
use crate::harness::Session;

/// Returns a session of losses.c that stands in `main`, between its two checkpoints.
fn before_the_store(program: &Program) -> Session {
    let mut gdb = program.serve().debug();
    gdb.expect("continue", &["signal SIGABRT"]);
    gdb.expect_error("monitor record why x0", &["at the end of history"]);
    gdb.run("break checkpoint");
    let warning = ["most memory is unknown here", " in main at ", "losses.c:20", "that store has an unknown address"];
    gdb.expect("reverse-continue", &warning);
    let answer = gdb.expect("reverse-continue", &["checkpoint ()"]);
    assert!(!answer.contains("Warning"), "{answer}");
    gdb.run("up");
    gdb
}

#[test]
fn the_script_names_the_instruction_and_the_cause_for_an_expression() {
    let program = Program::build("../values/losses.c", &["-O0"]);
    let mut gdb = before_the_store(&program);
    gdb.load_script();
    gdb.run("frame function main");
    gdb.expect("record why kept", &["is known here"]);
    gdb.expect("record why started", &["is unknown here", " in main at ", "losses.c:15", "such as a timer"]);
    let copied = ["is unknown here", " in main at ", "losses.c:18", "shared with other processes"];
    gdb.expect("record why copy", &copied);
    gdb.expect("record why copy[0] + 1", &copied);
    gdb.expect("record why *(long *) 8", &["The memory at 0x8 is unknown here", "not mapped"]);
    gdb.expect_error("record why nothing", &["No symbol \"nothing\""]);
    gdb.run("frame 0");
    gdb.expect("record why $x0", &copied);
    gdb.expect("record why $x29", &["x29 is known here"]);
}

#[test]
fn the_server_takes_a_register_or_an_address() {
    let program = Program::build("../values/losses.c", &["-O0"]);
    let mut gdb = before_the_store(&program);
    gdb.expect("monitor record why x0", &["x0 is unknown here", "losses.c:18"]);
    gdb.expect("monitor record why", &["x0 is unknown here", "losses.c:18"]);
    gdb.expect("eval \"monitor record why %p\", &started", &["losses.c:15"]);
    gdb.expect("eval \"monitor record why %p 8\", &kept", &["is known here"]);
    gdb.expect_error("monitor record why started", &["'started' is neither a register nor an address"]);
}
