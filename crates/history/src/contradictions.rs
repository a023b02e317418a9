//! Counts the contradictions in each file, and judges whether they show that it is not the code that ran.
//!
//! Damaged trace and code that was patched also contradict the right file, but at few places for the code that ran.

use std::collections::BTreeMap;

use etmdb_capture::{Capture, CodeFile, Contradicted, Order};
use etmdb_core::Address;
use etmdb_image::{AddressSpace, Mapping};
use rangemap::RangeSet;

use super::Histories;

/// An unchecked file is wrong if it is contradicted at one place in this many bytes of its code that ran.
const UNCHECKED_BYTES: u64 = 4096;
/// It is also wrong if that happens this many times for each place. Damage to trace does not recur.
const RECURRENCES: u64 = 4;
/// Any other file is wrong if it is contradicted at one place in this many bytes, and at enough places.
const CHECKED_BYTES: u64 = 1024;
const CHECKED_PLACES: u64 = 4;

/// Each place is known by where its code is in our own memory, which is the same for every process that maps the file.
#[derive(Default)]
pub(super) struct Contradictions(BTreeMap<usize, (Mapping, u64)>);

impl Contradictions {
    pub fn add(&mut self, space: &AddressSpace, address: Address) {
        let code = space.bytes_at(address);
        if let Some(mapping) = space.mapping(address).filter(|_| !code.is_empty()) {
            self.0.entry(code.as_ptr().addr()).or_insert_with(|| (mapping.clone(), 0)).1 += 1;
        }
    }

    /// The kernel patches itself, so even the right `vmlinux` has contradictions that recur.
    fn is_kernel(&self, file: &CodeFile) -> bool {
        self.0.values().any(|(mapping, _)| file.supplies(mapping) && mapping.range.start.0 >> 63 == 1)
    }
}

impl Histories {
    pub fn has_contradictions(&self) -> bool {
        !self.contradictions.0.is_empty()
    }

    /// The files of `capture` that these histories contradict, the worst first.
    pub fn contradicted_files(&self, capture: &Capture) -> Vec<Contradicted> {
        let mut files: Vec<Contradicted> = Vec::new();
        for (mapping, count) in self.contradictions.0.values() {
            if let Some(known) = files.iter_mut().find(|known| known.file.supplies(mapping)) {
                known.count += count;
                known.places += 1;
            } else if let Some(file) = capture.file_of(mapping) {
                files.push(Contradicted { file, count: *count, places: 1, is_wrong_build: false });
            }
        }
        // A recording holds the code that the process itself had.
        if !matches!(capture.order, Order::Journal(_)) {
            let unchecked = capture.unchecked_files();
            for entry in &mut files {
                let is_unchecked = unchecked.contains(&entry.file) && !self.contradictions.is_kernel(&entry.file);
                entry.is_wrong_build = self.shows_wrong_build(entry, is_unchecked);
            }
        }
        files.sort_by_key(|entry| (!entry.is_wrong_build, std::cmp::Reverse(entry.count), entry.file.name.clone()));
        files
    }

    fn shows_wrong_build(&self, Contradicted { file, count, places, .. }: &Contradicted, is_unchecked: bool) -> bool {
        if is_unchecked {
            *count >= RECURRENCES * places || !self.ran_more_of(file, places * UNCHECKED_BYTES)
        } else {
            *places >= CHECKED_PLACES && !self.ran_more_of(file, places * CHECKED_BYTES)
        }
    }

    /// Whether more than `limit` different bytes of a file were executed.
    fn ran_more_of(&self, file: &CodeFile, limit: u64) -> bool {
        let (mut seen, mut total) = (RangeSet::new(), 0);
        for slice in self.iter().flat_map(|(_, history)| &history.slices) {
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
}
