//! Follows the calls that map memory, and says what each does to its contents.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use rangemap::RangeMap;

use super::change::{Change, Doubt};
use super::flags::{
    MADV_FREE, MAP_ANONYMOUS, MAP_DROPPABLE, MAP_SHARED, MAP_TYPE, MREMAP_DONTUNMAP, PROT_WRITE, keeps_contents,
};
use super::memory::{ProcessMemory, log_cleared, log_contents};
use super::number;
use super::output::{is_error, untagged};
use crate::unstable::EVERYWHERE;

/// What a new mapping of a file shows. Only the recorder can find that out.
pub enum FileContents {
    /// These bytes, which are fewer than the mapping's if the file ends first.
    Bytes(Bytes),
    /// Bytes that will not change unnoticed, but of which there is no copy.
    NotLogged,
    /// Zeros, as for a private mapping of `/dev/zero`.
    Zero,
    /// Bytes that may change at any time.
    Volatile(Doubt),
}

/// What is behind a mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    /// Private memory, which is zero until it is written.
    Anonymous,
    /// A private mapping of a file.
    File,
    /// A shared mapping of a file, through which the process cannot yet write.
    ReadOnlySharedFile,
    /// Something that may change at any time.
    Volatile(Doubt),
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Mapping {
    backing: Backing,
    is_writable: bool,
}

/// The mappings of a process, and which of its memory may change at any time.
pub struct MemoryMap {
    pub page_size: u64,
    mappings: RangeMap<u64, Mapping>,
    volatile: RangeMap<u64, Doubt>,
    /// Whether all memory is volatile for good, whatever is mapped from now on.
    is_all_volatile: bool,
    program_break: Option<u64>,
    /// The end of each segment of System V's that is attached, by its start.
    segments: BTreeMap<u64, u64>,
}

impl MemoryMap {
    pub fn new(page_size: u64) -> Self {
        Self {
            page_size,
            mappings: RangeMap::new(),
            volatile: RangeMap::new(),
            is_all_volatile: false,
            program_break: None,
            segments: BTreeMap::new(),
        }
    }

    /// Notes where the heap ended before the first call.
    pub fn set_break(&mut self, address: u64) {
        self.program_break = Some(address);
    }

    pub fn volatile(&self) -> &RangeMap<u64, Doubt> {
        &self.volatile
    }

    /// Returns the memory that a call could change and that is not volatile, with what is behind it.
    pub fn writable(&self) -> impl Iterator<Item = (Range<u64>, Backing)> {
        let writable = self.mappings.iter().filter(|(_, mapping)| mapping.is_writable);
        writable.flat_map(|(range, mapping)| self.volatile.gaps(range).map(|part| (part, mapping.backing)))
    }

    /// Notes a new mapping.
    pub fn insert(&mut self, range: Range<u64>, backing: Backing, is_writable: bool, changes: &mut Vec<Change>) {
        if range.is_empty() {
            return;
        }
        self.mappings.insert(range.clone(), Mapping { backing, is_writable });
        match backing {
            Backing::Volatile(doubt) => self.make_volatile(range, doubt, changes),
            _ => self.make_stable(range, changes),
        }
    }

    pub fn make_volatile(&mut self, range: Range<u64>, doubt: Doubt, changes: &mut Vec<Change>) {
        if !range.is_empty() {
            self.is_all_volatile |= range == EVERYWHERE;
            self.volatile.insert(range.clone(), doubt);
            changes.push(Change::Volatile(range, doubt));
        }
    }

    fn make_stable(&mut self, range: Range<u64>, changes: &mut Vec<Change>) {
        if !self.is_all_volatile && !range.is_empty() {
            changes.extend(parts(&self.volatile, &range).into_iter().map(|(part, _)| Change::Stable(part)));
            self.volatile.remove(range);
        }
    }

    /// Makes stable what was volatile only for this reason.
    pub fn clear_doubt(&mut self, range: Range<u64>, doubt: Doubt, changes: &mut Vec<Change>) {
        for (part, reason) in parts(&self.volatile, &range) {
            let is_shared = |mapping: &Mapping| matches!(mapping.backing, Backing::Volatile(_));
            if reason == doubt && !self.mappings.get(&part.start).is_some_and(is_shared) {
                self.make_stable(part, changes);
            }
        }
    }

    /// Returns the changes of a call that has returned, or `None` if it is not one that maps memory.
    pub fn follow(
        &mut self,
        number: u64,
        arguments: [u64; 6],
        result: u64,
        memory: &dyn ProcessMemory,
        file: Option<FileContents>,
    ) -> Option<Vec<Change>> {
        let mut changes = Vec::new();
        let [address, length, third, flags, ..] = arguments;
        let range = self.pages(untagged(address), length);
        match number {
            // These two go on until they meet a hole, so they may do something and fail.
            number::MPROTECT | number::PKEY_MPROTECT => {
                let is_writable = third & PROT_WRITE != 0;
                if is_writable || !is_error(result) {
                    self.protect(range, is_writable, &mut changes);
                }
            }
            number::MADVISE => self.advise(range, third, memory, &mut changes),
            number::MMAP | number::MUNMAP | number::MREMAP | number::SHMAT | number::SHMDT if is_error(result) => {}
            number::MMAP => self.map(self.pages(result, length), third, flags, file, &mut changes),
            number::MUNMAP => self.unmap(range, &mut changes),
            number::MREMAP => self.remap(range, self.pages(result, third), flags, memory, &mut changes),
            number::BRK => self.move_break(address, result, memory, &mut changes),
            number::SHMAT => {
                let end = memory.mapping_end(result);
                self.segments.extend(end.map(|end| (result, end)));
                self.insert(result..end.unwrap_or(u64::MAX), Backing::Volatile(Doubt::Shared), true, &mut changes);
            }
            number::SHMDT => {
                let segment = address..self.segments.remove(&address).unwrap_or(address);
                for (part, mapping) in parts(&self.mappings, &segment) {
                    if mapping.backing == Backing::Volatile(Doubt::Shared) && memory.mapping_end(part.start).is_none() {
                        self.unmap(part, &mut changes);
                    }
                }
            }
            _ => return None,
        }
        Some(changes)
    }

    fn round_up(&self, address: u64) -> u64 {
        address.checked_next_multiple_of(self.page_size).unwrap_or(u64::MAX)
    }

    fn pages(&self, start: u64, length: u64) -> Range<u64> {
        start..start.saturating_add(self.round_up(length))
    }

    fn map(
        &mut self,
        range: Range<u64>,
        protection: u64,
        flags: u64,
        file: Option<FileContents>,
        changes: &mut Vec<Change>,
    ) {
        let (is_shared, is_writable) = (flags & MAP_SHARED != 0, protection & PROT_WRITE != 0);
        let contents = match file {
            _ if flags & MAP_TYPE == MAP_DROPPABLE => FileContents::Volatile(Doubt::Discarded),
            _ if is_shared && (is_writable || flags & MAP_ANONYMOUS != 0) => FileContents::Volatile(Doubt::Shared),
            _ if flags & MAP_ANONYMOUS != 0 => FileContents::Zero,
            Some(contents) => contents,
            None => FileContents::Volatile(Doubt::ChangedFile),
        };
        let backing = match contents {
            FileContents::Volatile(doubt) => Backing::Volatile(doubt),
            FileContents::Zero => Backing::Anonymous,
            _ if is_shared => Backing::ReadOnlySharedFile,
            _ => Backing::File,
        };
        self.insert(range.clone(), backing, is_writable, changes);
        match contents {
            FileContents::Volatile(_) => {}
            FileContents::Zero => changes.push(Change::Zero(range)),
            FileContents::NotLogged => changes.push(Change::Forget(range, Doubt::NotLogged)),
            FileContents::Bytes(bytes) => {
                let file_end = range.start + bytes.len() as u64;
                let page_end = self.round_up(file_end);
                if !bytes.is_empty() {
                    changes.push(Change::Write(range.start, bytes));
                }
                if file_end < page_end {
                    changes.push(Change::Zero(file_end..page_end));
                }
                // An access beyond the last page of a file faults.
                if page_end < range.end {
                    changes.push(Change::Forget(page_end..range.end, Doubt::Unmapped));
                }
            }
        }
    }

    fn unmap(&mut self, range: Range<u64>, changes: &mut Vec<Change>) {
        if !range.is_empty() {
            self.mappings.remove(range.clone());
            self.make_stable(range.clone(), changes);
            changes.push(Change::Forget(range, Doubt::Unmapped));
        }
    }

    fn protect(&mut self, range: Range<u64>, is_writable: bool, changes: &mut Vec<Change>) {
        for (part, mapping) in parts(&self.mappings, &range) {
            if is_writable && mapping.backing == Backing::ReadOnlySharedFile {
                self.insert(part, Backing::Volatile(Doubt::Shared), true, changes);
            } else {
                self.mappings.insert(part, Mapping { is_writable, ..mapping });
            }
        }
    }

    fn advise(&mut self, range: Range<u64>, advice: u64, memory: &dyn ProcessMemory, changes: &mut Vec<Change>) {
        let advice = u64::from(advice as u32);
        if keeps_contents(advice) || !range.start.is_multiple_of(self.page_size) {
            return;
        }
        for (part, mapping) in parts(&self.mappings, &range) {
            match mapping.backing {
                Backing::Volatile(_) => {}
                _ if advice == MADV_FREE => changes.push(Change::Forget(part, Doubt::Discarded)),
                Backing::Anonymous => log_cleared(memory, part, changes),
                Backing::File | Backing::ReadOnlySharedFile => log_contents(memory, part, changes),
            }
        }
    }

    fn remap(
        &mut self,
        old: Range<u64>,
        new: Range<u64>,
        flags: u64,
        memory: &dyn ProcessMemory,
        changes: &mut Vec<Change>,
    ) {
        let kept = old.start..old.start + (old.end - old.start).min(new.end - new.start);
        let moved = |range: &Range<u64>| range.start - old.start + new.start..range.end - old.start + new.start;
        // What is added continues the last page. With an old length of zero, it shows a shared mapping again.
        let last = self.mappings.get(&kept.end.saturating_sub(1).max(old.start)).copied();
        if new.start != old.start && !kept.is_empty() {
            let (mappings, volatile) = (parts(&self.mappings, &kept), parts(&self.volatile, &kept));
            self.mappings.remove(moved(&kept));
            self.make_stable(moved(&kept), changes);
            changes.push(Change::Move(kept.clone(), new.start));
            self.mappings.extend(mappings.iter().map(|(part, mapping)| (moved(part), *mapping)));
            for (part, doubt) in volatile {
                self.make_volatile(moved(&part), doubt, changes);
            }
            if flags & MREMAP_DONTUNMAP == 0 {
                self.mappings.remove(kept.clone());
                self.make_stable(kept.clone(), changes);
            } else {
                for (part, mapping) in mappings {
                    log_fresh(memory, part, mapping.backing, changes);
                }
            }
        }
        self.unmap(kept.end..old.end, changes);
        let added = moved(&kept).end..new.end;
        if !added.is_empty() {
            let unknown = Mapping { backing: Backing::Volatile(Doubt::Shared), is_writable: true };
            let Mapping { backing, is_writable } = last.unwrap_or(unknown);
            self.insert(added.clone(), backing, is_writable, changes);
            log_fresh(memory, added, backing, changes);
        }
    }

    fn move_break(&mut self, wanted: u64, new: u64, memory: &dyn ProcessMemory, changes: &mut Vec<Change>) {
        match self.program_break.replace(new) {
            Some(old) if old < new => {
                let added = self.round_up(old)..self.round_up(new);
                // The rest of the old last page may keep what was in it.
                log_contents(memory, old..added.start, changes);
                self.insert(added.clone(), Backing::Anonymous, true, changes);
                if !self.mappings.contains_key(&old) {
                    self.insert(old..added.start, Backing::File, true, &mut Vec::new());
                }
                log_cleared(memory, added, changes);
            }
            Some(old) if old > new => {
                log_contents(memory, new..self.round_up(new), changes);
                self.unmap(self.round_up(new)..self.round_up(old), changes);
            }
            None if wanted != 0 => changes.push(Change::Forget(EVERYWHERE, Doubt::UndescribedCall)),
            _ => {}
        }
    }
}

/// Adds the contents of pages that the process has not yet written.
fn log_fresh(memory: &dyn ProcessMemory, range: Range<u64>, backing: Backing, changes: &mut Vec<Change>) {
    match backing {
        Backing::Anonymous => changes.push(Change::Zero(range)),
        Backing::File | Backing::ReadOnlySharedFile => log_contents(memory, range, changes),
        Backing::Volatile(_) => {}
    }
}

/// Returns what a map has within a range.
fn parts<T: Copy + Eq>(map: &RangeMap<u64, T>, range: &Range<u64>) -> Vec<(Range<u64>, T)> {
    let clipped = |(part, value): (&Range<u64>, &T)| (part.start.max(range.start)..part.end.min(range.end), *value);
    map.overlapping(range).map(clipped).filter(|(part, _)| !part.is_empty()).collect()
}
