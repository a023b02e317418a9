//! One thread's history: slices of trace in order, with their numbers, call stacks and gaps.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_decode::isa::Isa;
use etmdb_decode::{Chunk, Exception, ExceptionKind, Exit, Gap, Place, Run, TraceId};
use etmdb_image::AddressSpace;

use super::call_tree::{self, CallTree, FrameId};
use super::code_set::CodeSet;
use super::slice::{Origin, Slice};
use super::summary::{SliceSummary, StackEvent};
use super::{Position, timestamps};

/// The end of a history as it once was, with what is needed to drop all before it.
#[derive(Clone)]
pub(super) struct DropPoint {
    position: Position,
    /// The stack there, the stack where the last instruction led, and those that the thread may come back to.
    stacks: Vec<FrameId>,
    /// The first frame that is made afterwards.
    next_frame: FrameId,
}

/// The instructions that one thread ran, with their call stacks, gaps and times.
pub struct History {
    pub(super) slices: VecDeque<Slice>,
    pub(super) calls: CallTree,
    end: Position,
    /// The causes of a gap after the last instruction.
    open_gap: Vec<Gap>,
    /// Where the last instruction led, and the stack there.
    next: Option<(Place, FrameId)>,
    /// Where the thread is, if the process or a core has said.
    stop: Option<Address>,
    /// The instructions of transactions that failed, in order.
    rolled_back: Vec<Range<Position>>,
    has_a64: bool,
    /// Timestamps: the instructions from each position on ran at that time or later.
    times: Vec<(Position, u64)>,
    /// The period of the trace that is being added.
    pub(super) period: Range<u64>,
    /// The periods in which trace was lost, each with the position after its gap, in order.
    pub(super) losses: Vec<(Position, Range<u64>)>,
}

impl History {
    pub(super) fn starting_at(first: Position) -> Self {
        Self {
            slices: VecDeque::new(),
            calls: CallTree::new(),
            end: first,
            open_gap: Vec::new(),
            next: None,
            stop: None,
            rolled_back: Vec::new(),
            has_a64: false,
            times: Vec::new(),
            period: 0..0,
            losses: Vec::new(),
        }
    }

    /// Returns the position of the oldest instruction that is kept.
    pub fn first(&self) -> Position {
        self.slices.front().map_or(self.end, |slice| slice.first)
    }

    /// Returns the position after the last instruction.
    pub fn end(&self) -> Position {
        self.end
    }

    /// Returns how many instructions are kept.
    pub fn instructions(&self) -> u64 {
        self.end - self.first()
    }

    /// Returns the pc at [`Self::end`].
    pub fn end_pc(&self) -> Option<Address> {
        self.stop.or(self.next.map(|(place, _)| place.address))
    }

    /// Returns the instruction set at [`Self::end`], if the trace leads there.
    pub(super) fn end_isa(&self) -> Option<Isa> {
        let (next, _) = self.next?;
        self.stop.is_none_or(|pc| call_tree::stopped_before(next, pc)).then_some(next.isa)
    }

    /// Whether the thread ran in AArch32 alone.
    pub fn is_aarch32(&self) -> bool {
        !self.has_a64 && !self.slices.is_empty()
    }

    /// Returns the last position at which the pc is known.
    pub fn last(&self) -> Position {
        if self.end_pc().is_some() { self.end } else { (self.end - 1).max(self.first()) }
    }

    /// Whether the stack at [`Self::end`] is known. It is not if the thread got there unseen, as it does when the
    /// kernel starts a handler.
    pub fn has_end_stack(&self) -> bool {
        self.end_frame().is_some()
    }

    pub(super) fn end_frame(&self) -> Option<FrameId> {
        let (next, top) = self.next?;
        let is_there = |pc: Address| self.open_gap.is_empty() && call_tree::stopped_before(next, pc);
        self.stop.is_none_or(is_there).then_some(top)
    }

    /// Returns the chunks that its instructions came from, each with its source.
    pub fn chunks(&self) -> Vec<(&Chunk, TraceId)> {
        let segments = self.slices.iter().filter_map(Slice::segment);
        let mut seen = std::collections::HashSet::new();
        let distinct = segments.filter(|segment| seen.insert((Arc::as_ptr(&segment.chunk), segment.source)));
        distinct.map(|segment| (&*segment.chunk, segment.source)).collect()
    }

    /// Returns what was lost before the first instruction. With no instructions, this is why there are none.
    pub fn lost_before(&self) -> &[Gap] {
        self.slices.front().map_or(&self.open_gap, |slice| &slice.gap)
    }

    /// Returns what was lost after the last position.
    pub fn lost_after(&self) -> &[Gap] {
        if self.stop.is_none() && !self.slices.is_empty() { &self.open_gap } else { &[] }
    }

    /// Returns the gaps between two positions, each by the position just after it.
    pub fn gaps_between(&self, from: Position, to: Position) -> impl DoubleEndedIterator<Item = (Position, &[Gap])> {
        let index = |position| self.slices.partition_point(|slice| slice.first <= position);
        let inner = self.slices.range(index(from.max(self.first()))..index(to.max(from).max(self.first())));
        let at_end = self.stop.is_some() && !self.slices.is_empty() && from < self.end && self.end <= to;
        let gaps =
            inner.map(|slice| (slice.first, &slice.gap[..])).chain(at_end.then_some((self.end, &self.open_gap[..])));
        gaps.filter(|(_, causes)| !causes.is_empty())
    }

    /// Returns every gap, each with the position just after it.
    pub fn gaps(&self) -> impl Iterator<Item = (Position, &[Gap])> {
        self.gaps_between(self.first(), self.end)
    }

    /// Returns the causes of the gap just before a position, which may be the first or the end.
    pub fn gap_before(&self, position: Position) -> &[Gap] {
        match self.slices.get(self.slice_index(position)) {
            _ if position == self.end => &self.open_gap,
            Some(slice) if slice.first == position => &slice.gap,
            _ => &[],
        }
    }

    /// Whether the instruction at a position ran in a transaction that failed, and so left no effect.
    pub fn is_rolled_back(&self, position: Position) -> bool {
        let index = self.rolled_back.partition_point(|range| range.end <= position);
        self.rolled_back.get(index).is_some_and(|range| range.contains(&position))
    }

    /// Returns whether the trace had timestamps.
    pub fn is_timed(&self) -> bool {
        !self.times.is_empty()
    }

    /// Returns the last timestamp before a position.
    pub fn time_at(&self, position: Position) -> u64 {
        self.times[..self.times.partition_point(|&(at, _)| at <= position)].last().map_or(0, |&(_, time)| time)
    }

    /// Returns the first position that is known to be later than `time`, or else the last.
    pub fn position_at(&self, time: u64) -> Position {
        let later = self.times.get(self.times.partition_point(|&(_, at)| at <= time));
        later.map_or(self.last(), |&(position, _)| position.clamp(self.first(), self.last()))
    }

    /// Returns the timestamps of the slices that hold these positions, each with the position just after it.
    pub fn timestamps(&self, positions: Range<Position>) -> Vec<(Position, u64)> {
        if !self.is_timed() {
            return Vec::new();
        }
        let slices = self.slices.range(self.slice_index(positions.start)..);
        timestamps::list(slices.take_while(|slice| slice.first < positions.end))
    }

    /// Returns whether the instruction at a position is this thread's first in a chunk, and others came before it.
    pub fn starts_chunk(&self, position: Position) -> bool {
        let index = self.slice_index(position);
        let own = self.slices.get(index).filter(|slice| slice.first == position).and_then(Slice::segment);
        let previous = self.slices.range(..index).rev().find_map(Slice::segment);
        own.zip(previous).is_some_and(|(own, previous)| !Arc::ptr_eq(&own.chunk, &previous.chunk))
    }

    /// Returns the code as it was at a position. There is none for an empty history.
    pub fn space_at(&self, position: Position) -> Option<&Arc<AddressSpace>> {
        self.slices.get(self.slice_index(position)).map(|slice| &slice.space)
    }

    /// Whether every instruction lies in `range`.
    pub fn stays_within(&self, range: &Range<Address>) -> bool {
        self.slices.iter().flat_map(|slice| slice.code.edges()).all(|edge| (range.start..=range.end).contains(&edge))
    }

    /// Returns each version of the code that ran, oldest first.
    pub fn spaces(&self) -> impl Iterator<Item = &Arc<AddressSpace>> {
        let mut seen = std::collections::HashSet::new();
        self.slices.iter().map(|slice| &slice.space).filter(move |space| seen.insert(space.version()))
    }

    /// Returns the slice that has the instruction at a position. The end has none.
    pub(super) fn slice_at(&self, position: Position) -> Option<&Slice> {
        self.slices.get(self.slice_index(position)).filter(|slice| (slice.first..slice.end()).contains(&position))
    }

    /// Returns the slice that holds a position, or the nearest.
    pub(super) fn slice_index(&self, position: Position) -> usize {
        self.slices.partition_point(|slice| slice.first <= position).saturating_sub(1)
    }

    /// Adds the next slice, and plays its events on the call stack.
    pub(super) fn append(&mut self, summary: SliceSummary) {
        let SliceSummary { segment, skip, count, space, steps, code, times } = summary;
        for (offset, time) in times {
            if self.times.last().is_none_or(|&(_, last)| last < time) {
                self.times.push((self.end + offset, time));
            }
        }
        self.stop = None;
        if let Some(&(0, StackEvent::Resume { address, .. })) = steps.first() {
            self.add_emulated(address, &space);
        }
        let entry = self.calls.top();
        let mut stack_changes = Vec::with_capacity(steps.len());
        if count > 0 {
            self.next = None;
        }
        for (offset, step) in steps {
            let is_explained = self.calls.step(step, &space);
            if !is_explained && let StackEvent::Resume { address, .. } = step {
                self.open_gap.push(Gap::Discontinuity(address));
            }
            // AArch64 is entered only by an exception.
            self.has_a64 |= matches!(step, StackEvent::Resume { isa: Isa::A64, .. });
            stack_changes.push((offset, self.calls.top()));
            if offset == count && (count > 0 || self.open_gap.is_empty()) {
                match step {
                    StackEvent::Exception(exception) => self.next = Some((exception.place(), self.calls.top())),
                    StackEvent::Leave { target, .. } => self.next = Some((target, self.calls.top())),
                    StackEvent::Call { .. } | StackEvent::Resume { .. } => {}
                }
            }
        }
        if count > 0 {
            self.push(count, Origin::Trace(segment, skip), space, code, entry, stack_changes.into());
        }
    }

    fn push(
        &mut self,
        count: u64,
        origin: Origin,
        space: Arc<AddressSpace>,
        code: CodeSet,
        entry: FrameId,
        stack_changes: Box<[(u64, FrameId)]>,
    ) {
        let gap = std::mem::take(&mut self.open_gap);
        let next_frame = self.calls.next_id();
        self.slices.push_back(Slice {
            first: self.end,
            count,
            origin,
            period: self.period.clone(),
            space,
            code,
            gap,
            entry,
            stack_changes,
            next_frame,
        });
        self.end = self.end + count;
    }

    /// Adds an instruction that trapped, if the thread goes on just after it. The kernel has then carried it out.
    fn add_emulated(&mut self, resume: Address, space: &Arc<AddressSpace>) {
        let Some(trap) = self.calls.suspended().filter(|exception| exception.kind == ExceptionKind::Trap) else {
            return;
        };
        if resume == trap.isa.next(space, trap.return_address) {
            let run = Run { start: trap.return_address, end: resume, count: 1, isa: trap.isa, exit: Exit::Fall };
            let code = CodeSet::new(&mut vec![run.start..run.end]);
            self.push(1, Origin::Emulated(run), space.clone(), code, self.calls.top(), Box::default());
            let after = Exception { kind: ExceptionKind::Debug, return_address: resume, ..trap };
            self.calls.step(StackEvent::Exception(after), space);
            self.next = Some((after.place(), self.calls.top()));
        }
    }

    /// Records a gap after the last instruction. `next` is where that instruction led, if the trace says.
    pub fn add_gap(&mut self, gap: Gap, next: Option<Place>) {
        if let Gap::Contradiction { suspect, .. } = gap {
            self.withdraw(suspect);
        } else if let Gap::TransactionFailure { undone: undone @ 1.. } = gap {
            self.rolled_back.push(self.end - undone..self.end);
        }
        if self.open_gap.is_empty()
            && let Some(place) = next
        {
            self.next = Some((place, self.calls.top()));
        }
        self.calls.gap(&gap);
        if !self.open_gap.iter().any(|known| known.kind() == gap.kind()) {
            self.open_gap.push(gap);
        }
    }

    /// Notes that the gap after the last instruction hides some of a period.
    pub(super) fn note_loss(&mut self, period: Range<u64>) {
        let loss = (self.end, period);
        if self.losses.last() != Some(&loss) {
            self.losses.push(loss);
        }
    }

    /// Takes back the newest instructions, which turned out not to be trustworthy.
    fn withdraw(&mut self, count: u64) {
        self.end = (self.end - count).max(self.first());
        self.times.truncate(self.times.partition_point(|&(at, _)| at <= self.end));
        while let Some(slice) = self.slices.back_mut().filter(|slice| slice.end() > self.end) {
            slice.count = self.end.max(slice.first) - slice.first;
            let mark = slice.stack_changes.iter().rfind(|(offset, _)| *offset <= slice.count);
            self.calls.rewind(mark.map_or(slice.entry, |(_, stack)| *stack));
            if let Some(slice) = self.slices.pop_back_if(|slice| slice.count == 0) {
                self.open_gap.splice(..0, slice.gap);
            }
            self.next = None;
        }
    }

    /// Ends the history at the pc where the thread really is. If the trace does not lead there, that is a gap.
    pub fn stop_at(&mut self, pc: Address, space: &Arc<AddressSpace>) {
        self.add_emulated(pc, space);
        if self.open_gap.is_empty() && !self.slices.is_empty() && !self.calls.can_be_at(pc, space) {
            self.add_gap(Gap::StopMismatch, None);
        }
        self.stop = Some(pc);
    }

    /// Ends the history at a core that has halted at `pc`. Returns false, and does nothing, unless the trace leads there.
    pub fn halt_at(&mut self, pc: Address) -> bool {
        let leads_there = self.end_pc() == Some(pc) && self.open_gap.iter().all(|gap| *gap == Gap::NotTraced);
        if leads_there {
            self.open_gap.clear();
            self.stop = Some(pc);
        }
        leads_there
    }

    pub(super) fn cut(&self) -> DropPoint {
        let top = self.calls.top();
        let stacks = [&[top, self.next.map_or(top, |(_, stack)| stack)], self.calls.waiting()].concat();
        DropPoint { position: self.end, stacks, next_frame: self.calls.next_id() }
    }

    /// Drops the instructions before a point. The calls that were open there stay on the stack.
    pub(super) fn drop_before(&mut self, cut: DropPoint) {
        let dropped = self.slices.partition_point(|slice| slice.first < cut.position);
        self.slices.drain(..dropped);
        self.slices.shrink_to(2 * self.slices.len());
        self.losses.retain(|&(position, _)| position >= cut.position);
        self.rolled_back.retain(|range| range.end > cut.position);
        self.times.drain(..self.times.partition_point(|&(at, _)| at <= cut.position).saturating_sub(1));
        self.calls.forget_before(cut.next_frame, &cut.stacks);
        if dropped > 0 {
            match self.slices.front_mut() {
                Some(slice) => slice.gap = vec![Gap::Dropped],
                None => self.open_gap = vec![Gap::Dropped],
            }
        }
    }

    /// Drops everything up to the last instruction that ran in unwanted code, and returns whether there was one.
    pub fn drop_through(&mut self, is_unwanted: impl Fn(&AddressSpace) -> bool) -> bool {
        let Some(last) = self.slices.iter().rposition(|slice| is_unwanted(&slice.space)) else { return false };
        self.slices.drain(..=last);
        true
    }

    /// Whether a frame is still on the stack at any position.
    pub fn has_frame(&self, id: FrameId) -> bool {
        self.calls.has(id)
    }

    /// Forgets everything so far. The numbers go on from where they were.
    pub(super) fn restart(&mut self) {
        *self = Self::starting_at(self.end);
    }
}
