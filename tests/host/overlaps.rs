//! Past values where a thread's life or system call overlaps something else, through real GDB.

use std::process::Command;

use crate::cross::Program;
use crate::harness::{Server, Session};
use crate::support::gdb::Gdb;
use crate::support::{assert_in_order, run};

fn build(case: &str) -> Program {
    Program::build("../values/overlaps.c", &["-O0", "-static", "-pthread"]).with_args(&[case])
}

fn at_the_end(program: &Program) -> Session {
    let mut gdb = program.serve().debug();
    gdb.expect("continue", &["signal SIGABRT"]);
    gdb
}

/// Goes back from the end to `checkpoint`, where only a replay of the threads gives the balance.
fn expect_the_balance(gdb: &mut Gdb) {
    gdb.run("break checkpoint");
    let answer = gdb.expect("reverse-continue", &["checkpoint ()"]);
    assert!(!answer.contains("Warning"), "{answer}");
    gdb.expect("print balance", &[" = 1000\n"]);
}

#[test]
fn a_thread_may_have_the_id_of_an_earlier_one() {
    let program = build("reuse_id");
    let path = program.directory.path().join("crash.etmdb");
    // The program can choose its IDs only in a namespace of its own.
    let mut command = Command::new("unshare");
    program.environment(&mut command).args(["--map-root-user", "--pid", "--kill-child", "--mount-proc"]);
    command.args([env!("CARGO_BIN_EXE_etmdb"), "record", "--emulate", "-o"]).arg(&path).arg(&program.path);
    assert_in_order(&run(command.args(&program.args)).stderr, &["SIGABRT"]);
    expect_the_balance(&mut Server::replay(&path).debug());
}

#[test]
fn recording_may_start_before_the_clone_of_a_running_thread_has_returned() {
    let program = build("one_thread");
    let mut gdb = program.serve_with(&["--no-record"]).debug();
    gdb.run_all(&["tbreak start", "continue", "monitor record btrace"]);
    gdb.expect("continue", &["signal SIGABRT"]);
    expect_the_balance(&mut gdb);
}

#[test]
fn a_watchpoint_finds_a_blocking_call_at_its_svc_and_its_buffer_is_unknown_meanwhile() {
    let program = build("load_while_blocked");
    let mut gdb = at_the_end(&program);
    gdb.run("tbreak while_blocked");
    gdb.expect("reverse-continue", &["while_blocked ()"]);
    // The log does not say when the kernel wrote the buffer. What was loaded from it is known from the end.
    gdb.expect_error("print word", &["Cannot access memory"]);
    gdb.expect("print seen", &[" = 1\n"]);
    gdb.run_all(&["monitor record goto end", "maintenance flush register-cache", "watch word"]);
    gdb.expect("reverse-continue", &["Thread 2 ", "Old value = 3\nNew value = 1\n"]);
    gdb.expect("x/i $pc", &["svc"]);
    gdb.expect("continue", &["Thread 2 ", "Old value = 1\nNew value = 3\n"]);
}

#[test]
fn a_store_to_the_buffer_of_a_blocked_call_is_not_taken_for_the_last() {
    let program = build("store_while_blocked");
    let mut gdb = at_the_end(&program);
    gdb.run("watch word");
    let warning = ["may have hit a watchpoint", " in read\n", "Old value = 3\nNew value = <unreadable>\n", "word = 2;"];
    gdb.expect("reverse-continue", &warning);
    gdb.expect("reverse-continue", &["Thread 2 ", "New value = 1\n"]);
    gdb.expect("x/i $pc", &["svc"]);
}
