//! What the kernel does to a process's memory, in terms that a replay can apply without knowing any system call.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Why the recorder cannot vouch for some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// It is not mapped.
    Unmapped,
    /// The kernel wrote it, but it was too large to log or could not be read.
    NotLogged,
    /// A system call whose outputs are not known may have written it.
    UndescribedCall,
    /// It is shared with other processes, or with a device.
    Shared,
    /// It maps a file that may have been written meanwhile.
    ChangedFile,
    /// The program has let the kernel discard it.
    Discarded,
    /// The kernel clears it some time after a thread exits.
    ThreadExit,
    /// The kernel writes it with no call, as for asynchronous I/O and restartable sequences.
    Asynchronous,
    /// A recording leaves it out, because the program has marked it `MADV_DONTDUMP`.
    KeptFromCores,
    /// It is where the kernel keeps the time for the vDSO.
    Clock,
}

/// One change to memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// The kernel has left these bytes at this address.
    Write(u64, Bytes),
    /// The range is now zero.
    Zero(Range<u64>),
    /// What the range holds is not known. Later stores to it last.
    Forget(Range<u64>, Doubt),
    /// The contents of a range have moved to this address, as by `mremap`. The range itself is no longer mapped.
    Move(Range<u64>, u64),
    /// The range may change at any time from now on.
    Volatile(Range<u64>, Doubt),
    /// The range is no longer volatile. What it holds is unknown, unless a later change says.
    Stable(Range<u64>),
}

impl Change {
    /// Returns about how much memory it takes.
    pub fn bytes(&self) -> u64 {
        let contents = if let Self::Write(_, bytes) = self { bytes.len() } else { 0 };
        (size_of::<Self>() + contents) as u64
    }
}

impl Change {
    /// Returns the memory that it reaches.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let from = |start: u64, length| start..start.saturating_add(length);
        let (first, second) = match self {
            Self::Write(start, bytes) => (from(*start, bytes.len() as u64), None),
            Self::Move(range, to) => (range.clone(), Some(from(*to, range.end.saturating_sub(range.start)))),
            Self::Zero(range) | Self::Forget(range, _) | Self::Volatile(range, _) | Self::Stable(range) => {
                (range.clone(), None)
            }
        };
        [first].into_iter().chain(second)
    }
}
