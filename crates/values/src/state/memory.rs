//! The bytes that are known at one moment. A copy shares its pages with the original.

use std::ops::Range;
use std::rc::Rc;

use etmdb_capture::EVERYWHERE;
use immutable_chunkmap::map::Map;
use rangemap::{RangeMap, RangeSet};

use super::page_counter::{Counted, PageCounter};

const PAGE: usize = 512;

#[derive(Clone)]
struct Page {
    bytes: [Option<u8>; PAGE],
    _counted: Counted,
}

/// Sets the bytes at an address that are known, and leaves the others.
type Reader = dyn Fn(u64, &mut [Option<u8>]);

/// Where the bytes come from that no page holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Backing {
    State,
    Zero,
}

/// Partly known memory: the pages that have been written, over a snapshot of the process and ranges of zeros.
#[derive(Clone, Default)]
pub struct Memory {
    /// The written pages, by their first addresses. They hide what `backing` says. Each window makes copies, so those
    /// share the map too.
    pages: Map<u64, Rc<Page>, 32>,
    backing: RangeMap<u64, Backing>,
    state: Option<Rc<Reader>>,
    /// The addresses that no store can change, until they are mapped or protected anew.
    read_only: RangeSet<u64>,
    page_counter: PageCounter,
}

impl Memory {
    /// How many pages one state may hold. Past that, all that is writable is forgotten.
    const PAGES: usize = 1 << 16;

    pub fn unknown(page_counter: &PageCounter) -> Self {
        Self { page_counter: page_counter.clone(), ..Self::default() }
    }

    pub fn of(
        state: impl Fn(u64, &mut [Option<u8>]) + 'static,
        read_only: RangeSet<u64>,
        page_counter: &PageCounter,
    ) -> Self {
        let backing = [(EVERYWHERE, Backing::State)].into();
        Self { pages: Map::new(), backing, state: Some(Rc::new(state)), read_only, page_counter: page_counter.clone() }
    }

    pub fn is_read_only(&self, range: &Range<u64>) -> bool {
        self.read_only.get(&range.start).is_some_and(|fixed| range.end <= fixed.end)
    }

    /// Sets the bytes that are known, and leaves the others.
    pub fn read(&self, mut address: u64, mut buffer: &mut [Option<u8>]) {
        while !buffer.is_empty() {
            let offset = address as usize % PAGE;
            let (part, rest) = buffer.split_at_mut(buffer.len().min(PAGE - offset));
            match self.pages.get(&(address - offset as u64)) {
                Some(page) => {
                    for (out, byte) in part.iter_mut().zip(&page.bytes[offset..]) {
                        *out = byte.or(*out);
                    }
                }
                None => self.read_backing(address, part),
            }
            address = address.wrapping_add(part.len() as u64);
            buffer = rest;
        }
    }

    /// Reads at most a page from the backing.
    fn read_backing(&self, address: u64, buffer: &mut [Option<u8>]) {
        let wanted = address..address.saturating_add(buffer.len() as u64);
        for (range, source) in self.backing.overlapping(&wanted) {
            let (start, end) = (range.start.max(wanted.start), range.end.min(wanted.end));
            let part = &mut buffer[(start - address) as usize..(end - address) as usize];
            match (source, &self.state) {
                (Backing::State, Some(state)) => state(start, part),
                _ => part.fill(Some(0)),
            }
        }
    }

    pub fn write(&mut self, mut address: u64, mut bytes: &[Option<u8>]) {
        if self.pages.len() > Self::PAGES {
            self.forget(EVERYWHERE);
        }
        while !bytes.is_empty() {
            let offset = address as usize % PAGE;
            let start = address - offset as u64;
            let (part, rest) = bytes.split_at(bytes.len().min(PAGE - offset));
            if let Some(page) = self.pages.get_mut_cow(&start) {
                Rc::make_mut(page).bytes[offset..][..part.len()].copy_from_slice(part);
            } else {
                let mut page = Page { bytes: [None; PAGE], _counted: self.page_counter.count(size_of::<Page>()) };
                self.read_backing(start, &mut page.bytes);
                page.bytes[offset..][..part.len()].copy_from_slice(part);
                self.pages.insert_cow(start, Rc::new(page));
            }
            address = address.wrapping_add(part.len() as u64);
            bytes = rest;
        }
    }

    pub fn zero(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.overwrite_pages(&range, Some(0));
            self.backing.insert(range, Backing::Zero);
        }
    }

    /// Makes a range unknown, except where it is read-only.
    pub fn forget(&mut self, range: Range<u64>) {
        for writable in self.read_only.gaps(&range).collect::<Vec<_>>() {
            self.overwrite_pages(&writable, None);
            self.backing.remove(writable);
        }
    }

    /// Notes that a range may have become writable.
    pub fn unprotect(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.read_only.remove(range);
        }
    }

    fn overwrite_pages(&mut self, range: &Range<u64>, byte: Option<u8>) {
        let touched = self.pages.range(range.start.saturating_sub(PAGE as u64 - 1)..range.end);
        for start in touched.map(|(&start, _)| start).collect::<Vec<_>>() {
            let part = range.start.saturating_sub(start) as usize..(range.end - start).min(PAGE as u64) as usize;
            if part.len() == PAGE {
                self.pages.remove_cow(&start);
            } else if let Some(page) = self.pages.get_mut_cow(&start) {
                Rc::make_mut(page).bytes[part].fill(byte);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SIZE: usize = 200 * PAGE;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_copy_keeps_its_own_bytes(changes in prop::collection::vec((0..8_u8, 0..SIZE, 1..4 * PAGE), 0..400)) {
            let page_counter = PageCounter::default();
            let (mut memory, mut plain, mut copies) = (Memory::unknown(&page_counter), vec![None; SIZE], Vec::new());
            for (number, (kind, start, length)) in changes.into_iter().enumerate() {
                let part = &mut plain[start..SIZE.min(start + length)];
                let range = start as u64..(start + part.len()) as u64;
                part.fill([None, Some(0)].get(usize::from(kind)).copied().unwrap_or(Some(number as u8)));
                match kind {
                    0 => memory.forget(range),
                    1 => memory.zero(range),
                    _ => memory.write(range.start, part),
                }
                if number % 50 == 0 {
                    copies.push((memory.clone(), plain.clone()));
                }
            }
            for (memory, plain) in copies.into_iter().chain([(memory, plain)]) {
                let mut read = vec![None; SIZE];
                memory.read(0, &mut read);
                prop_assert!(read == plain);
            }
            prop_assert_eq!(page_counter.bytes(), 0);
        }
    }
}
