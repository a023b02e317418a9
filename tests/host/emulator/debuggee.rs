//! A program does under etmdb what it does under plain QEMU.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use super::Program;
use crate::harness::{Server, etmdb, wait_until};
use crate::support::{self, Output};

/// Runs the program under plain QEMU and under `etmdb record`, each through the shell command `launcher`, and checks
/// that the output and the status are the same. Returns the output.
#[track_caller]
fn expect_as_under_qemu(program: &Program, launcher: &str, way: &str) -> String {
    let launch = |words: &[&str]| {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!(r#"{launcher} "$@""#), "sh"]).args(words).arg(&program.path).arg(way);
        let Output { status, stdout, stderr } = support::run(shell.current_dir(program.directory.path()));
        print!("{stderr}");
        (stdout, status.code().or(status.signal().map(|signal| 128 + signal)))
    };
    let plain = launch(&[&program.qemu()]);
    let recorded = launch(&[env!("CARGO_BIN_EXE_etmdb"), "record", "--emulate", "-o", "saved.etmdb", "--"]);
    assert_eq!(recorded, plain, "{way}");
    plain.0
}

#[test]
fn every_descriptor_is_the_programs_own() {
    for flags in [&["-static"][..], &["-static", "-mthumb", "-D_FILE_OFFSET_BITS=64"]] {
        let program = Program::build("unharmed.c", flags);
        for way in ["list", "close-listed", "close", "close-range", "closefrom", "dup2", "child"] {
            assert!(expect_as_under_qemu(&program, "exec", way).contains("caught 10, next descriptor"));
        }
        expect_as_under_qemu(&program, "exec", "exec");
        assert!(expect_as_under_qemu(&program, "exec 4</dev/null; exec", "list").contains(" 4 "));
    }
}

#[test]
fn gdb_keeps_control_of_a_program_that_closes_every_descriptor() {
    let program = Program::build("unharmed.c", &[]);
    let mut gdb = program.serve(&["closefrom"]).debug();
    gdb.expect("continue", &["received signal SIGUSR1"]);
    gdb.expect("continue", &["exited with code 07"]);
    support::assert_in_order(&gdb.server.log(), &["caught 10, next descriptor 3\n"]);
}

#[test]
fn every_signal_is_the_programs_own() {
    let program = Program::build("unharmed.c", &["-static"]);
    assert!(expect_as_under_qemu(&program, "exec", "signals").contains("\n16: 16 1016\n"));
    assert!(expect_as_under_qemu(&program, "exec", "thread").starts_with("5 16 15 34 "));
    assert_eq!(expect_as_under_qemu(&program, "exec", "fatal"), "");
    let inherited = expect_as_under_qemu(&program, "trap '' HUP INT TERM USR2 XFSZ; exec", "inherited");
    assert!(inherited.starts_with("1: 1 0\n2: 1 0\n"));
}

#[test]
fn gdb_passes_on_a_signal_that_it_has_no_name_for() {
    let program = Program::build("unharmed.c", &["-static"]);
    let mut gdb = program.serve(&["signals"]).debug();
    gdb.run_all(&["handle all nostop noprint pass", "handle SIGINT SIGTRAP nostop noprint nopass"]);
    gdb.expect("continue", &["received signal ?, Unknown signal"]);
    gdb.expect("continue", &["exited with code 07"]);
    support::assert_in_order(&gdb.server.log(), &["\n16: 16 1016\n"]);
}

#[test]
fn a_daemon_outlives_etmdb() {
    let program = Program::build("unharmed.c", &["-static"]);
    let [pipe, log, saved] = ["pipe", "log", "saved"].map(|name| program.directory.path().join(name));
    support::succeed(Command::new("mkfifo").arg(&pipe));
    let mut command = etmdb();
    command.args(["record", "--emulate", "-o"]).arg(saved).arg("--").arg(&program.path).arg("daemon").arg(&pipe);
    let mut recorder = command.stdout(fs::File::create(&log).unwrap()).spawn().unwrap();
    assert!(support::wait(&mut recorder).unwrap().success());

    // With both ends open, this does not block even if the daemon is dead.
    let mut writer = fs::File::options().read(true).write(true).open(&pipe).unwrap();
    std::io::Write::write_all(&mut writer, b"late\n").unwrap();
    wait_until(|| fs::read_to_string(&log).unwrap().starts_with("the daemon read late\ncaught 10"));
}

#[test]
fn a_killed_etmdb_takes_the_program_with_it() {
    let program = Program::build("busy.c", &["-static"]);
    // Only etmdb and QEMU hold this pipe open.
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut server = Server::start("run", |command| {
        command.args(["--emulate", "--"]).arg(&program.path).arg("sleep").stdout(writer)
    });
    let mut gdb = server.connect();
    let waiting = std::thread::spawn(move || gdb.expect_error("continue", &["Remote connection closed"]));
    wait_until(|| server.log().contains("ready\n"));
    server.child.kill().unwrap();
    let closed = std::thread::spawn(move || std::io::copy(&mut reader, &mut std::io::sink()).unwrap());
    wait_until(|| closed.is_finished());
    waiting.join().unwrap();
}
