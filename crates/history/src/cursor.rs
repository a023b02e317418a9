//! Reads any history at any position, and searches it in both directions.

use std::ops::Range;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_decode::isa::Isa;
use etmdb_decode::{BlockCache, Exit, Run, Segment};
use etmdb_image::AddressSpace;

use super::call_tree::{Frame, FrameId, FrameKind, Stack};
use super::run_table::{RunTable, Step};
use super::slice::Slice;
use super::window::{Window, WindowRun, WindowView};
use super::{History, Position};

/// Which way to move through a history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Towards the end.
    Forward,
    /// Towards the start.
    Backward,
}

/// An instruction that ran.
#[derive(Clone, Debug)]
pub struct Instruction {
    /// Its address.
    pub address: Address,
    /// Its instruction set.
    pub isa: Isa,
    /// The code as it was then.
    pub space: Arc<AddressSpace>,
}

/// A run of instructions, as [`Cursor::runs_in`] passes it on.
pub struct Visit<'a> {
    /// The position of the run's first instruction.
    pub position: Position,
    /// The run. If its last instruction was not taken, its exit is [`Exit::Fall`].
    pub run: Run,
    /// The code as it was then.
    pub space: &'a Arc<AddressSpace>,
    /// How many frames are outside it, of those that the trace shows.
    pub depth: u64,
}

/// Some of a history, with no gap in it and one version of the code.
pub struct Path<'a> {
    /// The steps that cover it, of which there is at least one.
    pub steps: &'a [Step],
    /// The runs that steps can name.
    pub runs: &'a [Run],
    /// A number that changes when the indexes of `runs` come to mean other runs.
    pub numbering: u64,
    /// How many instructions of the first step come before the path.
    pub skip: u32,
    /// The position at which the path ends, which may be inside the last step.
    pub end: Position,
    /// The code as it was then.
    pub space: &'a Arc<AddressSpace>,
}

/// Reads instructions and call stacks from histories. It keeps the last few windows decoded, so moving costs little.
pub struct Cursor {
    blocks: BlockCache,
    table: RunTable,
    /// The decoded segments, with the most recently used last.
    windows: Vec<(Option<Arc<Segment>>, Window)>,
    /// How many of those are kept.
    most_windows: usize,
}

impl Default for Cursor {
    fn default() -> Self {
        Self { blocks: BlockCache::default(), table: RunTable::default(), windows: Vec::new(), most_windows: 4 }
    }
}

impl Cursor {
    /// Makes room for reading so many threads by turns.
    pub fn allow_threads(&mut self, threads: usize) {
        self.most_windows = self.most_windows.max(threads.min(32) + 1);
    }

    /// Returns the slice's window, and the offset in it of the slice's first instruction.
    fn window(&mut self, slice: &Slice) -> (WindowView<'_>, u64) {
        let segment = slice.segment();
        let cached =
            self.windows.iter().position(|(key, _)| key.as_ref().zip(segment).is_some_and(|(a, b)| Arc::ptr_eq(a, b)));
        let window = match cached {
            Some(index) => self.windows.remove(index),
            None => {
                if self.table.trim() {
                    self.windows.clear();
                }
                // A window can take megabytes, which cost more to get from the system than to fill.
                let is_full = self.windows.len() == self.most_windows;
                let mut window = if is_full { self.windows.remove(0).1 } else { Window::default() };
                window.decode(&slice.origin, &mut self.blocks, &mut self.table);
                (segment.cloned(), window)
            }
        };
        let index = self.windows.len();
        self.windows.push(window);
        (WindowView { window: &self.windows[index].1, table: &self.table }, slice.origin.skipped())
    }

    /// Returns the instruction that ran at a position. The end has none.
    pub fn instruction(&mut self, history: &History, position: Position) -> Option<Instruction> {
        let slice = history.slice_at(position)?;
        let (window, start) = self.window(slice);
        let offset = start + (position - slice.first);
        let entry = window.runs(offset..offset + 1).next()?;
        Some(Instruction {
            address: entry.run.address_at(&slice.space, offset - entry.offset),
            isa: entry.run.isa,
            space: slice.space.clone(),
        })
    }

    /// Returns the pc at a position, if that is known.
    pub fn pc(&mut self, history: &History, position: Position) -> Option<Address> {
        if position == history.end() {
            return history.end_pc();
        }
        self.instruction(history, position).map(|instruction| instruction.address)
    }

    /// Returns the instruction set at a position, if that is known.
    pub fn isa(&mut self, history: &History, position: Position) -> Option<Isa> {
        if position == history.end() {
            return history.end_isa();
        }
        self.instruction(history, position).map(|instruction| instruction.isa)
    }

    /// Returns the path from a position on, as far as is decoded with it. This is the cheapest way to read a history.
    pub fn path_from<'a>(&'a mut self, history: &'a History, position: Position) -> Option<Path<'a>> {
        let slice = history.slice_at(position)?;
        let (window, start) = self.window(slice);
        let offset = start + (position - slice.first);
        let runs = Some(window.runs(offset..start + slice.count)).filter(|runs| !runs.steps.is_empty())?;
        Some(Path {
            steps: runs.steps,
            runs: &window.table.runs,
            numbering: window.table.numbering,
            skip: (offset - runs.offsets.start) as u32,
            end: slice.end().min(position + (runs.offsets.end - offset)),
            space: &slice.space,
        })
    }

    /// Visits the runs of these positions in order. The first and the last are cut to fit.
    pub fn runs_in<E>(
        &mut self,
        history: &History,
        positions: Range<Position>,
        mut each: impl FnMut(Visit<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let slices = history.slices.range(history.slice_index(positions.start)..);
        for slice in slices.take_while(|slice| slice.first < positions.end) {
            let (window, start) = self.window(slice);
            let offset = |position: Position| start + (position.clamp(slice.first, slice.end()) - slice.first);
            let (from, to) = (offset(positions.start), offset(positions.end));
            let (inner, top) = open_calls(slice, window, start, from - start);
            let mut depth = history.calls.depth(top) + inner.len() as u64;
            let mut stack_changes = slice.stack_changes.iter().skip_while(|(at, _)| start + at <= from).peekable();
            for entry in window.runs(from..to) {
                let (first, end) = (entry.offset.max(from), entry.end().min(to));
                let address = |offset| entry.run.address_at(&slice.space, offset - entry.offset);
                let exit = if entry.taken && end == entry.end() { entry.run.exit } else { Exit::Fall };
                let run =
                    Run { start: address(first), end: address(end), count: (end - first) as u32, exit, ..*entry.run };
                each(Visit { position: slice.first + (first - start), run, space: &slice.space, depth })?;

                depth = (depth + u64::from(exit == Exit::Call)).saturating_sub(u64::from(exit == Exit::Return));
                while let Some(&(_, top)) = stack_changes.next_if(|(at, _)| start + at <= end) {
                    depth = history.calls.depth(top);
                }
            }
        }
        Ok(())
    }

    /// Returns the call stack at a position. At the end it may not be known.
    pub fn stack(&mut self, history: &History, position: Position) -> Option<Stack> {
        self.inner_stack(history, position, usize::MAX)
    }

    /// Returns at most `limit` frames of the call stack, for a cost that does not grow with its depth.
    pub fn inner_stack(&mut self, history: &History, position: Position, limit: usize) -> Option<Stack> {
        let (inner, top) = self.calls_at(history, position)?;
        let frame = |(_, run): (_, Run)| Frame {
            kind: FrameKind::Call(run.end),
            isa: run.isa,
            id: None,
            returns: true,
            is_vector: false,
        };
        Some(history.calls.stack(inner.into_iter().map(frame).collect(), top, limit))
    }

    /// Returns how the innermost frame was entered.
    pub fn innermost(&mut self, history: &History, position: Position) -> Option<FrameKind> {
        Some(self.inner_stack(history, position, 1)?.frames.first()?.kind)
    }

    /// Returns how many frames the stack has.
    pub fn depth(&mut self, history: &History, position: Position) -> Option<u64> {
        self.calls_at(history, position).map(|(inner, top)| inner.len() as u64 + history.calls.depth(top))
    }

    /// Returns the position of the call that made the innermost frame, if a call did and the history has it.
    pub fn call_of(&mut self, history: &History, position: Position) -> Option<Position> {
        let (inner, top) = self.calls_at(history, position)?;
        if let Some(&(call, _)) = inner.first() {
            return Some(call);
        }
        let slice = history.slices.get(history.slices.partition_point(|slice| slice.next_frame <= top))?;
        let &(offset, _) =
            slice.stack_changes.iter().find(|&&(at, id)| id == top && (1..=slice.count).contains(&at))?;
        // A frame may also be met first by returning into it.
        let (call, kind) = (slice.first + offset - 1, self.innermost(history, position)?);
        let run = self.runs_in(history, call..call + 1, |visit| Err(visit.run)).err()?;
        (run.exit == Exit::Call && kind == FrameKind::Call(run.end)).then_some(call)
    }

    /// Returns [`open_calls`] at a position.
    fn calls_at(&mut self, history: &History, position: Position) -> Option<(Vec<(Position, Run)>, FrameId)> {
        if position >= history.end() || history.slices.is_empty() {
            return Some((Vec::new(), history.end_frame()?));
        }
        let slice = &history.slices[history.slice_index(position)];
        let (window, start) = self.window(slice);
        Some(open_calls(slice, window, start, position - slice.first))
    }

    /// Returns the first or the last of some positions whose pc is one of `addresses`, which are sorted.
    pub fn find(
        &mut self,
        history: &History,
        positions: Range<Position>,
        direction: Direction,
        addresses: &[Address],
    ) -> Option<Position> {
        if addresses.is_empty() || positions.is_empty() {
            return None;
        }
        // A search does not look at the position that it starts from.
        let (mut at, last) = match direction {
            Direction::Forward => (positions.start - 1, positions.end - 1),
            Direction::Backward => (positions.end, positions.start),
        };
        while if direction == Direction::Forward { at < last } else { at > last } {
            match self.search(history, at, direction, addresses) {
                Ok(hit) => return Some(hit).filter(|hit| positions.contains(hit)),
                Err(searched) => at = searched,
            }
        }
        None
    }

    /// Searches one slice for the nearest position beyond `from` whose pc is one of `addresses`, which are sorted.
    ///
    /// Returns the hit, or else the position up to which there is none. Call again from there until the history ends:
    /// the caller can then be interrupted.
    pub fn search(
        &mut self,
        history: &History,
        from: Position,
        direction: Direction,
        addresses: &[Address],
    ) -> Result<Position, Position> {
        let next = if direction == Direction::Forward { from + 1 } else { from - 1 };
        if next >= history.end() {
            let hit = history.end_pc().is_some_and(|pc| addresses.contains(&pc));
            return if hit { Ok(history.last()) } else { Err(history.last()) };
        }
        let slice = &history.slices[history.slice_index(next)];
        let searched = if direction == Direction::Forward { slice.end() - 1 } else { slice.first };
        if !slice.code.contains_any(addresses) {
            return Err(searched);
        }
        let (window, start) = self.window(slice);
        let offset = start + (next - slice.first);
        let hits = |WindowRun { offset, run, .. }: WindowRun<'_>| {
            let run = *run;
            let inside = &addresses[addresses.partition_point(|&address| address < run.start)..];
            let inside = &inside[..inside.partition_point(|&address| address < run.end)];
            inside.iter().filter_map(move |&address| Some(offset + u64::from(run.index_of(&slice.space, address)?)))
        };
        let hit = match direction {
            Direction::Forward => window.runs(offset..start + slice.count).flat_map(hits).find(|&hit| hit >= offset),
            Direction::Backward => window.runs(start..offset + 1).flat_map(hits).rfind(|&hit| hit <= offset),
        };
        hit.map(|hit| slice.first + (hit - start)).filter(|&hit| hit < slice.end()).ok_or(searched)
    }
}

/// Returns the calls that are open after `offset` instructions of a slice and that return within it, innermost first
/// and each with the run that it ends. Also returns the stack below them.
fn open_calls(slice: &Slice, window: WindowView<'_>, start: u64, offset: u64) -> (Vec<(Position, Run)>, FrameId) {
    let stack_changes = &slice.stack_changes[..slice.stack_changes.partition_point(|&(at, _)| at <= offset)];
    let (since, top) = stack_changes.last().copied().unwrap_or((0, slice.entry));
    // Since that mark every return has matched a call, so it is enough to count backwards.
    let ended = window.runs(start + since..start + offset).rev().skip_while(|entry| entry.end() > start + offset);
    let mut frames = Vec::new();
    let mut returns = 0_usize;
    for entry in ended {
        if entry.exits_by(Exit::Return) {
            returns += 1;
        } else if entry.exits_by(Exit::Call) {
            match returns.checked_sub(1) {
                Some(fewer) => returns = fewer,
                None => frames.push((slice.first + (entry.end() - start) - 1, *entry.run)),
            }
        }
    }
    (frames, top)
}
