//! A segment decoded again, so that its instructions can be visited in any order.

use std::ops::Range;

use etmdb_decode::{BlockCache, Event, Exit, Observer, Run};

use super::slice::{Origin, Slice};

/// A run of instructions, with its place in a window.
#[derive(Clone, Copy)]
pub struct WindowRun {
    /// How many of the window's instructions come before it.
    pub(super) offset: u64,
    /// The instructions.
    pub run: Run,
    /// Whether the last of them, if it is a branch, was taken.
    pub taken: bool,
}

impl WindowRun {
    pub(super) fn end(&self) -> u64 {
        self.offset + u64::from(self.run.count)
    }

    pub(super) fn exits_by(&self, exit: Exit) -> bool {
        self.taken && self.run.exit == exit
    }
}

/// All the runs of one segment.
#[derive(Default)]
pub(super) struct Window(Vec<WindowRun>);

impl Window {
    /// Replaces its runs with those of an origin.
    pub fn decode(&mut self, origin: &Origin, blocks: &mut BlockCache) {
        self.0.clear();
        match origin {
            Origin::Trace(segment, _) => segment.decode(blocks, self),
            Origin::Emulated(run) => self.run(run, false),
        }
    }

    /// Returns the runs of a slice of this window, and the offset at which the slice starts.
    pub fn of(&self, slice: &Slice) -> (&[WindowRun], u64) {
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
        self.0.push(WindowRun { offset: self.0.last().map_or(0, WindowRun::end), run: *run, taken });
    }

    fn event(&mut self, _: Event) {}
}
