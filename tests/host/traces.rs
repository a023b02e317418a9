//! `info` and `decode` on traces from real hardware, against what OpenCSD makes of them.

use std::io::Read;
use std::path::Path;

use crate::harness::{etmdb, need, shared};
use crate::support::succeed;

/// Start, end and instruction count, with ranges that touch joined.
fn merged_ranges(text: &str) -> Vec<(u64, u64, u64)> {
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
fn ranges_equal_those_of_opencsd() {
    let mut streams = 0;
    for name in ["bugfix-exact-match", "juno-uname-002", "juno_r1_1", "a57_single_step"] {
        let trace = need!(shared(&format!("traces/{name}")));
        for file in trace.join("expected").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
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
    assert_eq!(streams, 7);
}
