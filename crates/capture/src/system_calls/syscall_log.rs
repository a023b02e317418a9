//! What the system calls of a process really did.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::{Address, ThreadId};

use super::change::{Change, Doubt};
use super::flags::{MADV_FREE, MAP_ANONYMOUS, MAP_SHARED};
use super::number;
use super::outputs::{is_error, output_pointers, written_ranges};
use crate::unstable::EVERYWHERE;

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
    /// Its arguments, as they were on entry.
    pub arguments: [u64; 6],
    /// Whether its changes may have come after instructions of other threads. If not, they came with its SVC.
    pub is_overlapped: bool,
    /// All that it did to memory, in order.
    pub changes: Vec<Change>,
    /// What it returned.
    pub result: u64,
}

impl Call {
    /// The most memory that the calls of one process are given. Older ones are dropped.
    pub const MEMORY_LIMIT: u64 = 32 << 20;

    /// Returns about how much memory it takes.
    pub fn bytes(&self) -> u64 {
        256 + self.changes.iter().map(Change::bytes).sum::<u64>()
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
        let pages = |start: u64, length: u64| start..start.saturating_add(length).saturating_add(0xfff) & !0xfff;
        let mut changes = Vec::new();
        let mut written = Vec::new();
        match number {
            number::MMAP | number::MUNMAP | number::MREMAP | number::CLONE3 | number::RSEQ if is_error(result) => {}
            number::MPROTECT | number::RT_SIGRETURN => {}
            number::MMAP if arguments[3] & MAP_SHARED != 0 => {
                changes.push(Change::Volatile(pages(result, arguments[1]), Doubt::Shared));
            }
            number::MMAP if arguments[3] & MAP_ANONYMOUS != 0 => {
                changes.push(Change::Zero(pages(result, arguments[1])))
            }
            number::MMAP => written.push(pages(result, arguments[1])),
            number::MUNMAP => changes.push(Change::Forget(pages(arguments[0], arguments[1]), Doubt::Unmapped)),
            number::MREMAP => {
                changes.push(Change::Forget(pages(arguments[0], arguments[1]), Doubt::Unmapped));
                changes.push(Change::Forget(pages(result, arguments[2]), Doubt::NotLogged));
            }
            number::MADVISE if arguments[2] == MADV_FREE => {
                changes.push(Change::Volatile(pages(arguments[0], arguments[1]), Doubt::Discarded));
            }
            number::MADVISE if matches!(arguments[2], 0..=3 | 10..=17) => {}
            number::MADVISE => written.push(pages(arguments[0], arguments[1])),
            number::BRK => match previous_break {
                Some(old) if old < result => {
                    changes.push(Change::Zero(old..result));
                    written.push(old..pages(old, 0).end.min(result));
                }
                Some(old) if old > result => changes.push(Change::Forget(result..old, Doubt::Unmapped)),
                _ => {}
            },
            _ => match written_ranges(number, arguments, Some(result)) {
                Some(ranges) => written = ranges,
                None => changes.push(Change::Forget(EVERYWHERE, Doubt::UndescribedCall)),
            },
        }
        for range in written {
            let copy = copies.iter().find(|(address, _)| address.0 == range.start).map_or(&[][..], |(_, bytes)| bytes);
            let end = range.end.min(range.start + copy.len() as u64);
            if end > range.start {
                changes.push(Change::Write(range.start, Bytes::copy_from_slice(&copy[..(end - range.start) as usize])));
            }
            if end < range.end {
                changes.push(Change::Forget(end..range.end, Doubt::NotLogged));
            }
        }
        let ordinal = self.counts.get(&thread).copied().unwrap_or(0);
        let call = Call { thread, ordinal, number, arguments, is_overlapped: true, changes, result };
        self.bytes += call.bytes();
        self.calls.push_back(Arc::new(call));
        while self.bytes > Call::MEMORY_LIMIT
            && let Some(oldest) = self.calls.pop_front()
        {
            self.bytes -= oldest.bytes();
        }
    }

    /// Returns about how much memory the calls take that have not been taken.
    pub fn bytes(&self) -> u64 {
        self.bytes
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
