//! Reads any history at any position, and searches it in both directions.

use std::ops::Range;
use std::sync::Arc;

use super::calls::{Frame, FrameKind};
use super::index::{Origin, Slice};
use super::window::{Entry, Window};
use super::{History, Position};
use crate::decode::isa::a64;
use crate::decode::{Blocks, Exit, Run, Segment};
use crate::image::{Address, AddressSpace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

#[derive(Clone, Debug)]
pub struct Instruction {
    pub address: Address,
    /// What it did to the flow of control. A branch that was not taken is [`Exit::Fall`].
    pub exit: Exit,
    pub space: Arc<AddressSpace>,
}

/// Keeps the last few windows decoded, so that moving about costs little.
#[derive(Default)]
pub struct Cursor {
    blocks: Blocks,
    /// The most recently used last.
    windows: Vec<(Option<Arc<Segment>>, Window)>,
}

impl Cursor {
    const WINDOWS: usize = 4;

    /// The slice's runs, and the offset in them of its first instruction.
    fn runs(&mut self, slice: &Slice) -> (&[Entry], u64) {
        let segment = if let Origin::Trace(segment, _) = &slice.origin { Some(segment) } else { None };
        let cached =
            self.windows.iter().position(|(key, _)| key.as_ref().zip(segment).is_some_and(|(a, b)| Arc::ptr_eq(a, b)));
        let window = match cached {
            Some(index) => self.windows.remove(index),
            None => (segment.cloned(), Window::decode(&slice.origin, &mut self.blocks)),
        };
        if self.windows.len() == Self::WINDOWS {
            self.windows.remove(0);
        }
        let index = self.windows.len();
        self.windows.push(window);
        self.windows[index].1.of(slice)
    }

    /// The instruction that ran at a position. The end has none.
    pub fn instruction(&mut self, history: &History, position: Position) -> Option<Instruction> {
        let slice =
            history.slices.get(history.slice_index(position)).filter(|s| (s.first..s.end()).contains(&position))?;
        let (runs, start) = self.runs(slice);
        let offset = start + (position - slice.first);
        let entry = runs.get(runs.partition_point(|entry| entry.end() <= offset))?;
        Some(Instruction {
            address: entry.run.start + (offset - entry.offset) * a64::INSTRUCTION_SIZE,
            exit: if entry.taken && offset + 1 == entry.end() { entry.run.exit } else { Exit::Fall },
            space: slice.space.clone(),
        })
    }

    pub fn pc(&mut self, history: &History, position: Position) -> Option<Address> {
        if position == history.end() {
            return history.end_pc();
        }
        self.instruction(history, position).map(|instruction| instruction.address)
    }

    /// Visits the runs of these positions in order, each with its first position and its code. The first and the last
    /// are cut to fit, and a run whose last instruction was not taken has the exit [`Exit::Fall`].
    pub fn runs_in<E>(
        &mut self,
        history: &History,
        positions: Range<Position>,
        mut each: impl FnMut(Position, &Run, &Arc<AddressSpace>) -> Result<(), E>,
    ) -> Result<(), E> {
        let slices = history.slices.range(history.slice_index(positions.start)..);
        for slice in slices.take_while(|slice| slice.first < positions.end) {
            let (runs, start) = self.runs(slice);
            let offset = |position: Position| start + (position.clamp(slice.first, slice.end()) - slice.first);
            let (from, to) = (offset(positions.start), offset(positions.end));
            let runs = &runs[runs.partition_point(|entry| entry.end() <= from)..];
            for entry in runs.iter().take_while(|entry| entry.offset.max(from) < to) {
                let (first, end) = (entry.offset.max(from), entry.end().min(to));
                let address = |offset| entry.run.start + (offset - entry.offset) * a64::INSTRUCTION_SIZE;
                let exit = if entry.taken && end == entry.end() { entry.run.exit } else { Exit::Fall };
                let run =
                    Run { start: address(first), end: address(end), count: (end - first) as u32, exit, ..entry.run };
                each(slice.first + (first - start), &run, &slice.space)?;
            }
        }
        Ok(())
    }

    /// The call stack at a position, innermost first, as far out as it is known.
    pub fn stack(&mut self, history: &History, position: Position) -> Vec<Frame> {
        let Some(slice) = history.slices.get(history.slice_index(position)).filter(|_| position < history.end()) else {
            return history.end_stack().map(|top| history.calls.stack(top).collect()).unwrap_or_default();
        };
        let offset = position - slice.first;
        let (since, top) = slice.marks[..slice.marks.partition_point(|&(at, _)| at <= offset)]
            .last()
            .copied()
            .unwrap_or((0, slice.entry));

        // Since that mark, every return has matched a call, so the calls still open are found by counting backwards.
        let (runs, start) = self.runs(slice);
        let done = |offset| runs.partition_point(|entry| entry.end() <= start + offset);
        let mut frames = Vec::new();
        let mut returns = 0_usize;
        for entry in runs[done(since)..done(offset)].iter().rev() {
            if entry.exits_by(Exit::Return) {
                returns += 1;
            } else if entry.exits_by(Exit::Call) {
                match returns.checked_sub(1) {
                    Some(fewer) => returns = fewer,
                    None => frames.push(Frame { kind: FrameKind::Call(entry.run.end), id: None }),
                }
            }
        }
        frames.extend(history.calls.stack(top));
        frames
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
        let (runs, start) = self.runs(slice);
        let offset = start + (next - slice.first);
        let here = runs.partition_point(|entry| entry.end() <= offset);
        let hits = |entry: &Entry| {
            let inside = &addresses[addresses.partition_point(|&address| address < entry.run.start)..];
            let inside = &inside[..inside.partition_point(|&address| address < entry.run.end)];
            let (first, run_start) = (entry.offset, entry.run.start);
            let distances = inside.iter().map(move |&address| address - run_start);
            distances
                .filter(|bytes| bytes % a64::INSTRUCTION_SIZE == 0)
                .map(move |bytes| first + bytes / a64::INSTRUCTION_SIZE)
        };
        let hit = match direction {
            Direction::Forward => runs[here..].iter().flat_map(hits).find(|&hit| hit >= offset),
            Direction::Backward => runs[..=here].iter().flat_map(hits).rfind(|&hit| hit <= offset),
        };
        hit.map(|hit| slice.first + (hit - start)).filter(|&hit| hit < slice.end()).ok_or(searched)
    }
}
