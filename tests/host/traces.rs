//! `info` and `decode` on traces from real hardware, against what OpenCSD makes of them.

use std::io::Read;
use std::path::Path;

use crate::cases::{opencsd_listing, snapshot_of};
use crate::harness::{etmdb, public_data};
use crate::support::{assert_in_order, run, succeed};

/// Returns the start, end and instruction count of each range, with ranges that touch joined.
pub fn merged_ranges(text: &str) -> Vec<(u64, u64, u64)> {
    let mut runs: Vec<(u64, u64, u64)> = Vec::new();
    for line in text.lines().filter(|line| line.starts_with("0x")) {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let address = |index: usize| u64::from_str_radix(&fields[index][2..], 16).unwrap();
        let (start, end, count) = (address(0), address(1), fields[2].parse().unwrap());
        match runs.last_mut() {
            Some(last) if last.1 == start => *last = (last.0, end, last.2 + count),
            _ => runs.push((start, end, count)),
        }
    }
    runs
}

pub fn expected_ranges(file: &Path) -> Vec<(u64, u64, u64)> {
    let mut text = String::new();
    flate2::read::GzDecoder::new(std::fs::File::open(file).unwrap()).read_to_string(&mut text).unwrap();
    merged_ranges(&text)
}

#[test]
#[ignore = "needs the public traces"]
fn ranges_equal_those_of_opencsd() {
    let mut streams = 0;
    for trace in public_data("traces").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        for file in trace.join("expected").read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()) {
            let (buffer, id) = file.file_stem().unwrap().to_str().unwrap().rsplit_once('.').unwrap();
            let listing = succeed(etmdb().arg("decode").arg(&trace).args([
                "--format",
                "ranges",
                "--buffer",
                buffer,
                "--trace-id",
                id,
            ]));
            let (actual, expected) = (merged_ranges(&listing), expected_ranges(&file));
            let difference =
                (0..actual.len().max(expected.len())).find(|&index| actual.get(index) != expected.get(index));
            assert_eq!(
                difference.map(|index| (index, actual.get(index), expected.get(index))),
                None,
                "{}",
                file.display()
            );
            streams += 1;
        }
    }
    assert_eq!(streams, 44);
}

#[test]
#[ignore = "needs the public traces"]
fn the_checker_that_comes_with_the_traces_agrees() {
    let checker = public_data("tools/check-traces");
    let verdict = succeed(std::process::Command::new("python3").arg(checker).arg(etmdb().get_program()));
    assert_eq!(verdict, "44 passed, 0 failed\n");
}

fn info(input: &Path) -> serde_json::Value {
    serde_json::from_str(&succeed(etmdb().arg("info").arg(input).arg("--json"))).unwrap()
}

#[test]
#[ignore = "needs the public traces"]
fn history_counts_what_opencsd_does_where_the_code_matches() {
    for (name, stream) in [("bugfix-exact-match", "etr_0.0x12"), ("juno-uname-002", "ETB_0.0x16")] {
        let trace = public_data(&format!("traces/{name}"));
        let expected: u64 =
            expected_ranges(&trace.join(format!("expected/{stream}.gz"))).iter().map(|range| range.2).sum();
        let info = info(&trace);
        assert_eq!(info["instructions"], expected);
        assert_eq!(info["threads"].as_array().unwrap().len(), 1);
        assert_eq!(info["gaps"] == 0, name == "bugfix-exact-match");
    }
}

#[test]
#[ignore = "needs the public traces"]
fn a_few_contradictions_are_notes_in_the_listing_and_gaps_in_the_history() {
    let trace = public_data("traces/ete_ip");
    let listing = succeed(etmdb().arg("decode").arg(&trace).args(["--format", "ranges"]));
    assert!(listing.contains("note: the trace contradicts the code at 0x1a86f8\n"));
    let json = info(&trace);
    assert_eq!((&json["instructions"], &json["threads"][0]["gap_causes"]["contradiction"]), (&6573.into(), &2.into()));
    assert_in_order(json["warnings"][0].as_str().unwrap(), &["disagrees with the trace: 2 contradictions at 2 places"]);

    let json = succeed(etmdb().arg("info").arg(public_data("traces/q_elem")).args(["--json", "--buffer", "ETB_2"]));
    assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap()["instructions"], 1174);
}

#[test]
#[ignore = "needs the public traces"]
fn a_dump_of_another_build_gives_no_instruction_as_fact() {
    let trace = public_data("traces/juno_r1_1");
    let verdict = "kernel_dump.bin does not fit the trace: 2269 contradictions at 211 places";
    for options in [&[][..], &["--trace-id", "0x11"]] {
        let summary = succeed(etmdb().arg("info").arg(&trace).args(options));
        assert_in_order(&summary, &[verdict, "Input:", "Instructions: 0\n"]);
        let listing = succeed(etmdb().arg("decode").arg(&trace).args(["--format", "ranges"]).args(options));
        assert_in_order(&listing, &[verdict, "source:", "\n0x"]);
        assert_eq!(listing.lines().find(|line| line.starts_with("0x") && !line.ends_with(" doubtful")), None);
    }
    assert_in_order(&run(etmdb().args(["replay", "--stdio"]).arg(&trace)).stderr, &[verdict, "nothing to replay"]);
}

#[test]
fn all_between_the_addresses_on_either_side_of_a_contradiction_is_withdrawn() {
    let snapshot = snapshot_of("contradiction");
    let listing = succeed(etmdb().arg("decode").arg(snapshot.path()).args(["--format", "instructions"]));
    assert_eq!(listing.lines().skip(1).collect::<Vec<_>>(), ["1\t0x0000000000001100:\tb\t#0x1100"]);
    assert_eq!(info(snapshot.path())["threads"][0]["lost_before"], serde_json::json!(["contradiction"]));
}

#[test]
#[ignore = "needs the public traces"]
fn packets_equal_those_of_opencsd_even_without_code() {
    for (name, id) in [("juno-ret-stck", "0x10"), ("juno-uname-001", "0x10"), ("init-short-addr", "0")] {
        let trace = public_data(&format!("traces/{name}"));
        let ours = succeed(etmdb().arg("decode").arg(&trace).args(["--format", "packets", "--trace-id", id]));
        let ours = ours.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[1..] {
            ["atoms" | "address", value, ..] => Some(value.to_owned()),
            _ => None,
        });
        let theirs = opencsd_listing(&trace, &["-id", id][..if id == "0" { 0 } else { 2 }]);
        let theirs = theirs.lines().filter_map(|line| match line.split_once("Addr=0x") {
            Some((_, digits)) => {
                Some(format!("{:#x}", u64::from_str_radix(digits.split([';', ' ']).next()?, 16).unwrap()))
            }
            None => line.contains("I_ATOM").then(|| line.rsplit(' ').next().unwrap().to_owned()),
        });
        let (ours, theirs): (Vec<_>, Vec<_>) = (ours.collect(), theirs.collect());
        assert!(!theirs.is_empty(), "{name}");
        let difference = ours.iter().zip(&theirs).enumerate().find(|(_, (a, b))| a != b);
        assert_eq!((difference, ours.len()), (None, theirs.len()), "{name}");
    }
}

#[test]
#[ignore = "needs the public traces"]
fn an_input_with_no_instructions_says_why() {
    let reasons = [
        ("juno-ret-stck", "kernel_dump.bin is missing"),
        ("juno-uname-001", "The dump libc-2.21.so.bin cannot be read"),
        ("init-short-addr", "No instructions: no code is available at 0x2ebc"),
        ("stm_only", "STM trace"),
        ("tme_tcancel", "a transaction failed"),
        ("event_test", "none says that an instruction ran"),
    ];
    for (name, reason) in reasons {
        let trace = public_data(&format!("traces/{name}"));
        let output = run(etmdb().arg("info").arg(&trace));
        assert_in_order(&output.stderr, &[reason]);
        assert_in_order(&output.stderr, &["No instructions: "]);
        let output = run(etmdb().args(["replay", "--listen", ":0"]).arg(&trace));
        assert_eq!(output.status.code(), Some(1));
        assert_in_order(&output.stderr, &["No instructions: ", "nothing to replay"]);
    }
}
