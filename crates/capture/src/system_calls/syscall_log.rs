//! What the system calls of a process really did.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::{Address, ThreadId};

use super::change::Change;
use super::flags::MADV_FREE;
use super::number;
use super::outputs::{output_pointers, written_ranges};

/// A call as it was seen to return.
#[derive(Debug)]
pub struct Return {
    /// The call's number.
    pub number: u64,
    /// Its arguments, as they were on entry.
    pub arguments: [u64; 6],
    /// What it returned.
    pub result: u64,
    /// The end of the heap before the call, for `brk`.
    pub previous_break: Option<u64>,
    /// The memory at each of its [`SyscallLog::pointers`], and at the start of any pages that it has mapped.
    pub copies: Vec<(Address, Vec<u8>)>,
}

/// What one call really did.
#[derive(Clone, Debug)]
pub struct Call {
    /// The thread that made it.
    pub thread: ThreadId,
    /// Its place among that thread's calls and signal deliveries, from one.
    pub ordinal: u64,
    /// The call's number.
    pub number: u64,
    /// Its first argument, whose register the result has overwritten.
    pub first_argument: u64,
    /// Its arguments, as they were on entry.
    pub arguments: [u64; 6],
    /// Whether its changes may have come after instructions of other threads. If not, they came with its SVC.
    pub is_overlapped: bool,
    /// All that it did to memory, in order.
    pub changes: Vec<Change>,
    /// What it returned.
    pub result: u64,
    /// Its outputs, as they were on return.
    pub buffers: Vec<(Address, Bytes)>,
    /// The end of the heap before the call, for `brk`.
    pub previous_break: Option<u64>,
}

impl Call {
    /// The most memory that the calls of one process are given. Older ones are dropped.
    pub const MEMORY_LIMIT: u64 = 32 << 20;

    /// Returns about how much memory it takes.
    pub fn bytes(&self) -> u64 {
        256 + self.buffers.iter().map(|(_, bytes)| bytes.len() as u64).sum::<u64>()
    }
}

/// Counts each thread's system calls, and holds what the newest did until they are taken for the journal.
#[derive(Default)]
pub struct SyscallLog {
    counts: BTreeMap<ThreadId, u64>,
    /// The calls that have returned, oldest first.
    calls: VecDeque<Arc<Call>>,
    /// The memory that those take.
    bytes: u64,
}

impl SyscallLog {
    /// Returns a bit for each argument of a call that may point to an output, or to the name of a file that it opens.
    pub fn pointers(number: u64) -> u32 {
        if number == number::OPENAT {
            return 1 << 1;
        }
        output_pointers(number)
    }

    /// Counts a call that a thread has entered.
    pub fn entered(&mut self, thread: ThreadId) {
        *self.counts.entry(thread).or_default() += 1;
    }

    /// Logs the call that a thread entered last.
    pub fn returned(&mut self, thread: ThreadId, Return { number, arguments, result, previous_break, copies }: Return) {
        let ranges = written_ranges(number, arguments, Some(result)).unwrap_or_default();
        let ranges = ranges.into_iter().map(|range| (range.start, range.end - range.start));
        let pages = match number {
            // A heap that grows keeps what was in the rest of its last page.
            number::BRK => previous_break.map(|start| (start, result.saturating_sub(start))),
            number::MMAP => Some((result, arguments[1])),
            number::MADVISE if arguments[2] != MADV_FREE => Some((arguments[0], arguments[1])),
            _ => None,
        };
        let copied = |(start, length): (u64, u64)| {
            let (address, bytes) = copies.iter().find(|(address, _)| address.0 == start)?;
            Some((*address, Bytes::copy_from_slice(&bytes[..length.min(bytes.len() as u64) as usize])))
        };
        let buffers: Vec<_> = ranges.chain(pages).filter_map(copied).collect();
        let ordinal = self.counts.get(&thread).copied().unwrap_or(0);
        let call = Call {
            thread,
            ordinal,
            number,
            first_argument: arguments[0],
            arguments,
            is_overlapped: true,
            changes: Vec::new(),
            result,
            buffers,
            previous_break,
        };
        self.bytes += call.bytes();
        self.calls.push_back(Arc::new(call));
        while self.bytes > Call::MEMORY_LIMIT
            && let Some(oldest) = self.calls.pop_front()
        {
            self.bytes -= oldest.bytes();
        }
    }

    /// Returns how many calls each thread has entered.
    pub fn counts(&self) -> &BTreeMap<ThreadId, u64> {
        &self.counts
    }

    /// Returns the calls that have returned since this was last called. The counts go on from where they were.
    pub fn take(&mut self) -> Vec<Arc<Call>> {
        self.bytes = 0;
        std::mem::take(&mut self.calls).into()
    }
}
