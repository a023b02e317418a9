//! The most that an input may hold. Each is far above what is met in use; docs/files.md lists them.

use std::fmt::Display;

/// The most of something that an input may hold, and what to tell a user whose input has more.
pub struct Limit {
    pub most: u64,
    what: &'static str,
    advice: &'static str,
}

const DAMAGED: &str = "It is most likely damaged: copy it again from where it was made.";

pub const UNPACKED_BYTES: Limit =
    Limit { most: 64 << 30, what: "bytes to unpack", advice: "Save it as a plain file, which may have any size." };
pub const THREADS: Limit =
    Limit { most: 1 << 18, what: "threads", advice: "Record fewer processes, or for less time." };
/// This is as many CPUs as Linux supports on arm64.
pub const CPUS: Limit = Limit { most: 4096, what: "CPUs", advice: DAMAGED };
/// Every child process has a copy of its parent's mappings.
pub const INHERITED_MAPPINGS: Limit =
    Limit { most: 1 << 24, what: "mappings that children inherit", advice: THREADS.advice };
pub const MANIFEST_BYTES: Limit = Limit { most: 1 << 30, what: "bytes of manifest", advice: DAMAGED };
pub const EPOCHS: Limit = Limit { most: 1 << 20, what: "epochs", advice: DAMAGED };
/// The most that is unpacked of what a recording's system calls and signals wrote. The rest counts as not logged.
pub const KERNEL_BYTES: u64 = if usize::BITS < 64 { 1 << 30 } else { 16 << 30 };
pub const INI_BYTES: Limit = Limit { most: 1 << 20, what: "bytes", advice: "Check that it is the .ini file meant." };
pub const INI_SECTIONS: Limit =
    Limit { most: 4096, what: "sections", advice: "Join dumps that are next to each other." };
pub const DEVICES: Limit = Limit { most: 4096, what: "devices", advice: "List only those that were traced." };
pub const DUMPED_PIECES: Limit = Limit { most: 1 << 18, what: "pieces of memory", advice: INI_SECTIONS.advice };

/// An input that holds more than etmdb accepts.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum LimitError {
    #[error("{holder} has more than {most} {what}, which is the limit. {advice}")]
    TooMany { holder: String, most: u64, what: &'static str, advice: &'static str },
    #[error("it lists the same trace over and over: {listed} bytes, of which it holds {held}. {DAMAGED}")]
    RepeatedTrace { listed: u64, held: u64 },
}

impl Limit {
    /// Fails if `count` is over the limit. `holder` is the subject of the message.
    pub fn check(&self, holder: impl Display, count: impl TryInto<u64>) -> Result<(), LimitError> {
        let &Self { most, what, advice } = self;
        if count.try_into().is_ok_and(|count| count <= most) {
            return Ok(());
        }
        Err(LimitError::TooMany { holder: holder.to_string(), most, what, advice })
    }
}

/// Fails if a file lists far more bytes of trace than it holds. A small file could otherwise stand for any amount.
///
/// Neighbouring chunks may overlap, so there is some room.
pub fn check_repeats(listed: u64, held: u64) -> Result<(), LimitError> {
    if listed > held.saturating_mul(16) {
        return Err(LimitError::RepeatedTrace { listed, held });
    }
    Ok(())
}
