//! Where code and debug information are found, and what is refused.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::model::{AT, Board, CONTEXT_IDS, PerfData, with_library};
use super::{info, isolated, refusal};
use crate::harness::Server;
use crate::support::{self, succeed};

/// Returns a board whose `perf.data` runs two instructions of `/a.so`, twice.
fn traced() -> Board {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.slice(100, 0, AT..AT + 8);
    data.slice(100, 0, AT + 8..AT + 16);
    data.write(&board.path("perf.data"));
    board
}

fn place(file: &Path, to: &Path) {
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    fs::rename(file, to).unwrap();
}

#[test]
fn elf_is_matched_by_build_id_or_by_name() {
    let board = traced();
    let data = board.path("perf.data");
    fs::copy(board.path("a.so"), board.path("renamed")).unwrap();
    assert_eq!(info(&[&data, &"--elf", &board.path("renamed")]).0["instructions"], 4);
    assert!(refusal(&[&data, &"--elf", &board.path("b.so")]).contains("b.so@ADDRESS"));

    let mut anonymous = PerfData::new(CONTEXT_IDS);
    anonymous.mmap(100, 0x70_0000, 5, "/usr/lib/a.so", &[]);
    anonymous.slice(100, 0, AT..AT + 8);
    anonymous.write(&data);
    let (json, said) = info(&[&data, &"--elf", &board.path("a.so")]);
    assert_eq!((&json["instructions"], &json["images"][0]["path"]), (&2.into(), &"/usr/lib/a.so".into()));
    assert!(said.contains("no build ID for /usr/lib/a.so"), "{said}");
    let placed = format!("{}@0x700000", board.path("renamed").display());
    assert_eq!(info(&[&data, &"--elf", &placed]).0["instructions"], 2);
}

#[test]
fn another_build_is_refused_and_the_loss_is_reported_once() {
    let board = traced();
    let data = board.path("perf.data");
    board.build("a", "cc11223344556677", "a.so");
    let difference = "a.so has build ID cc11223344556677, but /a.so had aa11223344556677 when it was traced";
    assert!(refusal(&[&data, &"--elf", &board.path("a.so")]).contains(difference));

    let (json, said) = info(&[&data, &"--sysroot", &board.0.path()]);
    assert_eq!((&json["instructions"], &json["missing_code"][0]["file"]), (&0.into(), &"/a.so".into()));
    assert_eq!(said.matches(difference).count(), 1, "{said}");
    assert_eq!(said.matches("/a.so is missing: the trace entered it 2 times").count(), 1, "{said}");
}

#[test]
fn code_comes_from_perfs_cache_and_from_debuginfods() {
    let board = traced();
    let mut file = board.path("a.so");
    for name in [".debug/.build-id/aa/11223344556677/elf", ".cache/debuginfod_client/aa11223344556677/executable"] {
        place(&file, &board.path(name));
        file = board.path(name);
        let output = support::run(isolated().env("HOME", board.0.path()).arg("info").arg(board.path("perf.data")));
        assert!(output.stdout.contains("Instructions: 4\n"), "{name}: {}", output.stderr);
    }
}

#[test]
fn symbols_and_lines_come_from_a_separate_debug_file() {
    let board = traced();
    let objcopy = |arguments: &[&str]| {
        succeed(Command::new("aarch64-linux-gnu-objcopy").current_dir(board.0.path()).args(arguments))
    };
    objcopy(&["--only-keep-debug", "a.so", "a.dbg"]);
    objcopy(&["--strip-all", "--add-gnu-debuglink=a.dbg", "a.so"]);
    let listing = || {
        let mut decode = isolated();
        decode.env("HOME", board.0.path()).args(["decode", "--format=instructions", "--sysroot"]).arg(board.0.path());
        succeed(decode.arg(board.path("perf.data")))
    };
    let mut file = board.path("a.dbg");
    for name in [
        ".debug/a.dbg",
        ".cache/debuginfod_client/aa11223344556677/debuginfo",
        "usr/lib/debug/.build-id/aa/11223344556677.debug",
    ] {
        place(&file, &board.path(name));
        file = board.path(name);
        let listing = listing();
        assert!(listing.contains("<a+4>") && listing.contains("a.s:"), "{name}: {listing}");
    }
    let server =
        Server::start("replay", |etmdb| etmdb.arg(board.path("perf.data")).arg("--sysroot").arg(board.0.path()));
    server.debug().expect("info symbol $pc", &["a + 16 in section .text"]);

    // The debug file has the right build ID, and no code.
    fs::rename(&file, board.path("a.so")).unwrap();
    assert!(info(&[&board.path("perf.data"), &"--sysroot", &board.0.path()]).1.contains("/a.so is missing"));
}
