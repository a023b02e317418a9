//! The recordings in tests/fixtures, which earlier releases wrote: whole, damaged and tampered with.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{info, isolated, refusal, run, survives_damage};
use crate::harness::Server;
use crate::support::succeed;

/// The number of instructions that `perf script` counts in [`version_1`].
const FIXTURE_COUNT: u64 = 851;

/// Returns the recording of examples/settings.c with no C library, made by etmdb 0.1.0. Never make it again: every
/// release must open it.
fn version_1() -> PathBuf {
    fixture("settings-v1.etmdb.xz")
}

/// Returns a recording of tests/vm/programs/journey.c, made on the test rig by etmdb 0.1.0. Never make these files
/// again either.
///
/// `filter` has `--filter fibonacci,system_calls`. `cpu` has `--scope cpu --cpus 1`, and a second copy of the program
/// as process 187. Beside each is what that release decoded from it, in which every stretch between gaps was checked
/// against a single-step log.
fn version_2(option: &str) -> (PathBuf, String) {
    let ranges = fs::read_to_string(fixture(&format!("journey-v2-{option}.ranges"))).unwrap();
    (fixture(&format!("journey-v2-{option}.etmdb.xz")), ranges)
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Returns the bytes of [`version_1`], without its compression.
pub fn unpacked() -> Vec<u8> {
    let mut bytes = Vec::new();
    std::io::copy(&mut lzma_rust2::XzReader::new(fs::File::open(version_1()).unwrap(), false), &mut bytes).unwrap();
    bytes
}

#[test]
fn a_recording_of_version_1_still_opens() {
    let (json, said) = info(&[&version_1()]);
    assert_eq!((&json["instructions"], &json["gaps"], &*said), (&FIXTURE_COUNT.into(), &0.into(), ""));
    let mut gdb = Server::replay(&version_1()).debug();
    gdb.expect("print 'load_settings'::line", &["= 3\n"]);
    gdb.expect("continue", &["received signal SIGSEGV"]);
    gdb.run("reverse-stepi");
    gdb.expect("bt 1", &["#0 ", " load_settings ("]);
}

#[test]
fn a_filtered_recording_of_version_2_still_opens() {
    let (file, ranges) = version_2("filter");
    assert_eq!(succeed(isolated().args(["decode", "--format", "ranges"]).arg(&file)), ranges);
    let (json, _) = info(&[&file]);
    assert_eq!((&json["instructions"], &json["gaps"]), (&332.into(), &5.into()));
    let mut gdb = Server::replay(&file).debug();
    gdb.run("break *system_calls");
    gdb.expect("reverse-continue", &["Breakpoint 1, system_calls () at ", "journey.c:34"]);
}

#[test]
fn a_recording_of_whole_cpus_in_version_2_still_opens_with_each_process() {
    let (file, ranges) = version_2("cpu");
    assert_eq!(succeed(isolated().args(["decode", "--format", "ranges"]).arg(&file)), ranges);
    let (json, _) = info(&[&file]);
    assert_eq!((&json["instructions"], &json["gaps"]), (&723.into(), &26.into()));
    for (options, thread, program) in
        [(&[][..], "189.189 \"journey\"", "/tmp/journey"), (&["--pid", "187"], "187.187 \"other\"", "/tmp/other")]
    {
        let mut gdb = Server::start("replay", |command| command.arg(&file).args(options)).debug();
        gdb.expect("info threads", &[thread]);
        gdb.expect("info inferiors", &[program]);
        gdb.run("break handler");
        gdb.expect("reverse-continue", &["Breakpoint 1, handler (", "journey.c:30"]);
    }
}

/// `etmdb record --emulate` made this of values-v3.c, with `abc` as its input. Never make it again either.
#[test]
fn a_recording_of_version_3_still_opens_with_its_values() {
    let file = fixture("values-v3.etmdb.xz");
    assert_eq!(info(&[&file]).1, "");
    let mut gdb = Server::replay(&file).debug();
    gdb.expect("print word[0]", &["= 0 "]);
    gdb.run_all(&["break wipe", "reverse-continue"]);
    gdb.expect("print word", &["= \"abc\"\n"]);
}

#[test]
fn a_damaged_recording_gives_what_is_sound() {
    let (bytes, file) = (unpacked(), tempfile::NamedTempFile::new().unwrap());
    let find = |text: &[u8]| bytes.windows(text.len()).position(|window| window == text).unwrap();
    let with =
        |at: usize, text: &[u8]| fs::write(file.path(), [&bytes[..at], text, &bytes[at + text.len()..]].concat());

    with(find(b"\x7fELF") + 0x200, b"changed").unwrap();
    let (json, said) = info(&[&file.path()]);
    assert!(json["instructions"] == 0 && said.contains("settings is cut short or damaged"), "{said}");

    fs::write(file.path(), &bytes[..bytes.len() - 10_000]).unwrap();
    let (json, said) = info(&[&file.path()]);
    assert!(json["instructions"] == FIXTURE_COUNT && said.contains("The core is cut short"), "{said}");

    with(find(b"\"version\":1"), b"\"version\":4").unwrap();
    assert!(refusal(&[&file.path()]).contains("version 4, and this etmdb reads up to 3: use a newer etmdb"));

    let places = (0..2500).step_by(41).chain((2500..bytes.len()).step_by(bytes.len() / 30));
    survives_damage(&bytes, places, |file| run(&[&"info", &file]));
}

#[test]
fn opening_a_recording_writes_nothing_whatever_names_it_holds() {
    let directory = TempDir::new().unwrap();
    let (inner, file) = (directory.path().join("inner"), directory.path().join("recording"));
    fs::create_dir(&inner).unwrap();
    let mut archive = tar::Builder::new(Vec::new());
    for name in ["../escaped".into(), directory.path().join("absolute").display().to_string(), "plain".into()] {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(1);
        header.set_cksum();
        archive.append(&header, &b"x"[..]).unwrap();
    }
    fs::write(&file, [&archive.get_ref()[..], &unpacked()].concat()).unwrap();
    let listing = succeed(isolated().current_dir(&inner).env("TMPDIR", &inner).arg("info").arg(&file));
    assert!(listing.contains(&format!("Instructions: {FIXTURE_COUNT}")), "{listing}");
    assert_eq!((directory.path().read_dir().unwrap().count(), inner.read_dir().unwrap().count()), (2, 0));
}
