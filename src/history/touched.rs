//! Collects the code that a slice runs. A block that has been met before costs one load.

use std::ops::Range;

use super::code_set::CodeSet;
use crate::decode::{BlockId, Run};
use crate::image::Address;

#[derive(Default)]
pub(super) struct Touched {
    /// By block.
    is_marked: Vec<bool>,
    marked: Marked,
}

#[derive(Default)]
struct Marked {
    ranges: Vec<Range<Address>>,
    blocks: Vec<BlockId>,
}

impl Touched {
    pub fn add_run(&mut self, run: &Run) {
        self.marked.add_run(run);
    }

    /// A function that adds one of these blocks.
    #[inline(always)]
    pub fn marker<'a>(&'a mut self, runs: &'a [Run]) -> impl FnMut(BlockId) {
        if self.is_marked.len() < runs.len() {
            self.is_marked.resize(2 * runs.len(), false);
        }
        let (is_marked, marked) = (&mut self.is_marked[..runs.len()], &mut self.marked);
        move |id| {
            if !is_marked[id.0 as usize] {
                is_marked[id.0 as usize] = true;
                marked.add_block(id, runs);
            }
        }
    }

    /// Leaves this empty.
    pub fn take(&mut self) -> CodeSet {
        self.marked.blocks.drain(..).for_each(|id| self.is_marked[id.0 as usize] = false);
        CodeSet::new(&mut self.marked.ranges)
    }
}

impl Marked {
    #[inline]
    fn add_run(&mut self, run: &Run) {
        self.ranges.push(run.start..run.end);
    }

    #[cold]
    #[inline(never)]
    fn add_block(&mut self, id: BlockId, runs: &[Run]) {
        let run = &runs[id.0 as usize];
        self.blocks.push(id);
        match self.ranges.last_mut() {
            Some(last) if last.end == run.start => last.end = run.end,
            _ => self.add_run(run),
        }
    }
}
