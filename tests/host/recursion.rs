//! Stacks that are too deep to rebuild whole at each step.

use std::path::PathBuf;

use serde_json::Value;

use crate::cross::Program;
use crate::harness::{Server, etmdb};
use crate::support::gdb::Gdb;
use crate::support::{assert_in_order, run, succeed};

fn record(program: &Program, depth: u32, options: &[&str]) -> PathBuf {
    let (saved, mut recorder) = (program.directory.path().join("saved"), etmdb());
    program.environment(&mut recorder).env("QEMU_STACK_SIZE", "128M").current_dir(program.directory.path());
    recorder.args(["record", "--emulate", "-o"]).arg(&saved).args(options);
    run(recorder.arg("--").arg(&program.path).arg(depth.to_string()));
    saved
}

/// Returns the name and the stack pointer of each frame.
fn frames(gdb: &mut Gdb) -> Vec<String> {
    let listing = gdb.run(
        "python\n\
         frame = gdb.newest_frame()\n\
         while frame: print(frame.name(), hex(int(frame.read_register('sp')))); frame = frame.older()\n\
         end",
    );
    listing.lines().map(String::from).collect()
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
        let mut gdb = Server::replay(&saved).debug();
        gdb.load_script();
        gdb.run_all(&["reverse-stepi", "reverse-finish", "reverse-finish", "reverse-stepi"]);
        let status = gdb.run("info record");
        let found = frames(&mut gdb);
        let count = |name: &str| found.iter().filter(|frame| frame.starts_with(name)).count() as u32;
        assert_eq!((count("dive "), count("swim "), count("main ")), (DEPTH - 1, 2, 1), "{flags:?}");

        // The first place that a server is asked about has its whole stack rebuilt.
        let (_, rest) = status.split_once("At instruction ").unwrap();
        let mut gdb = Server::replay(&saved).debug();
        gdb.load_script();
        gdb.run(&format!("record goto {}", rest.split('.').next().unwrap()));
        assert!(found == frames(&mut gdb), "{flags:?}");
    }
}

#[test]
fn a_million_calls_can_be_stepped_through_and_reported() {
    let program = Program::build("recursion.c", &["-O0", "-static"]);
    let saved = record(&program, 1_000_000, &[]);
    let mut gdb = Server::replay(&saved).debug();
    gdb.load_script();
    gdb.run_all(&["reverse-stepi 1000", "record goto end"]);
    gdb.expect("record goto call", &["dive (depth=999999)"]);
    gdb.expect("record goto call", &["dive (depth=999998)"]);
    gdb.expect("frame 5000", &["#5000 ", " in dive (depth=995003)"]);
    gdb.run("break swim");
    gdb.expect("reverse-continue", &["swim (depth=999007)"]);
    gdb.expect("bt 2", &["#1 ", "dive (depth=999007)"]);

    // Inside main are 1,000,001 frames of dive and 1,000 of swim.
    let report = succeed(etmdb().arg("report").arg(&saved));
    let inner = ["recursion in", "\n  #0 ", " in dive (depth=1000000)", "\n  #63 "];
    let outer = ["\n  [1000936 frames not shown]\n  #1001000 ", " in dive", "\n  #1001001 ", " in main (argc="];
    assert_in_order(&report, &[inner, outer].concat());
}

#[test]
fn a_report_has_the_frames_that_gdb_has_at_both_ends_of_a_deep_stack() {
    let program = Program::build("recursion.c", &["-O0", "-static"]);
    for depth in [40, 60, 61, 62, 500] {
        let saved = record(&program, depth, &[]);
        let mut gdb = Server::replay(&saved).debug();
        gdb.run("set backtrace past-main on");
        let all = frames(&mut gdb);
        let expected: Vec<_> = all.iter().map(|frame| frame.split(' ').next().unwrap()).collect();

        let report: Value = serde_json::from_str(&succeed(etmdb().args(["report", "--json"]).arg(&saved))).unwrap();
        let [inner, outer] = ["backtrace", "outer_frames"].map(|field| {
            Vec::from_iter(report[field].as_array().unwrap().iter().map(|frame| frame["function"].as_str().unwrap()))
        });
        assert_eq!(inner.len(), expected.len().min(64));
        assert_eq!(report["omitted_frames"], expected.len() - inner.len());
        // The C library has several names for the function that calls main.
        let to_main = |names: &[&str]| names.split(|name| *name == "main").next().unwrap().join(" ");
        assert_eq!(to_main(&inner), to_main(&expected[..inner.len()]));
        assert_eq!(to_main(&outer).contains("dive"), expected[inner.len()..].contains(&"dive"));
        let shown = [inner, outer].concat();
        assert_eq!(shown.iter().filter(|name| **name == "main").count(), 1, "{shown:?}");
        assert_eq!(shown.last(), Some(&"_start"));
    }
}
