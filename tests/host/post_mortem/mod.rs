//! Files that outlive the process: perf.data, cores and recordings.

mod aarch32;
mod android;
mod cores;
mod foreign;
mod images;
mod kernel;
mod limits;
mod model;
mod old_recordings;
mod order;
mod past_values;
#[path = "../../support/perf.rs"]
mod perf;
mod perf_data;
mod recordings;
mod samples;
mod saving;
mod served;
mod wrong_builds;

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::harness::etmdb;
use crate::support::{self, Output};

type Arguments<'a> = &'a [&'a dyn AsRef<OsStr>];

/// Returns a command for etmdb, with no cache of the user's to find files in.
fn isolated() -> Command {
    let mut command = etmdb();
    command.env("HOME", env!("CARGO_TARGET_TMPDIR"));
    command.env_remove("XDG_CACHE_HOME").env_remove("PERF_BUILDID_DIR").env_remove("DEBUGINFOD_CACHE_PATH");
    command
}

fn run(arguments: Arguments<'_>) -> Output {
    support::run(isolated().args(arguments))
}

/// Runs `info --json`, and returns its result and what it printed on standard error.
#[track_caller]
fn info(arguments: Arguments<'_>) -> (Value, String) {
    let output = support::run(isolated().args(["info", "--json"]).args(arguments));
    assert!(output.status.success(), "{}", output.stderr);
    (serde_json::from_str(&output.stdout).unwrap(), output.stderr)
}

/// Returns the message with which `info` fails.
#[track_caller]
fn refusal(arguments: Arguments<'_>) -> String {
    let output = support::run(isolated().arg("info").args(arguments));
    assert_eq!(output.status.code(), Some(1), "{}{}", output.stdout, output.stderr);
    output.stderr
}

fn compile(source: &Path, output: &Path, flags: &[&str]) {
    support::succeed(Command::new("aarch64-linux-gnu-gcc").arg("-g").arg(source).args(flags).arg("-o").arg(output));
}

/// Checks that each shortening of `bytes` and each damaged copy ends in a result or a message, and never in a panic.
fn survives_damage(bytes: &[u8], places: impl Iterator<Item = usize>, mut attempt: impl FnMut(&Path) -> Output) {
    let file = tempfile::NamedTempFile::new().unwrap();
    for place in places {
        let mut damaged = bytes.to_vec();
        let end = bytes.len().min(place + 1 + place % 8);
        damaged[place..end].fill(if place % 3 == 0 { 0 } else { 0xff });
        for variant in [&bytes[..place], &damaged] {
            std::fs::write(file.path(), variant).unwrap();
            let output = attempt(file.path());
            assert!(matches!(output.status.code(), Some(0 | 1)), "at {place}: {}", output.stderr);
            let is_silent_failure = output.stderr.is_empty() && !output.stdout.contains("Thread");
            assert!(!is_silent_failure, "at {place}: {}", output.stdout);
        }
    }
}
