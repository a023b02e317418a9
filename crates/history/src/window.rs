//! A segment decoded again, so that its instructions can be visited in any order, or its timestamps listed.

use std::ops::Range;
use std::sync::Arc;

use etmdb_decode::{Blocks, Event, Exit, Observer, Run, Segment};

use super::index::{Origin, Slice};
use super::{History, Position};

#[derive(Clone, Copy)]
pub(super) struct Entry {
    /// How many of the window's instructions come before it.
    pub offset: u64,
    pub run: Run,
    pub taken: bool,
}

impl Entry {
    pub fn end(&self) -> u64 {
        self.offset + u64::from(self.run.count)
    }

    pub fn exits_by(&self, exit: Exit) -> bool {
        self.taken && self.run.exit == exit
    }
}

#[derive(Default)]
pub(super) struct Window(Vec<Entry>);

impl Window {
    pub fn decode(origin: &Origin, blocks: &mut Blocks) -> Self {
        let mut window = Self::default();
        match origin {
            Origin::Trace(segment, _) => segment.decode(blocks, &mut window),
            Origin::Emulated(run) => window.run(run, false),
        }
        window
    }

    /// The runs of a slice of this window, and the offset at which the slice starts.
    pub fn of(&self, slice: &Slice) -> (&[Entry], u64) {
        let start = if let Origin::Trace(_, skip) = slice.origin { skip } else { 0 };
        (&self.0[self.covering(start..start + slice.count)], start)
    }

    fn covering(&self, offsets: Range<u64>) -> Range<usize> {
        self.0.partition_point(|entry| entry.end() <= offsets.start)
            ..self.0.partition_point(|entry| entry.offset < offsets.end)
    }
}

impl Observer for Window {
    #[inline]
    fn run(&mut self, run: &Run, taken: bool) {
        self.0.push(Entry { offset: self.0.last().map_or(0, Entry::end), run: *run, taken });
    }

    fn event(&mut self, _: Event) {}
}

/// A segment's timestamps, each with the number of instructions before it.
#[derive(Default)]
struct Stamps {
    instructions: u64,
    found: Vec<(u64, u64)>,
}

impl Observer for Stamps {
    fn run(&mut self, run: &Run, _taken: bool) {
        self.instructions += u64::from(run.count);
    }

    fn event(&mut self, event: Event) {
        // A tracer that has no clock reports zero.
        if let Event::Timestamp(time @ 1..) = event {
            self.found.push((self.instructions, time));
        }
    }
}

impl History {
    /// The timestamps of the slices that hold these positions, in trace order, each by the position just after it.
    /// The index keeps only a few of them.
    pub fn timestamps(&self, positions: Range<Position>) -> Vec<(Position, u64)> {
        let (mut blocks, mut all) = (Blocks::default(), Vec::new());
        let (mut decoded, mut stamps): (Option<&Arc<Segment>>, _) = (None, Stamps::default());
        let slices = self.slices.range(self.slice_index(positions.start)..);
        for slice in slices.take_while(|slice| self.is_timed() && slice.first < positions.end) {
            let Origin::Trace(segment, skip) = &slice.origin else { continue };
            if decoded.replace(segment).is_none_or(|last| !Arc::ptr_eq(last, segment)) {
                stamps = Stamps::default();
                segment.decode(&mut blocks, &mut stamps);
            }
            // Of several at an edge of the slice, all but the nearest may be another thread's.
            let before = |offset: u64| stamps.found.partition_point(|&(at, _)| at < offset);
            let (start, end) = (*skip, skip + slice.count);
            let first = before(start + 1).saturating_sub(1).max(before(start));
            let last = (before(end) + 1).min(before(end + 1));
            all.extend(stamps.found[first..last].iter().map(|&(at, time)| (slice.first + (at - start), time)));
        }
        all
    }
}
