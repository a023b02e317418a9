//! A segment decoded again, so that its instructions can be visited in any order.

use std::ops::Range;

use etmdb_decode::{BlockCache, Exit, Run};

use super::run_table::{RunTable, Step};
use super::slice::Origin;

/// How many steps lie between two entries of [`Window::offsets`].
const STRIDE: usize = 16;

/// A run of instructions, with its place in a window.
#[derive(Clone, Copy)]
pub(super) struct WindowRun<'a> {
    /// How many of the window's instructions come before it.
    pub offset: u64,
    pub run: &'a Run,
    /// Whether its last instruction, if that is a branch, was taken.
    pub taken: bool,
}

impl WindowRun<'_> {
    pub fn end(&self) -> u64 {
        self.offset + u64::from(self.run.count)
    }

    pub fn exits_by(&self, exit: Exit) -> bool {
        self.taken && self.run.exit == exit
    }
}

/// All the steps of one segment.
#[derive(Default)]
pub(super) struct Window {
    steps: Vec<Step>,
    /// How many instructions come before every [`STRIDE`]th step.
    offsets: Vec<u64>,
    instructions: u64,
}

impl Window {
    /// Replaces its steps with those of an origin.
    pub fn decode(&mut self, origin: &Origin, blocks: &mut BlockCache, table: &mut RunTable) {
        self.steps.clear();
        origin.decode(blocks, &mut table.recorder(&mut self.steps));
        self.offsets.clear();
        self.instructions = 0;
        for steps in self.steps.chunks(STRIDE) {
            self.offsets.push(self.instructions);
            self.instructions += steps.iter().map(|step| u64::from(table.runs[step.run()].count)).sum::<u64>();
        }
    }
}

/// A window, with the table of the runs that its steps name.
#[derive(Clone, Copy)]
pub(super) struct WindowView<'a> {
    pub window: &'a Window,
    pub table: &'a RunTable,
}

impl<'a> WindowView<'a> {
    /// Returns the runs that have any of the instructions at these offsets.
    pub fn runs(self, offsets: Range<u64>) -> Runs<'a> {
        let (steps, table, end) = (&self.window.steps, &self.table.runs[..], offsets.end.min(self.window.instructions));
        if offsets.start >= end {
            return Runs { steps: &[], table, offsets: end..end };
        }
        let ((first, from), (last, to)) = (self.find(offsets.start), self.find(end - 1));
        Runs { steps: &steps[first..=last], table, offsets: from.start..to.end }
    }

    /// Returns the index of the step that has an instruction of the window, and the offsets of all that step's.
    fn find(self, offset: u64) -> (usize, Range<u64>) {
        let stride = self.window.offsets.partition_point(|&start| start <= offset) - 1;
        let (mut index, mut start) = (stride * STRIDE, self.window.offsets[stride]);
        loop {
            let end = start + u64::from(self.table.runs[self.window.steps[index].run()].count);
            if end > offset {
                return (index, start..end);
            }
            (index, start) = (index + 1, end);
        }
    }
}

/// Consecutive runs of a window.
pub(super) struct Runs<'a> {
    pub steps: &'a [Step],
    table: &'a [Run],
    /// The offsets of all their instructions.
    pub offsets: Range<u64>,
}

impl<'a> Iterator for Runs<'a> {
    type Item = WindowRun<'a>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let step = self.steps.split_off_first()?;
        let entry = WindowRun { offset: self.offsets.start, run: &self.table[step.run()], taken: step.is_taken() };
        self.offsets.start = entry.end();
        Some(entry)
    }
}

impl DoubleEndedIterator for Runs<'_> {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        let step = self.steps.split_off_last()?;
        let run = &self.table[step.run()];
        self.offsets.end -= u64::from(run.count);
        Some(WindowRun { offset: self.offsets.end, run, taken: step.is_taken() })
    }
}
