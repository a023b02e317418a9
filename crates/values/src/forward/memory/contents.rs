//! All of memory at one moment. A copy shares its pages with the original.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_capture::system_calls::Doubt;
use etmdb_capture::{EVERYWHERE, ProcessState};
use etmdb_core::Address;
use immutable_chunkmap::map::Map;
use rangemap::{RangeMap, RangeSet};

use super::guards::Guards;
use super::page::{Byte, PAGE, Page, page_of, page_range, part_in};
use super::spills::Spills;
use crate::algebra::UNTAGGED;
use crate::forward::loss::{Cause, Loss};
use crate::path::Moment;
use crate::state::{Counted, PageCounter};

/// Where the bytes of a range come from. One at an address is at that address less `base` in a snapshot or a buffer.
#[derive(Clone)]
pub enum Source {
    Snapshot {
        state: Arc<ProcessState>,
        moment: Moment,
        base: u64,
    },
    Buffer {
        bytes: Bytes,
        base: u64,
    },
    /// The bytes that a function gives for each range. No replay has such a source, so it is never moved or joined.
    Reader(Arc<dyn Fn(Range<u64>) -> Vec<Byte> + Send + Sync>),
    Zero,
    Lost(Loss),
}

/// Sources are compared only to join neighbours, which is not worth reading their bytes for.
impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Snapshot { state, base, .. }, Self::Snapshot { state: other, base: other_base, .. }) => {
                Arc::ptr_eq(state, other) && base == other_base
            }
            (Self::Buffer { bytes, base }, Self::Buffer { bytes: other, base: other_base }) => {
                bytes.as_ptr_range() == other.as_ptr_range() && base == other_base
            }
            (Self::Zero, Self::Zero) => true,
            (Self::Lost(loss), Self::Lost(other)) => loss == other,
            _ => false,
        }
    }
}

impl Eq for Source {}

impl Source {
    /// Overwrites a part of the page at `start`.
    pub(super) fn copy_to(&self, page: &mut Page, start: u64, part: Range<usize>) {
        let address = start + part.start as u64;
        match self {
            Self::Snapshot { state, moment, base } => {
                let address = Address(address.wrapping_sub(*base));
                let length = (state.read)(address, page.overwrite(part.clone()));
                if length < part.len() {
                    let is_mapped = state.areas.iter().any(|area| area.range.contains(&(address + length as u64)));
                    let cause = if is_mapped { Cause::NotInSnapshot } else { Cause::Memory(Doubt::Unmapped) };
                    page.forget(part.start + length..part.end, Loss { moment: *moment, cause });
                }
            }
            Self::Buffer { bytes, base } => {
                let bytes = &bytes[address.wrapping_sub(*base) as usize..][..part.len()];
                page.overwrite(part).copy_from_slice(bytes);
            }
            Self::Reader(read) => {
                for (offset, byte) in part.clone().zip(read(address..address + part.len() as u64)) {
                    page.set(offset, byte);
                }
            }
            Self::Zero => page.overwrite(part).fill(0),
            Self::Lost(loss) => page.forget(part, *loss),
        }
    }

    fn moved_by(&self, distance: u64) -> Self {
        let mut moved = self.clone();
        if let Self::Snapshot { base, .. } | Self::Buffer { base, .. } = &mut moved {
            *base = base.wrapping_add(distance);
        }
        moved
    }
}

/// The pages that have been written, over the sources of all the others.
#[derive(Clone)]
pub struct Contents {
    pages: Map<u64, Arc<(Page, Counted)>, 32>,
    sources: Arc<RangeMap<u64, Source>>,
    pub guards: Guards,
    pub(super) spills: Spills,
    /// The bytes that the last memory copy to start has both to read and to overwrite, and their addresses.
    pub(super) aside: Option<(Range<u64>, Arc<[Byte]>)>,
    count: PageCounter,
}

impl Contents {
    pub fn new(source: Source, count: &PageCounter) -> Self {
        Self {
            pages: Map::new(),
            sources: Arc::new([(EVERYWHERE, source)].into()),
            guards: Guards::default(),
            spills: Spills::default(),
            aside: None,
            count: count.clone(),
        }
    }

    /// Returns the loss with which all memory was last forgotten, if it has been. Nothing else reaches the last address.
    pub fn last_clobber(&self) -> Option<Loss> {
        if let Some(Source::Lost(loss)) = self.sources.get(&UNTAGGED) { Some(*loss) } else { None }
    }

    pub(super) fn written_pages(&self) -> usize {
        self.pages.len()
    }

    /// Copies the page at `start`.
    pub(super) fn copy_page(&self, start: u64, page: &mut Page) {
        if let Some(own) = self.pages.get(&start) {
            page.clone_from(&own.0);
            return;
        }
        *page = Page::ZERO;
        for (range, source) in self.sources.overlapping(&page_range(start)) {
            source.copy_to(page, start, part_in(start, range));
        }
    }

    pub(super) fn put_page(&mut self, start: u64, page: &Page) {
        self.pages.insert_cow(start, Arc::new((page.clone(), self.count.count(page.size()))));
    }

    /// Gives whole pages a new source.
    pub(super) fn replace(&mut self, range: Range<u64>, source: Source) {
        let written: Vec<u64> = self.pages.range(range.clone()).map(|(&start, _)| start).collect();
        for start in written {
            self.pages.remove_cow(&start);
        }
        Arc::make_mut(&mut self.sources).insert(range, source);
    }

    /// Moves whole pages, and leaves `gone` where they were.
    pub(super) fn move_pages(&mut self, from: Range<u64>, to: u64, gone: Source) {
        let (before, distance) = (self.clone(), to.wrapping_sub(from.start));
        self.replace(from.clone(), gone);
        for (range, source) in before.sources.overlapping(&from) {
            let (start, end) = (range.start.max(from.start), range.end.min(from.end));
            self.replace(start.wrapping_add(distance)..end.wrapping_add(distance), source.moved_by(distance));
        }
        for (start, page) in before.pages.range(from) {
            self.pages.insert_cow(start.wrapping_add(distance), page.clone());
        }
    }

    /// Returns the bytes of a range as they are at `moment`.
    pub fn read(&self, range: Range<u64>, moment: Moment) -> Vec<Byte> {
        let (mut bytes, mut page) = (Vec::new(), Page::ZERO);
        for start in (page_of(range.start)..range.end).step_by(PAGE) {
            self.copy_page(start, &mut page);
            bytes.extend(part_in(start, &range).map(|offset| page.get(offset)));
        }
        if !range.is_empty() && self.guards.overlapping(&range).next().is_some() {
            for (address, byte) in range.zip(&mut bytes) {
                if let Some(cause) = self.guards.cause_at(address) {
                    *byte = Err(Loss { moment, cause });
                }
            }
        }
        bytes
    }

    /// Returns the addresses at which it may not have what other contents do. Both must stem from the same.
    pub fn disagreements(&self, other: &Self) -> RangeSet<u64> {
        let mut found = RangeSet::new();
        if !Arc::ptr_eq(&self.sources, &other.sources) {
            for (range, source) in self.sources.iter() {
                let unlike = other.sources.overlapping(range).filter(|(_, theirs)| *theirs != source);
                found.extend(unlike.map(|(part, _)| part.start.max(range.start)..part.end.min(range.end)));
            }
        }
        let (mut own, mut theirs) = (self.pages.into_iter().peekable(), other.pages.into_iter().peekable());
        let mut pages = [Page::ZERO, Page::ZERO];
        while let Some(start) = own.peek().into_iter().chain(theirs.peek()).map(|(start, _)| **start).min() {
            let (a, b) = (own.next_if(|(at, _)| **at == start), theirs.next_if(|(at, _)| **at == start));
            if a.zip(b).is_none_or(|((_, a), (_, b))| !Arc::ptr_eq(a, b)) {
                self.copy_page(start, &mut pages[0]);
                other.copy_page(start, &mut pages[1]);
                found.remove(page_range(start));
                let addresses = pages[0].disagreements(&pages[1]).map(|offset| start + offset as u64);
                found.extend(addresses.map(|address| address..address + 1));
            }
        }
        found.extend(self.spills.missing_from(&other.spills));
        found
    }

    /// Returns the addresses in a range at which a known byte is not what a snapshot has.
    pub fn differences(&self, range: Range<u64>, state: &ProcessState) -> Vec<u64> {
        let (mut found, mut page, mut theirs) = (Vec::new(), Page::ZERO, [0; PAGE]);
        for start in (page_of(range.start)..range.end).step_by(PAGE) {
            self.copy_page(start, &mut page);
            let length = (state.read)(Address(start), &mut theirs);
            let addresses = page.differences(&theirs[..length]).map(|offset| start + offset as u64);
            found.extend(
                addresses.filter(|address| range.contains(address) && self.guards.cause_at(*address).is_none()),
            );
        }
        found
    }
}
