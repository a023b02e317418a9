//! Watchpoints after a jump, when GDB's old value is from another time.

use crate::commands::load_script_without_python;
use crate::cross::Program;
use crate::harness::Session;
use crate::support::gdb::Gdb;

const FLUSH: &str = "maintenance flush register-cache";

fn stores() -> Program {
    Program::build("stores.c", &["-O0", "-static"])
}

/// Bookmarks the call of `middle`, where `value` is 3, and stops near the end, where it is 1.
fn at_the_end(program: &Program) -> Session {
    let mut gdb = program.serve().debug();
    gdb.run_all(&["tbreak middle", "continue", "monitor bookmark", "tbreak done", "continue", "reverse-stepi"]);
    gdb
}

fn expect_every_store_backwards(gdb: &mut Gdb) {
    gdb.expect("reverse-continue", &["Old value = 3\nNew value = 1\n", "value = 3;"]);
    // From here on GDB has the true value, and reports by itself.
    gdb.expect("reverse-continue", &["Hardware watchpoint", "Old value = 1\nNew value = 2\n", "second"]);
    gdb.expect("reverse-continue", &["Hardware watchpoint", "Old value = 2\nNew value = 1\n", "value = 2;"]);
}

#[test]
fn a_watchpoint_from_before_a_jump_skips_no_store() {
    let program = stores();
    let mut gdb = at_the_end(&program);
    gdb.run_all(&["watch value", "monitor goto-bookmark 1", FLUSH]);
    gdb.expect("print value", &[" = 3\n"]);
    expect_every_store_backwards(&mut gdb);

    let mut gdb = at_the_end(&program);
    load_script_without_python(&mut gdb, &program);
    gdb.run_all(&["watch value", "record goto begin", "goto-bookmark 1"]);
    expect_every_store_backwards(&mut gdb);

    // The script does not hear of a jump that is made through `monitor`.
    let mut gdb = at_the_end(&program);
    gdb.load_script();
    gdb.run_all(&["watch value", "reverse-stepi", "monitor goto-bookmark 1", FLUSH]);
    expect_every_store_backwards(&mut gdb);
}

#[test]
fn a_store_is_not_skipped_going_forward_or_in_a_step() {
    let program = stores();
    for command in ["continue", "next"] {
        let mut gdb = at_the_end(&program);
        gdb.run_all(&["watch value", "monitor record goto begin", FLUSH, "tbreak main"]);
        gdb.expect("continue", &["Temporary breakpoint", "first"]);
        let answer = gdb.expect(command, &["value = 2;"]);
        assert!(command == "next" || answer.contains("Old value = 0\nNew value = 1\n"));
        gdb.expect("continue", &["Old value = 1\nNew value = 2\n"]);
    }
}

#[test]
fn a_watchpoint_from_after_a_jump_keeps_its_condition() {
    let program = stores();
    let mut gdb = at_the_end(&program);
    gdb.run_all(&["monitor goto-bookmark 1", FLUSH, "watch value if value == 2"]);
    let answer = gdb.expect("reverse-continue", &["Old value = 1\nNew value = 2\n"]);
    assert!(!answer.contains("may be"));
}

#[test]
fn one_instruction_that_stores_to_two_watchpoints_is_reported_for_the_one_that_changes() {
    let program = stores();
    // The server's order of watchpoints is arbitrary.
    for _ in 0..4 {
        let mut gdb = at_the_end(&program);
        gdb.run_all(&["watch both.same", "watch both.changed"]);
        gdb.expect("reverse-continue", &["both.changed", "Old value = 5\nNew value = 0\n"]);
    }
}

#[test]
fn a_signal_frame_is_not_passed_in_silence_where_a_snapshot_follows_it() {
    let program = Program::build("signal_stack.c", &["-O0", "-static"]);
    // The stop at the handler's first instruction is a snapshot. A visit to the epoch before it leaves that in use.
    for visit in [&[][..], &["tbreak main", "reverse-continue", "tbreak done", "continue"]] {
        let mut gdb = program.serve().debug();
        gdb.run_all(&["tbreak *handler", "continue", "tbreak done", "continue", "stepi", "reverse-stepi"]);
        gdb.run_all(visit);
        gdb.run("watch -l context->uc_mcontext.pc");
        gdb.expect("reverse-continue", &["The candidates are 1 instruction", "No more reverse-execution history"]);
    }
}
