//! The most that an input may hold. Each is far above what is met in use; docs/files.md lists them.

use std::fmt::Display;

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
/// As many as Linux supports on arm64.
pub const CPUS: Limit = Limit { most: 4096, what: "CPUs", advice: DAMAGED };
/// Every child has a copy of its parent's.
pub const INHERITED_MAPPINGS: Limit =
    Limit { most: 1 << 24, what: "mappings that children inherit", advice: THREADS.advice };
pub const MANIFEST_BYTES: Limit = Limit { most: 1 << 30, what: "bytes of manifest", advice: DAMAGED };
pub const INI_BYTES: Limit = Limit { most: 1 << 20, what: "bytes", advice: "Check that it is the .ini file meant." };
pub const INI_SECTIONS: Limit =
    Limit { most: 4096, what: "sections", advice: "Join dumps that are next to each other." };
pub const DEVICES: Limit = Limit { most: 4096, what: "devices", advice: "List only those that were traced." };
pub const DUMPED_PIECES: Limit = Limit { most: 1 << 18, what: "pieces of memory", advice: INI_SECTIONS.advice };

impl Limit {
    /// `holder` is the subject of the message.
    pub fn check(&self, holder: impl Display, count: impl TryInto<u64>) -> anyhow::Result<()> {
        let Self { most, what, advice } = self;
        anyhow::ensure!(
            count.try_into().is_ok_and(|count| count <= *most),
            "{holder} has more than {most} {what}, which is the limit. {advice}"
        );
        Ok(())
    }
}

/// A small file could otherwise stand for any amount of trace. Neighbouring chunks may overlap, so there is some room.
pub fn check_repeats(listed: u64, held: u64) -> anyhow::Result<()> {
    anyhow::ensure!(
        listed <= held.saturating_mul(16),
        "it lists the same trace over and over: {listed} bytes, of which it holds {held}. {DAMAGED}"
    );
    Ok(())
}
