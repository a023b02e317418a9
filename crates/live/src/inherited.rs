//! The signals that etmdb was started with ignored, as by `nohup`. A program that it starts must find them so too.

use std::fs;
use std::sync::LazyLock;

use nix::sys::signal::Signal;

static IGNORED: LazyLock<Vec<Signal>> = LazyLock::new(|| {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let digits = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap_or_default();
    let mask = u64::from_str_radix(digits.trim(), 16).unwrap_or(0);
    // It is Rust's runtime that ignores SIGPIPE.
    Signal::iterator().filter(|&signal| signal != Signal::SIGPIPE && mask >> (signal as u32 - 1) & 1 != 0).collect()
});

/// Notes which signals are ignored now. It must be called before etmdb installs a handler, which an exec would turn
/// into the default action.
pub fn note_ignored_signals() {
    LazyLock::force(&IGNORED);
}

/// Returns the signals that were ignored when etmdb started.
pub fn ignored_signals() -> &'static [Signal] {
    &IGNORED
}
