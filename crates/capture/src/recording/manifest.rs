//! `manifest.json`, versions 1 and 2. Every later release must read these types as they stand.
//!
//! They repeat some of the decoder's on purpose, so that no change there can change the format.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub const FORMAT: &str = "etmdb-recording";
pub const NEWEST_VERSION: u32 = 2;

/// What every version has.
#[derive(Deserialize)]
pub struct Label {
    pub format: String,
    pub version: u32,
}

/// Items refer to each other by their indices in these lists.
#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    pub format: String,
    pub version: u32,
    pub writer: String,
    pub source: String,
    pub pid: u32,
    pub program: Option<String>,
    pub threads: Vec<Thread>,
    pub end: Option<End>,
    pub has_core: bool,
    pub files: Vec<File>,
    pub modules: Vec<Module>,
    pub mappings: Vec<Mapping>,
    pub spaces: Vec<Vec<usize>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub filters: Vec<Filter>,
    pub tracers: Vec<Vec<Tracer>>,
    pub journal: Vec<Entry>,
    /// Absent unless the recorder followed every system call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unstable: Option<Unstable>,
}

/// The memory that could change with no store in the trace, as ranges of addresses.
#[derive(Serialize, Deserialize)]
pub struct Unstable {
    pub unprotected: Vec<[Hex; 2]>,
    pub volatile: Vec<[Hex; 2]>,
    /// What each thread's system calls may have written while other threads ran, keyed by thread ID.
    pub call_outputs: BTreeMap<u32, Vec<[Hex; 2]>>,
}

impl Manifest {
    /// Version 2 adds what a filter and whole CPUs need. A recording without them stays readable by older releases.
    pub fn oldest_version(&self) -> u32 {
        let is_new = |entry: &Entry| matches!(entry, Entry::Trace { loss: Some(Loss::Untraced), .. });
        let has_new = |entry: &Entry| match entry {
            Entry::Together(parts) => parts.iter().any(|part| !part.spaces.is_empty() || is_new(&part.entry)),
            _ => is_new(entry),
        };
        if !self.filters.is_empty() || self.journal.iter().any(has_new) { 2 } else { 1 }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Thread {
    pub id: u32,
    pub name: Option<String>,
    pub first_instruction: Option<u64>,
    /// Only for a thread of another process.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
}

#[derive(Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub program: Option<String>,
}

/// The only ranges of a space that were traced.
#[derive(Serialize, Deserialize)]
pub struct Filter {
    pub space: usize,
    pub ranges: Vec<[Hex; 2]>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum End {
    Signal { thread: u32, signal: i32 },
    Killed { signal: i32 },
    Exited { status: u8 },
}

#[derive(Serialize, Deserialize)]
pub struct File {
    pub member: String,
    pub crc32: u32,
    /// For an ELF image, its name on the traced machine.
    pub path: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Module {
    pub file: usize,
    pub bias: Hex,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mapping {
    pub start: Hex,
    pub end: Hex,
    pub module: Option<usize>,
    pub content: Content,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Content {
    Bytes { file: usize, offset: usize },
    Missing { name: String },
    Changed,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Tracer {
    pub id: u8,
    pub protocol: String,
    pub registers: BTreeMap<String, Hex>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Entry {
    Trace {
        file: usize,
        offset: usize,
        size: usize,
        raw_source: Option<u8>,
        tracers: usize,
        space: usize,
        thread: Option<u32>,
        loss: Option<Loss>,
    },
    Together(Vec<Dated>),
    Stop {
        thread: u32,
        pc: Hex,
        space: usize,
    },
    Moved {
        thread: u32,
    },
}

/// A `trace` entry that may overlap others. It came before another if its `end` is no later than that one's `start`.
#[derive(Serialize, Deserialize)]
pub struct Dated {
    pub stream: u32,
    pub start: usize,
    pub end: usize,
    pub entry: Entry,
    /// Where whole CPUs were traced, the space of each thread. That of thread 0 serves any other.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub spaces: BTreeMap<u32, usize>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Loss {
    Wrapped,
    Truncated,
    RecordsLost,
    Paused,
    Untraced,
}

/// A number written as `"0x…"`, because many JSON readers round anything above 2^53.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Hex(pub u64);

impl Serialize for Hex {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:#x}", self.0))
    }
}

impl<'de> Deserialize<'de> for Hex {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = etmdb_core::parse_number(&String::deserialize(deserializer)?);
        number.map(Self).ok_or_else(|| serde::de::Error::custom("expected a number such as 0x1f"))
    }
}
