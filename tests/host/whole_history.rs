//! Values far from any stop, after any call to the kernel, and in recordings, through real GDB.

use std::path::PathBuf;

use crate::cross::Program;
use crate::harness::{Server, etmdb};
use crate::support;
use crate::support::gdb::Gdb;

fn build(name: &str, args: &[&str]) -> Program {
    Program::build(&format!("../values/{name}"), &["-O0", "-Wl,--no-as-needed", "-lm"]).with_args(args)
}

/// Returns the file that `etmdb record` leaves of a program's crash.
fn record(program: &Program) -> PathBuf {
    let path = program.directory.path().join("crash.etmdb");
    let mut command = etmdb();
    program.environment(&mut command).args(["record", "--emulate", "-o"]).arg(&path).arg(&program.path);
    support::run(command.args(&program.args));
    path
}

/// Goes from the crash of use_after_free.c to the `free`.
fn expect_the_free(gdb: &mut Gdb) {
    gdb.run("watch -l job->title");
    let answer = gdb.expect("reverse-continue", &["Old value = ", "New value = ", "\"job 4\""]);
    assert!(!answer.contains("unknown address"), "{answer}");
    gdb.expect("backtrace", &["free (", " in cancel (number=4)", " in main ("]);
}

#[test]
fn a_use_after_free_leads_to_its_free_in_the_file_of_etmdb_record() {
    let program = build("use_after_free.c", &[]);
    expect_the_free(&mut Server::replay(&record(&program)).debug());
}

#[test]
fn a_saved_session_finds_the_free_that_the_live_one_does() {
    let program = build("use_after_free.c", &[]);
    let saved = program.directory.path().join("saved.etmdb");
    let mut gdb = program.serve().debug();
    gdb.expect("continue", &["signal SIGSEGV"]);
    gdb.run(&format!("monitor record save {}", saved.display()));
    expect_the_free(&mut gdb);
    expect_the_free(&mut Server::replay(&saved).debug());
}

#[test]
fn a_report_names_the_free() {
    let program = build("use_after_free.c", &[]);
    let report = support::succeed(etmdb().arg("report").arg(record(&program)));
    let (_, store) = report.split_once("It was last stored at ").expect(&report);
    let callers = store.lines().find(|line| line.contains("called from")).expect(&report);
    assert!(callers.contains("cancel"), "{report}");
}

const ROUNDS: u32 = 5_000_000;

/// Goes from the crash of long_service.c to the stores at both ends of its run.
fn expect_both_ends_of_the_long_run(gdb: &mut Gdb) {
    let info = gdb.run("monitor info record");
    let (_, recorded) = info.split_once("Recorded ").unwrap();
    assert!(recorded.split(' ').next().unwrap().parse::<u64>().unwrap() > 90_000_000, "{info}");

    gdb.run("tbreak reload");
    gdb.expect("reverse-continue", &["reload (limit=0)"]);
    gdb.expect("print service->limit", &[" = 10\n"]);
    let digest = (0..ROUNDS).fold(0_u32, |digest, round| digest.wrapping_mul(33).wrapping_add(round));
    gdb.expect("print service->digest", &[&format!(" = {digest}\n")]);
    gdb.run("watch -l service->limit");
    gdb.expect("reverse-continue", &["Old value = 10\nNew value = 0\n", "configure ("]);
    gdb.expect("continue", &["Old value = 0\nNew value = 10\n", "configure ("]);
    gdb.expect("continue", &["Old value = 10\nNew value = 0\n", "reload (limit=0)"]);
}

#[test]
fn a_value_and_a_watchpoint_reach_across_ninety_million_instructions() {
    let program = build("long_service.c", &[&ROUNDS.to_string()]);
    let mut gdb = program.serve().debug();
    gdb.expect("continue", &["signal SIGABRT"]);
    expect_both_ends_of_the_long_run(&mut gdb);
}

#[test]
fn they_reach_across_ninety_million_instructions_of_a_recording() {
    let program = build("long_service.c", &[&ROUNDS.to_string()]);
    expect_both_ends_of_the_long_run(&mut Server::replay(&record(&program)).debug());
}

/// Checks that one_call.c's balance outlasts a call, and that the `text` which it wrote is known.
fn expect_memory_after(call: &str, text: &str) {
    let program = build("one_call.c", &[call]);
    let mut live = program.serve().debug();
    live.run("handle SIGUSR1 nostop noprint");
    live.expect("continue", &["signal SIGABRT"]);
    for mut gdb in [live, Server::replay(&record(&program)).debug()] {
        gdb.run("break checkpoint");
        gdb.expect("reverse-continue", &["checkpoint ("]);
        gdb.expect("print *balance", &[" = 1000\n"]);
        gdb.expect("x/s text", &[&format!("\"{text}\"\n")]);
    }
}

macro_rules! calls {
    ($($name:ident: $text:literal,)*) => {
        mod memory_outlasts {$(
            #[test]
            fn $name() {
                super::expect_memory_after(stringify!($name), $text);
            }
        )*}
    };
}

calls! {
    setlocale: "",
    signal: "handled",
    two_signals: "handled",
    readv: "hello",
    recvmsg: "hello",
    getsockopt: "\\001",
    tcgetpgrp: "",
    getgroups: "",
    prctl: "renamed",
    system: "",
    sin: "2.007",
}
