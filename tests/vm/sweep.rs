//! One session in GDB against a single-step log, on each topology and kernel, and with each habit of real tracers.
//!
//! The tests that run by default cover each of those once. `scripts/test-sweep` runs the whole product.

use crate::bench::Bench;
use crate::history::{disturb_until_finish, place_in};
use crate::stretches::{assert_same_instructions, assert_stretches_ran, stretches};

/// The name of each topology, and the options of `record btrace etm` that choose its sink.
const TOPOLOGIES: [(&str, &str); 9] = [
    ("shared", "sink=tmc_etr0"),
    ("etf", "sink=tmc_etf0"),
    ("etb", "sink=etb0"),
    ("clusters", "sink=tmc_etr0 cpus=0-1"),
    ("joined-clusters", "sink=tmc_etr0"),
    ("per-core", "sink=default"),
    ("per-core-etf", "sink=default"),
    ("trbe", "sink=default"),
    ("mixed", "sink=default"),
];

const OVERFLOW: &str = "overflow=150";
const HABITS: [&str; 9] = [
    "",
    "a53-opening",
    "a53-zero-opening",
    "trace-on-in-sync",
    OVERFLOW,
    "dense-timestamps",
    "short-exception",
    "leaving-address",
    "early-exception",
];
/// These are the habits that one tracer can have together, and that lose nothing and need no large sink.
const LOSSLESS_HABITS: &str = "a53-opening trace-on-in-sync short-exception leaving-address early-exception";

/// The program makes all its stops, system calls and moves within this many instructions.
const EVENTFUL: usize = 400;

fn check_session(bench: &Bench, log: &[u64], options: &str, habits: &str) {
    let program = bench.start_at_gate("./mid-journey");
    let mut gdb = bench.session(bench.serve("attach", &format!("--no-record {}", program.pid())));
    bench.succeed("echo >gate");
    gdb.expect("x/i $pc", &["\tsvc\t"]);
    let start = place_in(log, &mut gdb);
    let timestamps = if habits.contains("dense-timestamps") { "timestamps=on" } else { "" };
    gdb.run(&format!("record btrace etm {options} {timestamps}"));
    bench.habits(habits);
    disturb_until_finish(&mut gdb);
    let ran = &log[start..place_in(log, &mut gdb)];

    gdb.run("record save /share/recording");
    let kept = stretches(&bench.share().join("recording"), &[]);
    let (losses, all_kept) = (bench.losses(), kept.concat());
    if habits.contains(OVERFLOW) {
        // The calls do not repeat, so a stretch across a loss would be nowhere in the log.
        assert_stretches_ran(&kept, ran);
        assert!((2..=losses + 1).contains(&kept.len()), "{losses} losses left {} stretches", kept.len());
        assert!((ran.len() / 2..ran.len()).contains(&all_kept.len()), "{} of {}", all_kept.len(), ran.len());
    } else {
        gdb.expect("info record", &[&format!("Recorded {} instructions", ran.len()), "(0 gaps)"]);
        assert_same_instructions(&all_kept, ran);
        gdb.run("tbreak *wander");
        gdb.expect("reverse-continue", &["Temporary breakpoint 6, wander ("]);
    }

    gdb.run(&format!("record goto {EVENTFUL}"));
    let visited = gdb.walk_back();
    assert!(visited.len() + losses + 1 >= EVENTFUL, "{} instructions were visited", visited.len());
    assert_same_instructions(&visited, &all_kept[..visited.len()]);
    gdb.expect("detach", &["detached]"]);
    assert_eq!(program.wait(), 0);
}

fn check(kernel: &str, topology: &str, habit_sets: &[&str]) {
    // A board that has default options is named as other tests name it, so that they share it.
    let board = [("--kernel", kernel, "6.12"), ("--topology", topology, "shared")]
        .into_iter()
        .filter(|(_, value, default)| value != default)
        .map(|(option, value, _)| format!("{option} {value}"));
    let bench = Bench::take_with(&Vec::from_iter(board).join(" "));
    let log = bench.step_log("./mid-journey");
    let (_, options) = TOPOLOGIES.iter().find(|(name, _)| *name == topology).unwrap();
    for habits in habit_sets {
        println!("--- Linux {kernel}, topology {topology}, habits: {habits}");
        check_session(&bench, &log, options, habits);
    }
}

fn check_every_habit(kernel: &str, topology: &str) {
    check(kernel, topology, &[&HABITS[..], &[LOSSLESS_HABITS]].concat());
}

#[test]
fn a_shared_etr_with_no_habit_and_with_each() {
    check("6.12", "shared", &["", "a53-zero-opening dense-timestamps", LOSSLESS_HABITS, OVERFLOW]);
}

#[test]
fn an_etf_alone() {
    check("6.12", "etf", &[LOSSLESS_HABITS]);
}

#[test]
fn two_clusters() {
    check("6.12", "clusters", &[LOSSLESS_HABITS]);
}

#[test]
fn sinks_for_each_core() {
    check("6.12", "per-core", &[LOSSLESS_HABITS]);
}

#[test]
fn trbe() {
    check("6.12", "trbe", &[LOSSLESS_HABITS, OVERFLOW]);
}

#[test]
fn linux_6_1() {
    check("6.1", "trbe", &[""]);
}

#[test]
fn the_newest_linux() {
    check("newest", "joined-clusters", &[""]);
}

/// Makes a module with a test for each topology, which has every habit in turn.
macro_rules! sweep {
    ($module:ident, $kernel:literal: $($topology:ident),*) => {
        mod $module {
            $(
                #[test]
                #[ignore = "takes long: run scripts/test-sweep"]
                fn $topology() {
                    super::check_every_habit($kernel, &stringify!($topology).replace('_', "-"));
                }
            )*
        }
    };
}

sweep!(all_on_6_12, "6.12": shared, etf, etb, clusters, joined_clusters, per_core, per_core_etf, trbe, mixed);
sweep!(all_on_newest, "newest": shared, etf, etb, clusters, joined_clusters, per_core, per_core_etf, trbe, mixed);
// Debian's 6.1 has a driver for no other sink.
sweep!(all_on_6_1, "6.1": trbe);
