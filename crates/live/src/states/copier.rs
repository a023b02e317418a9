//! Copies of a process's memory that share whatever has not changed.

use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::system_calls::Call;
use etmdb_capture::{EVERYWHERE, LogState, ProcessState};
use etmdb_core::Address;
use etmdb_core::aarch64::SP;
use etmdb_image::{Area, CoreContents};
use immutable_chunkmap::map::MapS;
use rangemap::{RangeMap, RangeSet};

use super::backing_files::{BackingFile, BackingFiles};
use super::outline::{PAGE, Page, is_copied, outline, reader};
use super::process_memory::ProcessMemory;
use super::write_tracker::Baseline;
use crate::Process;
use crate::maps::{Pagemap, Pages, Region};

/// How much is read at once. It fits a core's cache.
const BATCH: usize = 256 << 10;
/// The memory that one node of the page map covers if it is dense, and what a copy of that node takes.
const NODE_SPAN: u64 = 128 * PAGE as u64;
const NODE_BYTES: u64 = 2 << 10;
/// How many bytes that have not changed can be passed over in the time that it takes to read one.
const PASSED_PER_READ: u64 = 16;
static ZEROS: [u8; PAGE] = [0; PAGE];

/// What a stretch of memory holds where no page of it is stored.
#[derive(Clone, PartialEq, Eq)]
enum Backdrop {
    Zero,
    /// A file, and what to add to an address to get the offset in it.
    File(Arc<BackingFile>, u64),
}

/// The contents of memory at one moment.
#[derive(Clone, Default)]
struct Contents {
    /// All that is known.
    backdrops: RangeMap<u64, Backdrop>,
    /// The pages that differ from their backdrop, by their address.
    pages: MapS<u64, Page>,
}

impl Contents {
    fn read_in_page(&self, address: u64, buffer: &mut [u8]) -> bool {
        let offset = address as usize % PAGE;
        let page = match self.pages.get(&(address - offset as u64)) {
            Some(page) => &**page,
            None => match self.backdrops.get(&address) {
                Some(Backdrop::Zero) => &ZEROS,
                Some(Backdrop::File(file, bias)) => return file.read(address.wrapping_add(*bias), buffer),
                None => return false,
            },
        };
        buffer.copy_from_slice(&page[offset..][..buffer.len()]);
        true
    }
}

/// Takes the copies of one process.
#[derive(Default)]
pub struct Copier {
    last: Option<Contents>,
    files: BackingFiles,
    /// The pages of the last copy whose writes the kernel is noting.
    baseline: Option<Baseline>,
    /// How many bytes the last copy had to read, with a share of those that it could pass over.
    pub cost: usize,
    /// The most that its copies may take while there is a log, if that is bounded: the one that it makes, and the two
    /// before. Pages beyond that are unknown, unless they are at the top of a stack.
    pub budget: Option<u64>,
    /// How many bytes the last copy has that the one before lacks, unless it was the first.
    new_bytes: u64,
}

impl Copier {
    /// Returns how much memory the last copy takes, and the next is likely to add.
    pub fn bytes(&self) -> u64 {
        self.stored_bytes() + self.new_bytes
    }

    fn stored_bytes(&self) -> u64 {
        self.last.as_ref().map_or(0, |last| (last.pages.len() * PAGE) as u64)
    }

    /// Copies the process. Also returns how many bytes of the last copy this one does not share.
    ///
    /// If there is no log of the kernel's work, it copies at most `limit` bytes, the stacks first.
    pub fn copy(&mut self, process: &mut dyn Process, limit: usize) -> (ProcessState, u64) {
        let mut state = outline(process);
        let mut backdrops = RangeMap::new();
        for area in state.areas.iter().filter(|area| area.keep == CoreContents::Zero) {
            backdrops.insert(addresses(area), Backdrop::Zero);
        }
        let is_first = self.last.is_none();
        let budget = self.budget.filter(|_| state.log.is_some());
        let room = budget.map_or(u64::MAX, |budget| budget.saturating_sub(self.bytes()).min(budget / 2));
        let last = self.last.take().unwrap_or_default();
        let (memory, baseline) = (ProcessMemory::open(process, &state), self.baseline.take());
        let (mut wanted, mut unchanged) = (RangeSet::new(), RangeSet::new());
        match (&memory, &state.log) {
            (Some(memory), Some(log)) => {
                let (regions, pagemap) = (Vec::from_iter(Region::all(memory.thread)), Pagemap::open(memory.thread));
                wanted = self.all_own_pages(&state.areas, &regions, &pagemap, &mut backdrops);
                if let Some(tracker) = process.write_tracker() {
                    let (unwritten, baseline) = tracker.scan(&pagemap, &regions, &wanted, baseline);
                    self.baseline = Some(without_direct_io(baseline, log));
                    unchanged = unwritten;
                }
            }
            (Some(_), None) => wanted = first_own_pages(&state, limit, &mut backdrops),
            (None, _) => {}
        }
        // The last copy may have failed to read a page.
        for range in differences(&last.backdrops, &backdrops) {
            unchanged.remove(range);
        }
        for range in unchanged.iter() {
            wanted.remove(range.clone());
        }
        self.cost = usize::try_from(size(&wanted) + size(&unchanged) / PASSED_PER_READ).unwrap_or(usize::MAX);

        let old = unchanged.gaps(&EVERYWHERE).flat_map(|gap| last.pages.range(gap));
        let mut updates = Updates::new(old, room, tops_of_stacks(&state));
        if let Some(memory) = memory {
            let mut buffer = vec![0; BATCH];
            for range in wanted {
                updates.read(range, &memory, &mut buffer, &mut backdrops);
            }
        }
        let (updates, replaced_bytes) = updates.finish();

        if !is_first {
            let mut changed = differences(&last.backdrops, &backdrops);
            changed.extend(updates.iter().map(|&(start, _)| start..start + PAGE as u64));
            self.new_bytes = (updates.iter().filter(|(_, page)| page.is_some()).count() * PAGE) as u64;
            state.changed = Some(changed);
            state.unwritten = unchanged;
        }
        let pages = last.pages.update_many(updates, |start, page, _| Some((start, page?)));
        let contents = self.last.insert(Contents { backdrops, pages }).clone();
        state.read = reader(move |address, buffer| contents.read_in_page(address, buffer), &state, process.code());
        (state, replaced_bytes)
    }

    /// Sets the backdrop of each private area, and returns the pages that may differ from it.
    fn all_own_pages(
        &mut self,
        areas: &[Area],
        regions: &[Region],
        pagemap: &Pagemap,
        backdrops: &mut RangeMap<u64, Backdrop>,
    ) -> RangeSet<u64> {
        let mut wanted = RangeSet::new();
        for area in areas.iter().filter(|area| is_copied(area, true) && area.keep != CoreContents::Zero) {
            let range = addresses(area);
            if let Some((file, offset)) = self.files.at(regions, area.range.start) {
                backdrops.insert(range.clone(), Backdrop::File(file, offset.wrapping_sub(range.start)));
                let written = pagemap.runs(area.range.clone(), Pages::Private, 1);
                wanted.extend(written.into_iter().map(|run| run.start.0..run.end.0));
            } else if area.file.is_some() && range.end - range.start > Call::LARGEST_FILE_COPY {
                for run in pagemap.runs(area.range.clone(), Pages::Private, 1) {
                    backdrops.insert(run.start.0..run.end.0, Backdrop::Zero);
                    wanted.insert(run.start.0..run.end.0);
                }
            } else {
                backdrops.insert(range.clone(), Backdrop::Zero);
                wanted.insert(range);
            }
        }
        wanted
    }
}

/// Returns the first `limit` bytes that a core would have, the stacks first, and gives them a backdrop.
fn first_own_pages(state: &ProcessState, limit: usize, backdrops: &mut RangeMap<u64, Backdrop>) -> RangeSet<u64> {
    let stacks: Vec<_> = state.threads.values().filter_map(|registers| registers.get_u64(SP)).map(Address).collect();
    let mut areas: Vec<&Area> = state.areas.iter().filter(|area| is_copied(area, false)).collect();
    areas.sort_by_cached_key(|area| {
        (!stacks.iter().any(|sp| area.range.contains(sp)), area.range.end - area.range.start)
    });
    let (mut wanted, mut left) = (RangeSet::new(), (limit / PAGE * PAGE) as u64);
    for Range { start, end } in areas.into_iter().map(addresses) {
        let length = left.min(end - start);
        if length > 0 {
            backdrops.insert(start..start + length, Backdrop::Zero);
            wanted.insert(start..start + length);
        }
        left -= length;
    }
    wanted
}

/// Returns the memory around each thread's stack pointer.
fn tops_of_stacks(state: &ProcessState) -> RangeSet<u64> {
    const REACH: u64 = 64 << 10;
    let pointers = state.threads.values().filter_map(|registers| registers.get_u64(SP));
    pointers.map(|sp| sp.saturating_sub(PAGE as u64)..sp.saturating_add(REACH)).collect()
}

/// Takes out of a baseline the pages that a device may be writing, which their protection does not show.
fn without_direct_io(mut baseline: Baseline, log: &LogState) -> Baseline {
    let outputs = log.calls_in_progress.values().flat_map(RangeSet::iter);
    for range in outputs.chain(log.volatile.iter().map(|(range, _)| range)) {
        baseline.leave_out(range.clone());
    }
    baseline
}

fn size(ranges: &RangeSet<u64>) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

fn addresses(area: &Area) -> Range<u64> {
    area.range.start.0..area.range.end.0
}

/// Returns the addresses that have another backdrop, or have one in only one of the two.
fn differences(old: &RangeMap<u64, Backdrop>, new: &RangeMap<u64, Backdrop>) -> RangeSet<u64> {
    let mut differences: RangeSet<u64> = old.iter().chain(new.iter()).map(|(range, _)| range.clone()).collect();
    for (range, backdrop) in new.iter() {
        for (same, _) in old.overlapping(range).filter(|(_, other)| *other == backdrop) {
            differences.remove(same.start.max(range.start)..same.end.min(range.end));
        }
    }
    differences
}

/// Works out how the stored pages must change, from the pages of the process in address order.
struct Updates<'a, I: Iterator<Item = (&'a u64, &'a Page)>> {
    /// The stored pages that may have changed, and have not been passed yet.
    old: std::iter::Peekable<I>,
    /// Each page to store, or to stop storing.
    list: Vec<(u64, Option<Page>)>,
    replaced_bytes: u64,
    /// How many more bytes may be stored.
    room: u64,
    /// The pages that are stored even if there is no room.
    essential: RangeSet<u64>,
}

impl<'a, I: Iterator<Item = (&'a u64, &'a Page)>> Updates<'a, I> {
    fn new(old: I, room: u64, essential: RangeSet<u64>) -> Self {
        Self { old: old.peekable(), list: Vec::new(), replaced_bytes: 0, room, essential }
    }

    /// Reads a range and compares it. What cannot be read or stored loses its backdrop.
    fn read(
        &mut self,
        Range { mut start, end }: Range<u64>,
        memory: &ProcessMemory,
        buffer: &mut [u8],
        backdrops: &mut RangeMap<u64, Backdrop>,
    ) {
        while start < end {
            let wanted = (end - start).min(buffer.len() as u64) as usize;
            let length = memory.read_in_bulk(start, &mut buffer[..wanted]);
            if length < PAGE {
                backdrops.remove(start..start + PAGE as u64);
                start += PAGE as u64;
            }
            for bytes in buffer[..length].as_chunks().0 {
                let is_blank = *bytes == ZEROS && backdrops.get(&start) == Some(&Backdrop::Zero);
                if !is_blank && !self.keep(start, bytes) {
                    backdrops.remove(start..start + PAGE as u64);
                }
                start += PAGE as u64;
            }
        }
    }

    /// Notes a page that must be stored, and returns whether there is room. The stored pages that are passed on the way
    /// to it are no longer needed.
    fn keep(&mut self, start: u64, bytes: &[u8; PAGE]) -> bool {
        self.drop_before(start);
        let old = self.old.next_if(|&(&address, _)| address == start);
        if old.is_some_and(|(_, page)| **page == *bytes) {
            return true;
        }
        let has_room = self.room >= PAGE as u64 || self.essential.contains(&start);
        self.room = self.room.saturating_sub(PAGE as u64);
        if has_room || old.is_some() {
            self.push(start, has_room.then(|| Arc::new(*bytes)), old.is_some());
        }
        has_room
    }

    fn drop_before(&mut self, end: u64) {
        while let Some((&start, _)) = self.old.next_if(|&(&address, _)| address < end) {
            self.push(start, None, true);
        }
    }

    fn push(&mut self, start: u64, page: Option<Page>, replaces: bool) {
        if replaces {
            self.replaced_bytes += PAGE as u64;
        }
        if self.list.last().is_none_or(|&(last, _)| last / NODE_SPAN != start / NODE_SPAN) {
            self.replaced_bytes += NODE_BYTES;
        }
        self.list.push((start, page));
    }

    /// Returns the updates in address order, and how many bytes of the old copy they replace.
    fn finish(mut self) -> (Vec<(u64, Option<Page>)>, u64) {
        self.drop_before(u64::MAX);
        (self.list, self.replaced_bytes)
    }
}
