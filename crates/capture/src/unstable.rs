//! The memory of a process that can change with no store in its trace.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_core::ThreadId;
use rangemap::RangeSet;

/// The whole address space, for a write whose place is not known.
pub const EVERYWHERE: Range<u64> = 0..u64::MAX;

/// All the memory that has been able to change unseen at any time in the life of a process.
///
/// Only a recorder that has followed every system call can make one. Without it, far more has to be doubted.
#[derive(Clone, Debug, Default)]
pub struct UnstableMemory {
    /// The parts of ELF files that may have been written although they were loaded read-only.
    pub unprotected: RangeSet<u64>,
    /// What can change with no instruction of the process, such as shared memory or a mapped file that is written.
    pub volatile: RangeSet<u64>,
    /// The private mappings of files that were written while they were mapped. That is found out only afterwards, so no
    /// [`Change`](crate::system_calls::Change) says it.
    pub changed_files: RangeSet<u64>,
    /// What the system calls of each thread may have written while other threads ran.
    pub call_outputs: BTreeMap<ThreadId, RangeSet<u64>>,
}

impl UnstableMemory {
    /// Adds what was unstable at another time.
    pub fn add(&mut self, other: Self) {
        self.unprotected.extend(other.unprotected);
        self.volatile.extend(other.volatile);
        self.changed_files.extend(other.changed_files);
        for (thread, outputs) in other.call_outputs {
            self.call_outputs.entry(thread).or_default().extend(outputs);
        }
    }
}
