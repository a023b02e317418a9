//! What `/proc/TID/status` says of a thread.

use std::fs;

use etmdb_core::{Signal, ThreadId};

/// What becomes of a signal that a thread is given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Disposition {
    /// A handler starts.
    Caught,
    /// The process ends.
    Fatal,
    /// It is ignored or blocked, or it only stops or continues the process.
    Harmless,
}

impl Disposition {
    pub fn of(thread: ThreadId, signal: Signal) -> Self {
        let status = read(thread).unwrap_or_default();
        let is_in = |set| {
            let mask = field(&status, set).and_then(|mask| u64::from_str_radix(mask, 16).ok());
            mask.is_some_and(|mask| mask.wrapping_shr(signal.0.wrapping_sub(1) as u32) & 1 == 1)
        };
        if is_in("SigBlk") || is_in("SigIgn") {
            Self::Harmless
        } else if is_in("SigCgt") {
            Self::Caught
        } else if signal.is_fatal_by_default() {
            Self::Fatal
        } else {
            Self::Harmless
        }
    }
}

pub fn status_number(thread: ThreadId, name: &str) -> Option<u32> {
    status_field(thread, name)?.parse().ok()
}

/// Returns the first word of a line.
pub fn status_field(thread: ThreadId, name: &str) -> Option<String> {
    field(&read(thread)?, name).map(str::to_owned)
}

fn read(thread: ThreadId) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{thread}/status")).ok()?).into_owned())
}

fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?.split_whitespace().next()
}
