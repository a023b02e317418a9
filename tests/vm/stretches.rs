//! The instructions of a saved recording, decoded on the host, and their comparison with a single-step log.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::bench::Bench;
use crate::support::{assert_in_order, succeed};

/// Runs `etmdb record`, and brings the recording to the host.
pub fn record(bench: &Bench, arguments: &str) -> PathBuf {
    let (_, output) = bench.shell(&format!("etmdb record -o recording {arguments}; mv recording /share"));
    assert_in_order(&output, &["Saved the history"]);
    bench.share().join("recording")
}

/// Returns what `etmdb decode` prints.
pub fn decode(recording: &Path, options: &[&str]) -> String {
    succeed(Command::new(env!("CARGO_BIN_EXE_etmdb")).arg("decode").arg(recording).args(options))
}

/// The address of each instruction, in a list for each stretch that has no gap.
pub fn stretches(recording: &Path, options: &[&str]) -> Vec<Vec<u64>> {
    let mut all = vec![Vec::new()];
    for line in decode(recording, &[options, &["--format", "ranges"]].concat()).lines() {
        let mut numbers = line.split(' ').map_while(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        match (numbers.next(), numbers.next()) {
            (Some(start), Some(end)) => all.last_mut().unwrap().extend((start..end).step_by(4)),
            _ if line.starts_with("gap") => all.push(Vec::new()),
            _ => {}
        }
    }
    all.retain(|stretch| !stretch.is_empty());
    all
}

/// Asserts that the log has each stretch, after the one before it.
#[track_caller]
pub fn assert_stretches_ran(stretches: &[Vec<u64>], log: &[u64]) {
    let mut rest = log;
    for (number, stretch) in stretches.iter().enumerate() {
        let Some(start) = rest.windows(stretch.len()).position(|piece| piece == stretch) else {
            panic!("stretch {number} of {} never ran: {:x?}", stretches.len(), &stretch[..stretch.len().min(100)]);
        };
        rest = &rest[start + stretch.len()..];
    }
}

/// Asserts that two lists of addresses are equal, and otherwise shows where they part.
#[track_caller]
pub fn assert_same_instructions(traced: &[u64], stepped: &[u64]) {
    let common = traced.iter().zip(stepped).take_while(|(a, b)| a == b).count();
    let context = |all: &[u64]| all.iter().skip(common.saturating_sub(4)).take(10).copied().collect::<Vec<_>>();
    assert!(
        traced == stepped,
        "{} traced and {} stepped instructions differ after {common}:\ntraced  {:x?}\nstepped {:x?}",
        traced.len(),
        stepped.len(),
        context(traced),
        context(stepped),
    );
}
