//! Stacks that are too deep to rebuild whole at each step.

use std::path::PathBuf;

use crate::cross::Program;
use crate::harness::{Server, etmdb};
use crate::support::{assert_in_order, gdb, run, succeed};

fn record(program: &Program, depth: u32, options: &[&str]) -> PathBuf {
    let (saved, mut recorder) = (program.directory.path().join("saved"), etmdb());
    program.environment(&mut recorder).env("QEMU_STACK_SIZE", "128M").current_dir(program.directory.path());
    recorder.args(["record", "--emulate", "-o"]).arg(&saved).args(options);
    run(recorder.arg("--").arg(&program.path).arg(depth.to_string()));
    saved
}

/// Prints the name and the stack pointer of each frame, between two `~`.
const FRAMES: &str = "python f = gdb.newest_frame(); \
    fs = iter(lambda: (f, globals().update(f=f and f.older()))[0], None); \
    print('~', *(f'{x.name()}:{int(x.read_register(\"sp\")):x}' for x in fs), '~')";

fn frames(transcript: &str) -> Vec<&str> {
    transcript.split('~').nth(1).unwrap_or_else(|| panic!("{transcript}")).split_whitespace().collect()
}

#[test]
fn frames_are_the_same_however_much_of_the_stack_was_rebuilt() {
    const DEPTH: u32 = 1500;
    for (flags, options) in [
        (&["-O0", "-static"][..], &[][..]),
        (&["-O1", "-fomit-frame-pointer", "-static"], &["--no-core"]),
        (&["-O1", "-mthumb", "-static"], &[]),
        (&["-O0", "-marm", "-static"], &["--no-core"]),
    ] {
        let program = Program::build("recursion.c", flags);
        let saved = record(&program, DEPTH, options);
        let stepped = ["reverse-stepi", "reverse-finish", "reverse-finish", "reverse-stepi", "info record", FRAMES];
        let transcript = Server::replay(&saved).gdb(&[&[gdb::LOAD_SCRIPT], &stepped[..]].concat());
        let found = frames(&transcript);
        let count = |name: &str| found.iter().filter(|frame| frame.starts_with(name)).count() as u32;
        assert_eq!((count("dive:"), count("swim:"), count("main:")), (DEPTH - 1, 2, 1), "{flags:?}: {transcript}");

        // The first place that a server is asked about has its whole stack rebuilt.
        let (_, rest) = transcript.split_once("At instruction ").unwrap();
        let server = Server::replay(&saved);
        let goto = format!("record goto {}", rest.split('.').next().unwrap());
        assert!(found == frames(&server.gdb(&[gdb::LOAD_SCRIPT, &goto, FRAMES])), "{flags:?}: {transcript}");
    }
}

#[test]
fn a_million_calls_can_be_stepped_through_and_reported() {
    let program = Program::build("recursion.c", &["-O0", "-static"]);
    let saved = record(&program, 1_000_000, &[]);
    let transcript = Server::replay(&saved).gdb(&[
        gdb::LOAD_SCRIPT,
        "reverse-stepi 1000",
        "record goto end",
        "record goto call",
        "record goto call",
        "frame 5000",
        "break swim",
        "reverse-continue",
        "bt 2",
    ]);
    assert_in_order(
        &transcript,
        &["dive (depth=999999)", "dive (depth=999998)", "#5000 ", "swim (depth=999007)", "#1 ", "dive (depth=999007)"],
    );
    assert_in_order(&succeed(etmdb().arg("report").arg(&saved)), &["recursion in", "dive (depth=1000000)", "main"]);
}
