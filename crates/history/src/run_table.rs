//! Numbers the different runs, so that each execution of one takes four bytes.

use etmdb_decode::{Event, Observer, Run, Walk};
use rustc_hash::FxHashMap;

/// How many different runs are numbered before the numbering starts again. They take about 50 MiB.
const MOST_RUNS: usize = 1 << 19;
const NOT_NUMBERED: u32 = u32::MAX;

/// One execution of a run: twice the run's number, plus one if its last instruction branched.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Step(u32);

impl Step {
    #[inline]
    fn new(run: u32, is_taken: bool) -> Self {
        Self(2 * run + u32::from(is_taken))
    }

    /// Returns the number of its run, which is an index into [`Path::runs`](crate::Path::runs).
    #[inline]
    pub fn run(self) -> usize {
        self.0 as usize / 2
    }

    /// Whether the last instruction of the run branched.
    #[inline]
    pub fn is_taken(self) -> bool {
        self.0 % 2 == 1
    }
}

/// The runs that a cursor has met.
#[derive(Default)]
pub(super) struct RunTable {
    /// The runs, by their numbers.
    pub runs: Vec<Run>,
    /// How many times the numbering has started again.
    pub numbering: u64,
    numbers: FxHashMap<Run, u32>,
    /// The number of each of the decoder's blocks, which saves a look into `numbers`.
    block_numbers: Vec<u32>,
    /// The generation of those blocks.
    block_generation: u64,
}

impl RunTable {
    /// Empties a table that has grown too large. Returns true if it has, after which older steps mean nothing.
    pub fn trim(&mut self) -> bool {
        let is_full = self.runs.len() > MOST_RUNS;
        if is_full {
            *self = Self { numbering: self.numbering + 1, ..Self::default() };
        }
        is_full
    }

    /// Returns an observer that adds what the decoder reports to `steps`.
    pub fn recorder<'a>(&'a mut self, steps: &'a mut Vec<Step>) -> impl Observer + 'a {
        Recorder { table: self, steps }
    }

    #[cold]
    fn number(&mut self, run: &Run) -> u32 {
        *self.numbers.entry(*run).or_insert_with(|| {
            self.runs.push(*run);
            self.runs.len() as u32 - 1
        })
    }
}

struct Recorder<'a> {
    table: &'a mut RunTable,
    steps: &'a mut Vec<Step>,
}

impl Observer for Recorder<'_> {
    fn run(&mut self, run: &Run, taken: bool) {
        self.steps.push(Step::new(self.table.number(run), taken));
    }

    #[inline(always)]
    fn walk(&mut self, walk: &mut Walk<'_, '_>) {
        let (table, runs) = (&mut *self.table, walk.runs());
        if table.block_generation != walk.generation() {
            table.block_generation = walk.generation();
            table.block_numbers.clear();
        }
        table.block_numbers.resize(runs.len(), NOT_NUMBERED);
        loop {
            for step in &mut *walk {
                let block = step.block.0 as usize;
                if table.block_numbers[block] == NOT_NUMBERED {
                    table.block_numbers[block] = table.number(&runs[block]);
                }
                self.steps.push(Step::new(table.block_numbers[block], step.taken));
            }
            walk.tally = walk.tally.without_calls();
            if walk.hop().is_none() {
                return;
            }
        }
    }

    fn event(&mut self, _: Event) {}
}
