//! Finds what a call that is not in the table has written, by comparing memory before and after it.

use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use rangemap::RangeSet;

use super::change::Change;
use super::memory::{ProcessMemory, read_range};
use super::memory_map::{Backing, MemoryMap};

/// The most memory that is copied for one call.
const LARGEST_COPY: u64 = 64 << 20;
/// How many bytes may be copied in a burst, and how many more in each second.
const BURST: u64 = 512 << 20;
const BYTES_PER_SECOND: f64 = 50e6;
/// How many bytes of anonymous memory are searched for populated pages in the time that one is copied.
const SEARCH_RATIO: u64 = 256;
/// Changed bytes with no more than this between them make one write.
const LONGEST_GAP: usize = 7;
const BLOCK: usize = 256;

/// Bounds the time that comparisons take, in a program that makes such calls all the time.
pub struct Allowance {
    bytes: u64,
    updated: Instant,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { bytes: BURST, updated: Instant::now() }
    }
}

impl Allowance {
    /// Takes some bytes from the allowance. Returns whether it had them.
    fn spend(&mut self, bytes: u64) -> bool {
        let earned = (self.updated.elapsed().as_secs_f64() * BYTES_PER_SECOND) as u64;
        self.updated = Instant::now();
        self.bytes = self.bytes.saturating_add(earned).min(BURST);
        let is_allowed = bytes <= self.bytes.min(LARGEST_COPY);
        if is_allowed {
            self.bytes -= bytes;
        }
        is_allowed
    }
}

/// The writable memory of a process before a call.
pub struct MemoryBefore {
    /// The parts that may not have been zero, by their addresses.
    copies: Vec<(u64, Vec<u8>)>,
    /// The other parts.
    zero: RangeSet<u64>,
}

impl MemoryBefore {
    /// Copies the memory. Returns `None` if that would cost too much.
    pub fn copy(map: &MemoryMap, memory: &dyn ProcessMemory, allowance: &mut Allowance) -> Option<Self> {
        let (anonymous, files): (Vec<_>, Vec<_>) = map.writable().partition(|(_, kind)| *kind == Backing::Anonymous);
        let mut zero: RangeSet<u64> = anonymous.into_iter().map(|(range, _)| range).collect();
        if !allowance.spend(total(zero.iter()) / SEARCH_RATIO) {
            return None;
        }
        let populated = zero.iter().flat_map(|range| memory.populated(range.clone()));
        let wanted: Vec<_> = populated.chain(files.into_iter().map(|(range, _)| range)).collect();
        if !allowance.spend(total(wanted.iter())) {
            return None;
        }
        let mut copies = Vec::new();
        for range in wanted {
            copies.push((range.start, read_whole(memory, &range)?));
            zero.remove(range);
        }
        Some(Self { copies, zero })
    }

    /// Returns the writes that lead from this to the memory as it is now, or `None` if that cannot be read.
    pub fn changes(&self, memory: &dyn ProcessMemory) -> Option<Vec<Change>> {
        let mut changes = Vec::new();
        for (start, before) in &self.copies {
            let after = read_whole(memory, &(*start..start + before.len() as u64))?;
            add_differences(*start, before, &after, &mut changes);
        }
        for range in self.zero.iter().flat_map(|range| memory.populated(range.clone())) {
            let after = read_whole(memory, &range)?;
            add_differences(range.start, &vec![0; after.len()], &after, &mut changes);
        }
        Some(changes)
    }
}

fn total<'a>(ranges: impl Iterator<Item = &'a Range<u64>>) -> u64 {
    ranges.map(|range| range.end - range.start).sum()
}

fn read_whole(memory: &dyn ProcessMemory, range: &Range<u64>) -> Option<Vec<u8>> {
    Some(read_range(memory, range)).filter(|bytes| bytes.len() as u64 == range.end - range.start)
}

fn add_differences(start: u64, before: &[u8], after: &[u8], changes: &mut Vec<Change>) {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (block, (old, new)) in before.chunks(BLOCK).zip(after.chunks(BLOCK)).enumerate() {
        if old == new {
            continue;
        }
        for index in (0..old.len()).filter(|&index| old[index] != new[index]).map(|index| block * BLOCK + index) {
            match runs.last_mut() {
                Some(run) if index - run.end <= LONGEST_GAP => run.end = index + 1,
                _ => runs.push(index..index + 1),
            }
        }
    }
    for run in runs {
        changes.push(Change::Write(start + run.start as u64, Bytes::copy_from_slice(&after[run])));
    }
}
