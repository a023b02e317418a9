//! Linux perf on this machine, as the reference for what a perf.data holds.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use crate::support::succeed;

/// The address of each instruction, by thread.
pub type Instructions = BTreeMap<u32, Vec<u64>>;

/// Returns what perf and OpenCSD decode, with code from `sysroot` alone.
pub fn script(data: &Path, sysroot: &Path) -> Instructions {
    // Given pipe-mode data as a file, perf misplaces the payloads by the size of the header and loses the last frame.
    let is_pipe_mode = std::fs::read(data).is_ok_and(|bytes| bytes[8] == 16);
    let input = if is_pipe_mode { r#"cat "$0" | perf script -i -"# } else { r#"perf script -i "$0""# };
    let mut perf = Command::new("sh");
    perf.args(["-c", &format!(r#"{input} --force --itrace=i1i -F tid,ip --symfs "$1""#)]).arg(data).arg(sysroot);
    let mut threads = Instructions::new();
    for line in succeed(perf.env("HOME", sysroot).env("DEBUGINFOD_URLS", "")).lines() {
        let (thread, address) = line.trim().split_once(' ').unwrap();
        threads.entry(thread.parse().unwrap()).or_default().push(u64::from_str_radix(address.trim(), 16).unwrap());
    }
    threads
}

/// Returns what etmdb decodes, less the instructions whose text holds one of `omitted`.
pub fn decoded(arguments: &[&dyn AsRef<OsStr>], omitted: &[&str]) -> Instructions {
    let mut etmdb = Command::new(env!("CARGO_BIN_EXE_etmdb"));
    let listing = succeed(etmdb.args(["decode", "--format", "instructions"]).args(arguments));
    let (mut threads, mut thread) = (Instructions::new(), 0);
    for line in listing.lines() {
        let mut words = line.split_whitespace();
        match (words.next(), words.next()) {
            (Some("thread:"), Some(number)) => thread = number.parse().unwrap(),
            (Some(number), Some(address)) if number.parse::<u64>().is_ok() && address.starts_with("0x") => {
                let address = u64::from_str_radix(address[2..].trim_end_matches(':'), 16).unwrap();
                let addresses = threads.entry(thread).or_default();
                if !omitted.iter().any(|text| line.contains(text)) {
                    addresses.push(address);
                }
            }
            _ => {}
        }
    }
    threads
}

#[track_caller]
pub fn assert_same(actual: &Instructions, expected: &Instructions) {
    assert_eq!(actual.keys().collect::<Vec<_>>(), expected.keys().collect::<Vec<_>>());
    assert!(!expected.is_empty());
    for ((thread, actual), expected) in actual.iter().zip(expected.values()) {
        let common = actual.iter().zip(expected).take_while(|(a, b)| a == b).count();
        let around = |all: &[u64]| all.iter().skip(common.saturating_sub(3)).take(8).copied().collect::<Vec<_>>();
        let lengths = (actual.len(), expected.len());
        assert!(
            actual == expected,
            "thread {thread}, {lengths:?} long, differs after {common}:\n{:x?}\n{:x?}",
            around(actual),
            around(expected)
        );
    }
}

/// Returns one source's ETMv4 packets in formatter frames.
pub fn frames(id: u8, packets: &[u8]) -> Vec<u8> {
    let frame = |data: &[u8]| {
        // The filler is a Context packet that changes nothing.
        let mut frame = [0x80; 16];
        frame[0] = id << 1 | 1;
        frame[15] = 0;
        frame[1..][..data.len()].copy_from_slice(data);
        for even in (2..15).step_by(2) {
            frame[15] |= (frame[even] & 1) << (even / 2);
            frame[even] &= !1;
        }
        frame
    };
    packets.chunks(14).flat_map(frame).collect()
}
