//! What the kernel writes as a thread starts and ends.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use etmdb_core::ThreadId;

use super::change::{Change, Doubt};
use super::flags::{
    CLONE_CHILD_CLEARTID, CLONE_CHILD_SETTID, CLONE_PARENT_SETTID, CLONE_PIDFD, CLONE_THREAD, CLONE_VFORK, CLONE_VM,
};
use super::memory::{ProcessMemory, log_contents, read_u64};
use super::memory_map::MemoryMap;
use super::number;
use super::output::untagged;
use crate::unstable::EVERYWHERE;

/// The most robust futexes that Linux releases for a thread.
const LONGEST_ROBUST_LIST: usize = 2048;

/// What a `clone` or a `clone3` asks for.
#[derive(Clone, Copy)]
pub struct CloneRequest {
    flags: u64,
    pidfd: u64,
    parent_word: u64,
    child_word: u64,
}

impl CloneRequest {
    /// Reads the request of a call that is being entered. Returns `None` for any other call, or a bad pointer.
    pub fn read(number: u64, arguments: [u64; 6], memory: &dyn ProcessMemory) -> Option<Self> {
        let field = |index: u64| read_u64(memory, untagged(arguments[0]) + 8 * index);
        let [flags, _, parent_word, _, child_word, _] = arguments;
        match number {
            number::CLONE => Some(Self { flags, pidfd: parent_word, parent_word, child_word }),
            number::CLONE3 => {
                Some(Self { flags: field(0)?, pidfd: field(1)?, child_word: field(2)?, parent_word: field(3)? })
            }
            _ => None,
        }
    }

    /// Whether the child borrows the caller's memory until it calls `exec` or exits.
    pub fn is_vfork(&self) -> bool {
        self.flags & (CLONE_VM | CLONE_VFORK) == CLONE_VM | CLONE_VFORK
    }

    /// Whether the child runs beside the caller in the same memory.
    pub fn shares_memory(&self) -> bool {
        self.flags & (CLONE_VM | CLONE_VFORK) == CLONE_VM
    }
}

/// The words that the kernel writes when each thread exits.
#[derive(Default)]
pub struct ExitWords {
    cleared: BTreeMap<ThreadId, u64>,
    robust_lists: BTreeMap<ThreadId, u64>,
}

impl ExitWords {
    /// Notes a call that has succeeded, if it names such a word.
    pub fn note_call(&mut self, thread: ThreadId, number: u64, arguments: [u64; 6]) {
        match number {
            number::SET_TID_ADDRESS => self.cleared.insert(thread, arguments[0]),
            number::SET_ROBUST_LIST => self.robust_lists.insert(thread, arguments[0]),
            _ => None,
        };
    }

    /// Returns the changes of a `clone` that has made `child`.
    pub fn start(
        &mut self,
        request: CloneRequest,
        child: ThreadId,
        memory: &dyn ProcessMemory,
        map: &mut MemoryMap,
    ) -> Vec<Change> {
        let mut changes = Vec::new();
        let has = |flag| request.flags & flag != 0;
        if has(CLONE_PIDFD) {
            log_contents(memory, word(request.pidfd), &mut changes);
        }
        if !request.shares_memory() {
            if has(CLONE_PARENT_SETTID) {
                log_contents(memory, word(request.parent_word), &mut changes);
            }
        } else if has(CLONE_THREAD) {
            self.robust_lists.remove(&child);
            self.cleared.insert(child, if has(CLONE_CHILD_CLEARTID) { request.child_word } else { 0 });
            // The child may have changed these by the time that the call returns, so they are not read.
            for (flag, pointer) in
                [(CLONE_PARENT_SETTID, request.parent_word), (CLONE_CHILD_SETTID, request.child_word)]
            {
                if has(flag) && pointer != 0 {
                    map.clear_doubt(word(pointer), Doubt::ThreadExit, &mut changes);
                    changes.push(Change::Write(untagged(pointer), Bytes::copy_from_slice(&child.0.to_le_bytes())));
                }
            }
        } else {
            map.make_volatile(EVERYWHERE, Doubt::Shared, &mut changes);
        }
        changes
    }

    /// Returns the changes of a thread's `exit`.
    pub fn exit(&self, thread: ThreadId, memory: &dyn ProcessMemory, map: &mut MemoryMap) -> Vec<Change> {
        let futexes = self.robust_lists.get(&thread).and_then(|&head| robust_futexes(untagged(head), memory));
        let mut changes = Vec::new();
        for &pointer in self.cleared.get(&thread).into_iter().chain(futexes.iter().flatten()) {
            map.make_volatile(word(pointer), Doubt::ThreadExit, &mut changes);
        }
        changes
    }
}

/// Returns the 32-bit word that a pointer leads to, or nothing for a null one.
fn word(pointer: u64) -> Range<u64> {
    if pointer == 0 { 0..0 } else { untagged(pointer)..untagged(pointer) + 4 }
}

/// Returns the addresses of the futexes in a robust list, with the one that is being added or removed.
fn robust_futexes(head: u64, memory: &dyn ProcessMemory) -> Option<Vec<u64>> {
    // The low bit of a link says that the futex inherits priority.
    let link = |address| read_u64(memory, address).map(|link| untagged(link) & !1);
    let (offset, pending) = (read_u64(memory, head + 8)?, link(head + 16)?);
    let listed = std::iter::successors(link(head), |&entry| link(entry)).take_while(|&entry| entry != head);
    let entries = listed.take(LONGEST_ROBUST_LIST).chain([pending]).filter(|&entry| entry != 0);
    Some(entries.map(|entry| entry.wrapping_add(offset)).collect())
}
