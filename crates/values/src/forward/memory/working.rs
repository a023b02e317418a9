//! Memory as a running replay uses it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::EVERYWHERE;
use etmdb_capture::system_calls::Doubt;
use etmdb_core::Watch;
use rangemap::RangeSet;

use super::access_log::AccessLog;
use super::contents::{Contents, Source};
use super::guards::{Finding, Guards, WatchedRange, Watcher};
use super::hindsight::{Foresight, Hindsight, is_of_clock};
use super::page::{Byte, PAGE, Page, page_of, page_range, part_in};
use super::spills::Spills;
use super::tlb::Tlb;
use crate::algebra::{UNTAGGED, ones};
use crate::forward::loss::{Cause, Loss};
use crate::path::Moment;

/// How many pages are worked on at once. They take 32 MiB, if all is known.
const MOST_FRAMES: usize = 8192;
/// How many written pages are kept, which is 2 GiB of the process's memory.
const MOST_WRITTEN: usize = 1 << 19;

/// A working copy of a page.
struct Frame {
    page: Page,
    is_dirty: bool,
}

/// Some contents, under working copies of the pages in use.
pub struct Memory {
    tlb: Tlb,
    /// The TLB points into the frames, so they must not move.
    frames: Vec<Box<Frame>>,
    /// The index of each page's frame.
    resident: BTreeMap<u64, usize>,
    spare: Vec<usize>,
    contents: Contents,
    watcher: Watcher,
    /// The pages that have been worked on.
    pub touched: RangeSet<u64>,
    /// The ranges that have been overwritten in bulk, or that an access with an unknown address may have reached.
    pub swept: RangeSet<u64>,
    /// The log of its accesses, if one is kept. Machine code must not run meanwhile.
    pub log: Option<Box<AccessLog>>,
    pub foresight: Arc<Foresight>,
    pub hindsight: Hindsight,
}

impl Memory {
    pub fn new(contents: Contents) -> Self {
        Self {
            tlb: Tlb::default(),
            frames: Vec::new(),
            resident: BTreeMap::new(),
            spare: Vec::new(),
            contents,
            watcher: Watcher::default(),
            touched: RangeSet::new(),
            swept: RangeSet::new(),
            log: None,
            foresight: Arc::default(),
            hindsight: Hindsight::default(),
        }
    }

    /// Starts again from other contents.
    pub fn restore(&mut self, contents: Contents) {
        self.discard(0..u64::MAX);
        self.contents = contents;
    }

    /// Returns all of memory as it is now.
    pub fn contents(&mut self) -> &Contents {
        for (&start, &index) in &self.resident {
            let frame = &mut self.frames[index];
            if frame.is_dirty {
                self.contents.put_page(start, &frame.page);
                frame.is_dirty = false;
                self.tlb.remove(start);
            }
        }
        &self.contents
    }

    /// Returns the table of pages through which machine code makes the accesses that need no care.
    pub fn tlb(&mut self) -> &Tlb {
        &self.tlb
    }

    /// Returns `N` bytes for an instruction of a block, unless that takes [`Self::load`].
    #[inline(always)]
    pub fn try_load<const N: usize>(&mut self, address: u64, instruction: u16) -> Option<u64> {
        let mut word = [0; 8];
        word[..N].copy_from_slice(self.page(address, false).plain::<N>(address as usize % PAGE)?);
        let value = u64::from_le_bytes(word);
        if let Some(log) = &mut self.log {
            let range = untagged(address, N);
            if log.is_racing(instruction, &range) {
                return None;
            }
            log.note_load(instruction, range, Some(value));
        }
        Some(value)
    }

    /// Stores `N` bytes for an instruction of a block, unless that takes [`Self::store`].
    #[inline(always)]
    pub fn try_store<const N: usize>(&mut self, address: u64, value: u64, instruction: u16) -> Option<()> {
        let (bytes, mut old) = (self.page(address, true).plain::<N>(address as usize % PAGE)?, [0; 8]);
        old[..N].copy_from_slice(bytes);
        bytes.copy_from_slice(&value.to_le_bytes()[..N]);
        if let Some(log) = &mut self.log {
            let value = value & ones(8 * N as u32);
            log.note_store(instruction, untagged(address, N), Some(value), Some([u64::from_le_bytes(old), value]));
        }
        Some(())
    }

    /// Returns a byte, without counting that as an access.
    pub fn peek(&mut self, address: u64, moment: Moment) -> Byte {
        let (page, offset) = (self.page(address, false), address as usize % PAGE);
        let byte = page.get(offset);
        if page.is_guarded(offset)
            && let Some(cause) = self.contents.guards.cause_at(address & UNTAGGED)
        {
            return Err(Loss { moment, cause });
        }
        byte
    }

    /// Makes the load of the instruction at `moment`.
    pub fn load(&mut self, address: u64, bytes: &mut [Byte], moment: Moment) {
        let range = untagged(address, bytes.len());
        self.watcher.note(moment, &range, Watch::Read, true);
        for (address, byte) in range.clone().zip(&mut *bytes) {
            *byte = self.peek(address, moment);
        }
        if let Some(log) = &mut self.log {
            if bytes.iter().any(Result::is_ok) && log.is_racing(0, &range) {
                let value = log.settle_race(range.clone(), whole(bytes.iter().copied()));
                for (index, byte) in bytes.iter_mut().enumerate() {
                    *byte = value.map(|value| value.to_le_bytes()[index]).ok_or(Loss { moment, cause: Cause::Race });
                }
            }
            log.note_load(0, range, known_part(bytes));
        }
    }

    /// Makes the store of the instruction at `moment`. Unless it `is_certain`, it may not have happened.
    pub fn store(&mut self, address: u64, bytes: &[Byte], moment: Moment, is_certain: bool) {
        let range = untagged(address, bytes.len());
        self.watcher.note(moment, &range, Watch::Write, is_certain);
        let old =
            if self.log.is_some() { whole(range.clone().map(|address| self.peek(address, moment))) } else { None };
        self.note_write(&range, true);
        self.set_bytes(range.start, bytes);
        for (address, _) in range.clone().zip(bytes).filter(|(_, byte)| is_certain && byte.is_err_and(is_of_clock)) {
            match self.foresight.get(&(moment, address)) {
                Some(&byte) => {
                    self.set_bytes(address, &[Ok(byte)]);
                    self.change_guards(Some(address..address + 1), |guards| {
                        guards.foreseen.insert(address..address + 1)
                    });
                }
                None if self.contents.guards.cause_at(address).is_none() => {
                    self.hindsight.note_unknown(address, moment)
                }
                None => {}
            }
        }
        if let Some(log) = &mut self.log {
            log.note_store(0, range, known_part(bytes), old.zip(whole(bytes.iter().copied())).map(Into::into));
        }
    }

    /// Notes a write within a range. `is_whole` says that it covers all of that.
    fn note_write(&mut self, range: &Range<u64>, is_whole: bool) {
        self.contents.guards.note_write(range);
        self.contents.spills.note_write(range);
        let foreseen = self.contents.guards.foreseen.overlapping(range);
        self.hindsight.spoilt.extend(foreseen.flat_map(|own| own.start.max(range.start)..own.end.min(range.end)));
        if is_whole {
            self.hindsight.note_write(range);
        } else {
            self.hindsight.has_wild_store = true;
        }
    }

    /// Tells the log of a write that changes no byte at once, as when memory becomes volatile.
    pub fn log_write(&mut self, range: &Range<u64>) {
        if let Some(log) = &mut self.log {
            log.note_store(0, range.clone(), None, None);
        }
    }

    fn set_bytes(&mut self, start: u64, bytes: &[Byte]) {
        for (address, &byte) in (start..).zip(bytes) {
            let page = self.page(address, true);
            let gains_marks = byte.is_err() && !page.has_marks();
            page.set(address as usize % PAGE, byte);
            if gains_marks {
                self.tlb.remove(page_of(address));
            }
        }
    }

    /// Keeps a copy of a range, in place of any other.
    pub fn set_aside(&mut self, range: Range<u64>, moment: Moment) {
        let bytes = range.clone().map(|address| self.peek(address, moment)).collect();
        self.contents.aside = Some((range, bytes));
    }

    /// Restores a range from its copy, if it has one. The watches are not told.
    pub fn put_back(&mut self, range: Range<u64>) {
        if let Some((_, bytes)) = self.contents.aside.take_if(|(own, _)| *own == range) {
            self.set_bytes(range.start, &bytes);
        }
    }

    /// Tells the watches of an access within a range. `is_certain` says that it covers all of it.
    pub fn note_access(&mut self, moment: Moment, range: &Range<u64>, access: Watch, is_certain: bool) {
        if !range.is_empty() {
            self.watcher.note(moment, range, access, is_certain);
            if !is_certain || range.end - range.start >= PAGE as u64 {
                self.swept.insert(range.clone());
            } else {
                self.touched.insert(page_of(range.start)..page_range(page_of(range.end - 1)).end);
            }
        }
    }

    /// Overwrites a range of any size. The watches are not told.
    pub fn overwrite(&mut self, range: Range<u64>, source: &Source) {
        let range = range.start.min(UNTAGGED + 1)..range.end.min(UNTAGGED + 1);
        if range.is_empty() {
            return;
        }
        self.note_write(&range, !matches!(source, Source::Lost(Loss { cause: Cause::StoreToUnknownAddress, .. })));
        self.log_write(&range);
        let whole = range.start.next_multiple_of(PAGE as u64)..page_of(range.end);
        for start in [page_of(range.start), page_of(range.end - 1)] {
            if !whole.contains(&start) {
                source.copy_to(self.page(start, true), start, part_in(start, &range));
                self.tlb.remove(start);
            }
        }
        if !whole.is_empty() {
            self.discard(whole.clone());
            self.contents.replace(whole, source.clone());
        }
    }

    /// Forgets everything if more has been written than is kept.
    pub fn keep_within_limit(&mut self, moment: Moment) {
        if self.contents.written_pages() > MOST_WRITTEN {
            self.overwrite(EVERYWHERE, &Source::Lost(Loss { moment, cause: Cause::TooMuchWritten }));
        }
    }

    /// Moves whole pages, as `mremap` does.
    pub fn move_pages(&mut self, from: Range<u64>, to: u64, moment: Moment) {
        let gone = Source::Lost(Loss { moment, cause: Cause::Memory(Doubt::Unmapped) });
        let target = to..to.saturating_add(from.end.saturating_sub(from.start));
        let ends = [from.start, from.end, target.start, target.end];
        if from.is_empty() || ends.iter().any(|&end| end != page_of(end) || end > UNTAGGED) {
            self.overwrite(from, &gone);
            self.overwrite(target, &gone);
            return;
        }
        self.contents();
        for range in [&from, &target] {
            self.note_write(range, true);
            self.log_write(range);
            self.discard(range.clone());
        }
        self.contents.move_pages(from, to, gone);
    }

    /// Returns the loss with which all memory was last forgotten, if it has been.
    pub fn last_clobber(&self) -> Option<Loss> {
        self.contents.last_clobber()
    }

    pub fn spills(&mut self) -> &mut Spills {
        &mut self.contents.spills
    }

    pub fn guards(&self) -> &Guards {
        &self.contents.guards
    }

    /// Changes the guards, but only within `ranges`.
    pub fn change_guards<T>(
        &mut self,
        ranges: impl IntoIterator<Item = Range<u64>>,
        change: impl FnOnce(&mut Guards) -> T,
    ) -> T {
        let result = change(&mut self.contents.guards);
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            for (&start, &index) in self.resident.range(page_of(range.start)..range.end) {
                guard(&mut self.frames[index].page, start, &self.contents.guards, &self.watcher);
                self.tlb.remove(start);
            }
        }
        result
    }

    /// Watches these ranges from now on, and no others.
    pub fn watch(&mut self, ranges: &[WatchedRange]) {
        let changed: Vec<_> = self.watcher.ranges.iter().chain(ranges).map(|watched| watched.range.clone()).collect();
        self.watcher = Watcher { ranges: ranges.to_vec(), findings: Vec::new() };
        self.change_guards(changed, |_| {});
    }

    /// Puts back findings that were taken, before any that there are now.
    pub fn put_findings(&mut self, findings: Vec<Finding>) {
        self.watcher.findings.splice(..0, findings);
    }

    /// Takes the accesses to watched ranges since the last call.
    pub fn take_findings(&mut self) -> Vec<Finding> {
        std::mem::take(&mut self.watcher.findings)
    }

    /// Returns the working copy of the page that holds an address. For a store, it is noted as changed.
    #[inline(always)]
    fn page(&mut self, address: u64, is_store: bool) -> &mut Page {
        let start = page_of(address & UNTAGGED);
        let index = self.tlb.get(start, is_store).unwrap_or_else(|| self.find_frame(start, is_store));
        &mut self.frames[index].page
    }

    #[cold]
    #[inline(never)]
    fn find_frame(&mut self, start: u64, is_store: bool) -> usize {
        let index = self.resident.get(&start).copied().unwrap_or_else(|| self.new_frame(start));
        let frame = &mut *self.frames[index];
        frame.is_dirty |= is_store;
        self.tlb.insert(start, index, &mut frame.page, frame.is_dirty);
        index
    }

    fn new_frame(&mut self, start: u64) -> usize {
        if self.resident.len() >= MOST_FRAMES {
            self.contents();
            self.discard(0..u64::MAX);
        }
        let index = self.spare.pop().unwrap_or_else(|| {
            self.frames.push(Box::new(Frame { page: Page::ZERO, is_dirty: false }));
            self.frames.len() - 1
        });
        let frame = &mut self.frames[index];
        self.contents.copy_page(start, &mut frame.page);
        guard(&mut frame.page, start, &self.contents.guards, &self.watcher);
        frame.is_dirty = false;
        self.resident.insert(start, index);
        self.touched.insert(page_range(start));
        index
    }

    /// Drops the working copies of these pages, with their changes.
    fn discard(&mut self, pages: Range<u64>) {
        for (start, index) in self.resident.extract_if(pages, |_, _| true) {
            self.tlb.remove(start);
            self.spare.push(index);
        }
    }
}

/// Returns the addresses of so many bytes at a pointer.
#[inline(always)]
fn untagged(pointer: u64, length: usize) -> Range<u64> {
    pointer & UNTAGGED..(pointer & UNTAGGED) + length as u64
}

/// Returns a number that stands for some bytes, unless all are unknown.
fn known_part(bytes: &[Byte]) -> Option<u64> {
    let number = bytes.iter().rfold(0, |number, byte| number << 8 | u64::from(byte.unwrap_or(0xa5)));
    bytes.iter().any(Result::is_ok).then_some(number)
}

/// Returns the number in some bytes, if they are at most eight and all known.
fn whole(bytes: impl Iterator<Item = Byte>) -> Option<u64> {
    bytes.zip(0_u32..).try_fold(0, |number, (byte, index)| Some(number | u64::from(byte.ok()?).checked_shl(8 * index)?))
}

/// Marks the bytes of a page that micro-operations must leave alone.
fn guard(page: &mut Page, start: u64, guards: &Guards, watcher: &Watcher) {
    let range = page_range(start);
    let guarded = guards.overlapping(&range).chain(watcher.ranges.iter().map(|watched| &watched.range));
    page.set_guards(guarded.map(|range| part_in(start, range)).filter(|part| !part.is_empty()));
}
