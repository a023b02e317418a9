//! The registers and memory of a whole process at one moment: from a core, or from a live stop.

use std::collections::BTreeMap;

use etmdb_core::{Address, Registers, ThreadId};
use etmdb_image::Area;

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
    /// How many system calls each thread has made, if they are being logged.
    pub syscall_counts: Option<BTreeMap<ThreadId, u64>>,
}
