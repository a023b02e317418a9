//! Files that may not be the build that ran, where the trace has no build ID or the ID misleads.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::model::{AT, Board, CODE, CONTEXT_IDS, PerfData, Trace};
use super::{compile, info, run};
use crate::harness::{Server, samples};
use crate::support::{assert_in_order, succeed};

const LIBRARY: Range<u64> = AT - CODE..AT - CODE + 0x2000;
/// Where process 100 has the code of `/b.so`.
const OTHER: u64 = 0x90_0000 + CODE;

/// Replaces `/a.so` with a build that has a branch in place of every eighth NOP, and the same build ID.
fn rebuild_with_branches(board: &Board) {
    fs::write(board.path("a.s"), "a:\n.rept 64\n.rept 7\nnop\n.endr\nb a\n.endr\n").unwrap();
    let link = format!("-Wl,--build-id=0xaa11223344556677,--section-start=.text={CODE:#x}");
    compile(&board.path("a.s"), &board.path("a.so"), &["-shared", "-nostdlib", &link]);
}

/// Runs two instructions of `/a.so` that every build has, straight through each of `places`, and then four of `/b.so`.
fn write_trace(board: &Board, build_id: &[u8], places: &[u64]) -> PathBuf {
    let mut data = PerfData::new(CONTEXT_IDS);
    data.mmap(100, AT - CODE, 5, "/a.so", build_id);
    data.mmap(100, OTHER - CODE, 5, "/b.so", &0xbb11_2233_4455_6677_u64.to_be_bytes());
    let through = |trace: Trace, place: &u64| trace.runs(Some(100), AT + 32 * place..AT + 32 * place + 36);
    let trace = places.iter().fold(Trace::new().runs(Some(100), AT..AT + 8), through);
    data.start(100, 0);
    data.chunk(100, 0, &trace.runs(Some(100), OTHER..OTHER + 16).framed(0), 0);
    data.write(&board.path("perf.data"));
    board.path("perf.data")
}

fn warnings(json: &Value) -> String {
    json["warnings"].as_array().unwrap().iter().map(|warning| format!("{}\n", warning.as_str().unwrap())).collect()
}

#[test]
fn every_command_says_first_that_an_image_does_not_fit_and_shows_only_the_others() {
    let board = Board::new();
    rebuild_with_branches(&board);
    let (data, root) = (write_trace(&board, &[], &[1, 2, 2]), board.0.path());
    let verdict = "/a.so does not fit the trace: 3 contradictions at 2 places.";
    let output = |command: &str, option: &str| run(&[&command, &data, &"--sysroot", &root, &option]);

    assert!(output("info", "--jobs=2").stdout.starts_with(verdict));
    assert!(output("report", "--jobs=1").stdout.starts_with(&format!("Warning: {verdict}")));
    for command in ["info", "report"] {
        assert!(warnings(&serde_json::from_str(&output(command, "--json").stdout).unwrap()).starts_with(verdict));
    }
    let json = info(&[&data, &"--sysroot", &root]).0;
    assert_eq!(json["contradicted"], json!([{"file": "/a.so", "contradictions": 3, "places": 2, "wrong_build": true}]));
    assert_eq!((&json["instructions"], json["images"].as_array().unwrap().len()), (&4.into(), 1));
    for format in ["calls", "instructions", "ranges", "json"] {
        let listing = output("decode", &format!("--format={format}"));
        assert!(listing.stderr.starts_with(&format!("etmdb: {verdict}")), "{}", listing.stderr);
        let is_shown = |address: u64| listing.stdout.contains(&format!("{address:x}"));
        assert_eq!((is_shown(AT), is_shown(OTHER)), (false, format != "calls"), "{}", listing.stdout);
    }

    let mut gdb = Server::start("replay", |etmdb| etmdb.arg(&data).arg("--sysroot").arg(root)).debug();
    gdb.expect("reverse-continue", &[verdict, "No more reverse-execution history"]);
    gdb.expect("print/x $pc", &[&format!("= {OTHER:#x}\n")]);
    gdb.expect_error(&format!("x/i {AT:#x}"), &["Cannot access memory"]);
    gdb.expect("monitor info record", &[verdict, "Recorded 4 instructions"]);
    assert!(!gdb.run("stepi").contains(verdict));
}

#[test]
fn the_right_build_id_excuses_a_few_contradictions_but_not_many() {
    let board = Board::new();
    rebuild_with_branches(&board);
    let judge = |places: &[u64]| info(&[&write_trace(&board, &Board::A, places), &"--sysroot", &board.0.path()]).0;

    let few = judge(&[1, 2, 2]);
    assert!(warnings(&few).starts_with("/a.so disagrees with the trace: 3 contradictions at 2 places."), "{few}");
    assert_eq!(few["instructions"], 6);
    let many = judge(&[1, 2, 3, 4]);
    assert!(warnings(&many).starts_with("/a.so does not fit the trace: 4 contradictions at 4 places."), "{many}");
    assert_eq!(many["instructions"], 4);
}

/// Returns a sysroot whose `/opt/ledger` is the sample's, with these bytes changed.
fn altered_ledger(board: &Board, old: &[u8], new: &[u8]) -> PathBuf {
    let mut program = fs::read(samples().join("opt/ledger")).unwrap();
    let at = program.windows(old.len()).position(|bytes| bytes == old).unwrap();
    program[at..][..new.len()].copy_from_slice(new);
    fs::create_dir_all(board.path("opt")).unwrap();
    fs::write(board.path("opt/ledger"), program).unwrap();
    board.0.path().into()
}

#[test]
fn a_build_that_nothing_can_check_is_in_doubt_in_gdb_and_in_json() {
    let board = Board::new();
    let root = altered_ledger(&board, b"summer holiday", b"winter weekend");
    let (data, doubt) = (samples().join("ledger-zstd.perf.data"), "The trace has no build ID for /opt/ledger.");
    let report = run(&[&"report", &"--json", &data, &"--sysroot", &root]).stdout;
    assert!(warnings(&serde_json::from_str(&report).unwrap()).starts_with(doubt), "{report}");

    let server = Server::start("replay", |etmdb| etmdb.arg(&data).arg("--sysroot").arg(&root));
    let mut gdb = server.debug();
    gdb.run("break rename_account");
    gdb.expect("reverse-continue", &[doubt, "Breakpoint 1, rename_account ("]);
    gdb.expect("monitor info record", &[doubt, "Recorded 15634 instructions"]);

    let checked = info(&[&samples().join("ledger.perf.data"), &"--sysroot", &samples()]).0;
    assert_eq!(warnings(&checked), "");
}

#[test]
fn a_report_that_a_wrong_build_leaves_empty_has_the_count() {
    let board = Board::new();
    // One instruction more at the start of the code moves all the rest.
    let mut program = fs::read(samples().join("opt/ledger")).unwrap();
    program.copy_within(0x400..0x5_0000, 0x404);
    fs::write(board.path("ledger"), program).unwrap();
    let output =
        run(&[&"report", &"--json", &samples().join("ledger-zstd.perf.data"), &"--elf", &board.path("ledger")]);
    let json: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &json["backtrace"]), (Some(1), &Value::Null));
    assert_in_order(&warnings(&json), &["/opt/ledger does not fit the trace: ", " contradictions at "]);
}

/// Blanks the first GNU build ID in a file, by giving its note another type.
fn without_build_id(file: &Path) -> Vec<u8> {
    let mut bytes = fs::read(file).unwrap();
    let note = bytes.windows(8).position(|bytes| bytes == b"\x03\0\0\0GNU\0").unwrap();
    bytes[note] = 0x7f;
    bytes
}

/// Writes the sample's trace and core with no build IDs. Returns their paths, and one for the program.
fn ledger_without_build_ids(board: &Board) -> (PathBuf, PathBuf, PathBuf) {
    let (data, core, program) = (board.path("perf.data"), board.path("core"), board.path("ledger"));
    // An ID whose length is zero counts as no ID.
    let mut records = fs::read(samples().join("ledger.perf.data")).unwrap();
    while let Some(name) = records.windows(12).position(|bytes| bytes == b"/opt/ledger\0") {
        records[name - 32] = 0;
        records[name + 1] = b'O';
    }
    fs::write(&data, records).unwrap();
    let mut bytes = without_build_id(&samples().join("ledger.core"));
    while let Some(name) = bytes.windows(12).position(|bytes| bytes == b"/opt/ledger\0") {
        bytes[name + 1] = b'O';
    }
    fs::write(&core, bytes).unwrap();
    (data, core, program)
}

/// Returns a core in which the mapping at `address` is dumped whole, from these bytes, as it is once it has been
/// written.
fn with_whole_mapping(mut core: Vec<u8>, address: u64, bytes: &[u8]) -> Vec<u8> {
    const HEADER_SIZE: usize = 56;
    let [offset, start, file_size, memory_size] = [8, 16, 32, 40];
    let word = |core: &[u8], at: usize| u64::from_le_bytes(*core[at..].first_chunk().unwrap());
    let header = (64..).step_by(HEADER_SIZE).find(|header| word(&core, header + start) == address).unwrap();
    let (end, size) = (core.len() as u64, word(&core, header + memory_size));
    core[header + offset..][..8].copy_from_slice(&end.to_le_bytes());
    core[header + file_size..][..8].copy_from_slice(&size.to_le_bytes());
    core.extend(&bytes[..size as usize]);
    core
}

#[test]
fn a_program_that_has_changed_its_own_constants_is_not_taken_for_another_build() {
    let board = Board::new();
    let (data, core, program) = ledger_without_build_ids(&board);
    let (sparse, mut right) = (fs::read(&core).unwrap(), without_build_id(&samples().join("opt/ledger")));
    fs::write(&program, &right).unwrap();
    let at = right.windows(14).position(|bytes| bytes == b"summer holiday").unwrap();
    right[at..][..6].copy_from_slice(b"winter");
    fs::write(&core, with_whole_mapping(sparse.clone(), 0x40_0000, &right)).unwrap();

    let server = Server::start("replay", |etmdb| etmdb.arg(&data).arg("--core").arg(&core).arg("--elf").arg(&program));
    let mut gdb = server.debug();
    gdb.expect("monitor info record", &["The trace has no build ID", "Recorded 15634 instructions"]);
    let print = format!("x/s {:#x}", 0x40_0000 + at);
    gdb.expect(&print, &["winter holiday"]);
    gdb.run_all(&["break main", "reverse-continue"]);
    assert!(!gdb.attempt(&print).text.contains("summer"));

    right[0x2000] ^= 1;
    let other_code = board.path("other core");
    fs::write(&other_code, with_whole_mapping(sparse, 0x40_0000, &right)).unwrap();
    let json = info(&[&data, &"--core", &other_code, &"--elf", &program]).0;
    assert_in_order(&warnings(&json), &["ledger is not used", "differs from the core at file offset 0x2000"]);
}

#[test]
fn a_cores_bytes_refuse_another_build_but_not_a_stripped_copy() {
    let board = Board::new();
    let (data, core, program) = ledger_without_build_ids(&board);
    let open = || info(&[&data, &"--core", &core, &"--elf", &program]).0;

    let mut right = without_build_id(&samples().join("opt/ledger"));
    fs::write(&program, &right).unwrap();
    assert_eq!(open()["instructions"], 15_634);
    succeed(Command::new("aarch64-linux-gnu-strip").arg(&program));
    assert_eq!(open()["instructions"], 15_634);

    right[0x800] ^= 1;
    fs::write(&program, right).unwrap();
    let json = open();
    assert_eq!(json["instructions"], 0);
    assert_in_order(&warnings(&json), &["ledger is not used", "differs from the core at file offset 0x800"]);
}

/// Traces two instructions of the board's `a.so`, under its path on this machine.
fn trace_in_place(board: &Board, mapped: Range<u64>, inode_offset: u64) -> PathBuf {
    let library = board.path("a.so").canonicalize().unwrap();
    let metadata = library.metadata().unwrap();
    let mut data = PerfData::new(CONTEXT_IDS);
    data.mmap_inode(100, mapped, library.to_str().unwrap(), metadata.dev(), metadata.ino() + inode_offset);
    data.slice(100, 0, AT..AT + 8);
    data.write(&board.path("perf.data"));
    board.path("perf.data")
}

#[track_caller]
fn assert_not_used(json: &Value, reason: &str) {
    assert_eq!(json["instructions"], 0);
    assert_in_order(&warnings(json), &["a.so is not used", reason, "a.so is missing", "--elf or --sysroot"]);
}

#[test]
fn a_file_that_is_newer_than_the_trace_is_used_only_if_the_user_names_it() {
    let board = Board::new();
    let (data, library) = (trace_in_place(&board, LIBRARY, 0), board.path("a.so"));
    assert_eq!(info(&[&data]).0["instructions"], 2);

    File::open(&library).unwrap().set_modified(SystemTime::now() + Duration::from_secs(60)).unwrap();
    assert_not_used(&info(&[&data]).0, "it is newer than the trace");
    assert_eq!(info(&[&data, &"--elf", &library]).0["instructions"], 2);
    assert_eq!(info(&[&data, &"--sysroot", &"/"]).0["instructions"], 2);
}

#[test]
fn a_file_that_has_replaced_the_traced_one_is_refused_but_a_copy_is_not() {
    let board = Board::new();
    let (data, library) = (trace_in_place(&board, LIBRARY, 1), board.path("a.so"));
    assert_not_used(&info(&[&data]).0, "it has inode");
    assert_not_used(&info(&[&data, &"--elf", &library]).0, "it has inode");

    fs::create_dir(board.path("kept")).unwrap();
    fs::copy(&library, board.path("kept/a.so")).unwrap();
    assert_eq!(info(&[&data, &"--elf", &board.path("kept/a.so")]).0["instructions"], 2);
}

#[test]
fn a_file_must_have_the_size_of_a_mapping_that_a_loader_makes() {
    let board = Board::new();
    let open = |size| {
        let data = trace_in_place(&board, LIBRARY.start..LIBRARY.start + size, 0);
        info(&[&data, &"--elf", &board.path("a.so")]).0
    };
    // These are the sizes of the code with pages of 4, 16 and 64 KiB, and the whole image.
    for size in [0x2000, 0x4000, 0x1_0000, 0x2_0000] {
        assert_eq!(open(size)["instructions"], 2, "{size:#x}");
    }
    for size in [0x3000, 0x8000, 0x4_0000] {
        assert_not_used(&open(size), "its code has another size");
    }
}
