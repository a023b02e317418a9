//! `manifest.json`, versions 1 to 3. Every later release must read these types as they stand.
//!
//! They repeat some of the decoder's on purpose, so that no change there can change the format.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::epoch::SavedArea;

/// The version that is written. Version 2 added what a filter and whole CPUs need, and version 3 the epochs.
pub const NEWEST_VERSION: u32 = 3;

/// The fields that every version has.
#[derive(Deserialize)]
pub struct Label {
    pub format: String,
    pub version: u32,
}

/// The whole manifest. Items refer to each other by their indices in these lists.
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
    pub journal: Vec<SavedEntry>,
    /// This is absent unless the recorder followed every system call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unstable: Option<Unstable>,
    /// How many epochs the journal has. The oldest may have been left out for lack of room.
    #[serde(default)]
    pub epochs: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub auxv: Vec<u8>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub system_registers: BTreeMap<u32, Hex>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_areas: Vec<SavedArea>,
}

/// The memory that could change with no store in the trace, as ranges of addresses.
#[derive(Serialize, Deserialize)]
pub struct Unstable {
    pub unprotected: Vec<[Hex; 2]>,
    pub volatile: Vec<[Hex; 2]>,
    #[serde(default)]
    pub changed_files: Vec<[Hex; 2]>,
    /// What each thread's system calls may have written while other threads ran, keyed by thread ID.
    pub call_outputs: BTreeMap<u32, Vec<[Hex; 2]>>,
}

#[derive(Serialize, Deserialize)]
pub struct Thread {
    pub id: u32,
    pub name: Option<String>,
    pub first_instruction: Option<u64>,
    /// The process of a thread that does not belong to the recorded one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<ForeignProcess>,
}

#[derive(Serialize, Deserialize)]
pub struct ForeignProcess {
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
pub enum SavedEntry {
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
    Together(Vec<ConcurrentTrace>),
    Stop {
        thread: u32,
        pc: Hex,
        space: usize,
    },
    Moved {
        thread: u32,
    },
    /// The next `count` entries of an epoch's member.
    Epoch {
        number: usize,
        count: usize,
    },
    Edit,
}

/// A `trace` entry that may overlap others. It came before another if its `end` is no later than that one's `start`.
#[derive(Serialize, Deserialize)]
pub struct ConcurrentTrace {
    pub stream: u32,
    pub start: usize,
    pub end: usize,
    pub entry: SavedEntry,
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
