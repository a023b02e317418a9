//! Counts the contradictions in each file, and judges whether they show that it is not the code that ran.
//!
//! Damaged trace and code that was patched also contradict the right file, but at few places for the code that ran.

use std::collections::BTreeMap;

use etmdb_capture::{Capture, CodeFile, ContradictedFile, Order};
use etmdb_core::Address;
use etmdb_image::{AddressSpace, Mapping};
use rangemap::RangeSet;

use super::History;

/// An unchecked file is wrong if it is contradicted at one place in this many bytes of its code that ran.
const UNCHECKED_BYTES: u64 = 4096;
/// It is also wrong if that happens this many times for each place. Damage to trace does not recur.
const RECURRENCES: u64 = 4;
/// Any other file is wrong if it is contradicted at one place in this many bytes, and at enough places.
const CHECKED_BYTES: u64 = 1024;
const CHECKED_PLACES: u64 = 4;

/// The places at which the trace contradicted the code, each with its mapping and how often that happened.
///
/// A place is keyed by where its code is in our own memory, which is the same in every process.
#[derive(Default)]
pub(super) struct Contradictions(BTreeMap<usize, (Mapping, u64)>);

impl Contradictions {
    pub fn add(&mut self, space: &AddressSpace, address: Address) {
        let code = space.bytes_at(address);
        if !code.is_empty()
            && let Some(mapping) = space.mapping(address)
        {
            self.0.entry(code.as_ptr().addr()).or_insert_with(|| (mapping.clone(), 0)).1 += 1;
        }
    }

    /// Returns whether a file is the kernel. That patches itself, so even the right one has contradictions that recur.
    fn is_kernel(&self, file: &CodeFile) -> bool {
        self.0.values().any(|(mapping, _)| file.supplies(mapping) && mapping.range.start.0 >> 63 == 1)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the files of `capture` that the trace of `histories` contradicts, the worst first.
    pub fn files(&self, capture: &Capture, histories: &[&History]) -> Vec<ContradictedFile> {
        let mut files: Vec<ContradictedFile> = Vec::new();
        for (mapping, count) in self.0.values() {
            if let Some(known) = files.iter_mut().find(|known| known.file.supplies(mapping)) {
                known.count += count;
                known.places += 1;
            } else if let Some(file) = capture.file_of(mapping) {
                files.push(ContradictedFile { file, count: *count, places: 1, is_wrong_build: false });
            }
        }
        // A recording holds the code that the process itself had.
        if !matches!(capture.order, Order::Journal(_)) {
            let unchecked = capture.unchecked_files();
            for entry in &mut files {
                let is_unchecked = unchecked.contains(&entry.file) && !self.is_kernel(&entry.file);
                entry.is_wrong_build = shows_wrong_build(histories, entry, is_unchecked);
            }
        }
        files.sort_by_key(|entry| (!entry.is_wrong_build, std::cmp::Reverse(entry.count), entry.file.name.clone()));
        files
    }
}

/// Returns whether a file is contradicted too often to be the code that ran.
fn shows_wrong_build(histories: &[&History], contradicted: &ContradictedFile, is_unchecked: bool) -> bool {
    let ContradictedFile { file, count, places, .. } = contradicted;
    if is_unchecked {
        *count >= RECURRENCES * places || !ran_more_of(histories, file, places * UNCHECKED_BYTES)
    } else {
        *places >= CHECKED_PLACES && !ran_more_of(histories, file, places * CHECKED_BYTES)
    }
}

/// Returns whether more than `limit` different bytes of a file were executed.
fn ran_more_of(histories: &[&History], file: &CodeFile, limit: u64) -> bool {
    let (mut seen, mut total) = (RangeSet::new(), 0);
    for slice in histories.iter().flat_map(|history| &history.slices) {
        let mut edges = slice.code.edges();
        while let Some((start, end)) = edges.next().zip(edges.next()) {
            if !slice.space.mapping(start).is_some_and(|mapping| file.supplies(mapping)) || start >= end {
                continue;
            }
            let first = slice.space.bytes_at(start).as_ptr().addr() as u64;
            let range = first..first + (end - start);
            total += seen.gaps(&range).map(|new| new.end - new.start).sum::<u64>();
            seen.insert(range);
        }
        if total > limit {
            return true;
        }
    }
    false
}
