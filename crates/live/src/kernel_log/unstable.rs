//! Collects all the memory that has been able to change with no store in the trace, over the life of a program.

use std::ops::Range;

use etmdb_capture::system_calls::flags::{CLONE_CHILD_SETTID, CLONE_THREAD};
use etmdb_capture::system_calls::{Call, Change, Doubt, is_error, number};
use etmdb_capture::{EVERYWHERE, UnstableMemory};
use etmdb_image::{AddressSpace, Mapping};
use rangemap::RangeSet;

use super::mapped_files::ChangedFiles;

/// Collects the memory that can change with no store in the trace.
#[derive(Default)]
pub struct MemoryWatch {
    /// The unstable memory that the calls which have returned have shown.
    found: UnstableMemory,
    /// The offset of the last seek, once the program has opened its own memory as a file.
    memory_offset: Option<u64>,
}

impl MemoryWatch {
    /// Returns the unstable memory. `in_progress` has the calls that have not returned, and what they may write.
    pub fn report<'a>(
        &self,
        changed: ChangedFiles,
        in_progress: impl Iterator<Item = (&'a Call, RangeSet<u64>)>,
    ) -> UnstableMemory {
        let mut found = self.found.clone();
        found.volatile.extend(changed.all.iter().cloned());
        found.unprotected.extend(changed.code);
        found.changed_files = changed.all;
        for (call, outputs) in in_progress {
            // The time that is left is stored only as a sleep is cut short.
            let is_sleep = matches!(call.number, number::NANOSLEEP | number::CLOCK_NANOSLEEP);
            if call.is_overlapped && !is_sleep && !outputs.is_empty() {
                found.call_outputs.entry(call.thread).or_default().extend(outputs);
            }
        }
        found
    }

    /// Notes that any constants of `code` in a range may be written.
    pub fn note_writable(&mut self, range: Range<u64>, code: &AddressSpace) {
        for Mapping { range: constants, .. } in code.mappings() {
            insert(&mut self.found.unprotected, constants.start.0.max(range.start)..constants.end.0.min(range.end));
        }
    }

    /// Notes a mapping of a file that has been writable, whether or not it is known yet to hold constants.
    pub fn note_unprotected(&mut self, range: Range<u64>) {
        insert(&mut self.found.unprotected, range);
    }

    /// Notes memory that could change at any time already before the first call.
    pub fn note_volatile(&mut self, range: Range<u64>) {
        insert(&mut self.found.volatile, range);
    }

    /// Notes what a system call has done. `code` has the files that are loaded.
    pub fn note_call(&mut self, call: &Call, code: &AddressSpace) {
        for change in &call.changes {
            let written = match change {
                Change::Volatile(range, _) | Change::Forget(range, Doubt::Discarded) => {
                    insert(&mut self.found.volatile, range.clone());
                    continue;
                }
                Change::Write(address, bytes) => *address..address + bytes.len() as u64,
                Change::Forget(range, _) => range.clone(),
                // The calls that map memory run alone.
                Change::Zero(_) | Change::Move(..) | Change::Stable(_) => continue,
            };
            if call.is_overlapped {
                insert(self.found.call_outputs.entry(call.thread).or_default(), written);
            }
        }
        if !is_error(call.result) {
            self.note_child_word(call);
            self.note_memory_file(call, code);
        }
    }

    /// Notes the word in which a new thread is given its ID. Without the log, nothing says when that is.
    fn note_child_word(&mut self, call: &Call) {
        const FLAGS: u64 = CLONE_THREAD | CLONE_CHILD_SETTID;
        let [flags, _, _, _, word, _] = call.arguments;
        if call.number == number::CLONE && flags & FLAGS == FLAGS {
            insert(&mut self.found.volatile, word..word.saturating_add(4));
        }
    }

    /// Follows the use of `/proc/self/mem`, through which a call that only writes to a file changes memory, whatever
    /// its protection.
    fn note_memory_file(&mut self, call: &Call, code: &AddressSpace) {
        let &Call { number, arguments, result, .. } = call;
        match (number, self.memory_offset) {
            (number::OPENAT | number::OPENAT2, _)
                if call.changes.contains(&Change::Volatile(EVERYWHERE, Doubt::Asynchronous)) =>
            {
                self.memory_offset = Some(0);
            }
            (number::LSEEK, Some(_)) => self.memory_offset = Some(result),
            (number::PWRITE64 | number::PWRITEV, Some(_)) => {
                self.note_writable(arguments[3]..arguments[3].saturating_add(result), code);
            }
            (number::WRITE | number::WRITEV, Some(offset)) => {
                self.memory_offset = Some(offset.saturating_add(result));
                self.note_writable(offset..offset.saturating_add(result), code);
            }
            _ => {}
        }
    }
}

fn insert(set: &mut RangeSet<u64>, range: Range<u64>) {
    if !range.is_empty() {
        set.insert(range);
    }
}
