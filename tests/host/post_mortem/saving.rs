//! What a save may replace, what it leaves behind, and files that change or are limited under etmdb.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::old_recordings::unpacked;
use super::recordings::Place;
use super::{info, run};
use crate::harness::{Server, wait_until};
use crate::support::remote::Remote;
use crate::support::{self, assert_in_order, succeed};

const NOT_A_RECORDING: &str = "would replace a file that is not a recording";

fn names_in(place: &Place) -> Vec<String> {
    let entries = place.path("").read_dir().unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn any_other_file_is_refused_before_the_program_runs() {
    let place = Place::mishaps();
    fs::write(place.path("notes"), "precious").unwrap();
    fs::write(place.path("manifest.json"), r#"{"format": "another", "version": 1}"#).unwrap();
    for (archive, member) in [("notes.tar", "notes"), ("lookalike.tar", "manifest.json")] {
        succeed(Command::new("tar").current_dir(place.path("")).args(["cf", archive, member]));
    }
    std::os::unix::fs::symlink("program", place.path("link")).unwrap();

    for (name, reason) in [
        ("program", NOT_A_RECORDING),
        ("notes", NOT_A_RECORDING),
        ("notes.tar", NOT_A_RECORDING),
        ("lookalike.tar", NOT_A_RECORDING),
        ("link", "not a regular file"),
        ("absent/out", "its directory exists"),
    ] {
        let before = fs::read(place.path(name)).ok();
        let output = run(&[&"record", &"--emulate", &"-o", &place.path(name), &place.path("program")]);
        assert_eq!(output.status.code(), Some(1));
        assert!(output.stderr.contains(reason) && !output.stderr.contains("Recording"), "{}", output.stderr);
        assert!(fs::read(place.path(name)).ok() == before, "{name} has changed");
    }
}

#[test]
fn an_empty_file_or_an_earlier_recording_is_replaced() {
    let place = Place::mishaps();
    for earlier in [Vec::new(), unpacked()] {
        fs::write(place.path("out"), earlier).unwrap();
        assert_eq!(place.record(&[], &[]).status.code(), Some(3));
        assert!(info(&[&place.path("out")]).0["instructions"].as_u64().unwrap() > 10_000);
        assert_eq!(place.path("out").metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(names_in(&place), ["out", "program"]);
    }
}

#[test]
fn a_file_that_appears_during_the_run_is_kept_and_so_is_the_recording() {
    let place = Place::mishaps();
    let mut hanging = place.hang();
    fs::write(place.path("out"), "precious").unwrap();
    assert_eq!(hanging.finish(), Some(1));
    assert_eq!(fs::read(place.path("out")).unwrap(), b"precious");

    let log = fs::read_to_string(place.path("log")).unwrap();
    assert_in_order(&log, &[NOT_A_RECORDING]);
    let (_, kept) = log.trim_end().split_once("The recording is kept as ").unwrap();
    assert_eq!(info(&[&kept]).0["gaps"], 0);
}

#[test]
fn record_save_takes_the_name_as_typed_and_replaces_no_other_file() {
    let place = Place::mishaps();
    fs::write(place.path("notes"), "precious").unwrap();
    let server = Server::start("run", |etmdb| etmdb.current_dir(place.path("")).args(["--emulate", "./program"]));
    let mut gdb = server.debug();
    gdb.load_script();
    gdb.run("stepi");
    gdb.expect_error("record save notes", &[NOT_A_RECORDING]);
    gdb.expect_error("monitor record save notes", &[NOT_A_RECORDING]);
    gdb.run_all(&["record save a  b", "monitor record   save  c   d", "record save \" e \"", "record save $pc"]);
    assert_eq!(names_in(&place), [" e ", "$pc", "a  b", "c   d", "notes", "program"]);
    assert_eq!(fs::read(place.path("notes")).unwrap(), b"precious");
}

#[test]
fn a_failure_to_write_leaves_the_earlier_recording() {
    let place = Place::mishaps();
    fs::write(place.path("out"), unpacked()).unwrap();
    let mut hanging = place.hang();
    succeed(Command::new("prlimit").args(["--fsize=100000", "--pid", &hanging.child.id().to_string()]));
    assert_eq!(hanging.finish(), Some(1));
    hanging.wait_for("Make room");
    assert!(fs::read(place.path("out")).unwrap() == unpacked());
    assert_eq!(names_in(&place), ["go", "log", "out", "program"]);
}

#[test]
fn a_server_that_is_killed_while_it_saves_leaves_no_file() {
    let place = Place::mishaps();
    let mut server = Server::start("run", |etmdb| etmdb.current_dir(place.path("")).args(["--emulate", "./program"]));
    let mut remote = Remote::connect(server.port);
    assert_in_order(&remote.monitor("script save-begin out"), &["etmdb ok"]);
    // The writer makes its file, and then waits to be told to go on.
    let descriptors = format!("/proc/{}/fd", server.child.id());
    let is_draft =
        |target: std::path::PathBuf| target.parent() == Some(&place.path("")) && !target.ends_with("program");
    wait_until(|| fs::read_dir(&descriptors).unwrap().flatten().flat_map(|fd| fd.path().read_link()).any(is_draft));

    server.child.kill().unwrap();
    server.child.wait().unwrap();
    assert_eq!(names_in(&place), ["program"]);
}

#[test]
fn a_limit_on_file_sizes_gets_a_message() {
    let place = Place::mishaps();
    fs::write(place.path("saved"), unpacked()).unwrap();
    for (limit, arguments, message) in [
        ("--fsize=300000", &["record", "--emulate", "-o", "out", "./program"][..], "`ulimit -f`"),
        // Standard output is a file too.
        ("--fsize=1000", &["decode", "--format=instructions", "saved"], "File too large"),
    ] {
        let mut command = Command::new("prlimit");
        command.current_dir(place.path("")).args([limit, env!("CARGO_BIN_EXE_etmdb")]).args(arguments);
        let output = support::run(&mut command);
        assert_eq!(output.status.code(), Some(1), "{}", output.stderr);
        assert_in_order(&output.stderr, &[message]);
    }
}

#[test]
fn an_input_that_shrinks_while_it_is_mapped_gets_a_message() {
    let place = Place::mishaps();
    fs::write(place.path("large"), unpacked()).unwrap();
    // Only a large file is mapped. An archive may end with any number of zeros.
    let file = fs::OpenOptions::new().write(true).open(place.path("large")).unwrap();
    file.set_len(32 << 20).unwrap();
    let mut server = Server::replay(&place.path("large"));
    let mut remote = Remote::connect(server.port);
    file.set_len(0).unwrap();

    remote.send(support::remote::frame("m400000,4").as_bytes());
    assert_eq!(remote.receive(), None);
    assert_eq!(support::wait(&mut server.child).unwrap().code(), Some(1));
    assert_in_order(&server.log(), &["/large\" was cut short", "Start again with a whole copy."]);
}
