//! The registers and memory of a whole process at one moment: from a core, or from a live stop.

use std::collections::BTreeMap;

use etmdb_core::{Address, Registers, ThreadId};
use etmdb_image::Area;
use rangemap::{RangeMap, RangeSet};

use crate::clocks::Clocks;
use crate::system_calls::Doubt;

/// Fills the start of a buffer, and returns how many bytes were known.
pub type StateReader = dyn Fn(Address, &mut [u8]) -> usize + Send + Sync;

/// The registers and memory of a whole process at one moment.
pub struct ProcessState {
    /// Each thread's registers.
    pub threads: BTreeMap<ThreadId, Registers>,
    /// Its mappings, in address order.
    pub areas: Vec<Area>,
    /// Reads its memory.
    pub read: Box<StateReader>,
    /// Where the log of the kernel's work stood, if there is one.
    pub log: Option<LogState>,
    /// The addresses whose contents may differ from those of the snapshot before it in the journal. `None` if any may.
    pub changed: Option<RangeSet<u64>>,
    /// The addresses that nothing has written since that snapshot, not even with the bytes that they had.
    pub unwritten: RangeSet<u64>,
}

/// What a replay needs to take up the log of system calls and signals at a snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogState {
    /// How many system calls each thread has entered, and how many signal handlers.
    pub counts: BTreeMap<ThreadId, u64>,
    /// The threads that are in a call which has not returned, each with the memory that the call may write meanwhile.
    pub calls_in_progress: BTreeMap<ThreadId, RangeSet<u64>>,
    /// The memory that may change at any time.
    pub volatile: RangeMap<u64, Doubt>,
    /// The clocks, on a board.
    pub clocks: Clocks,
}
