//! Reduces each segment to its summary, as it is decoded.

use std::ops::ControlFlow;
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_decode::{
    BlockId, Event, ExceptionKind, Exit, Gap, Observer, Place, Reducer, Run, Segment, SegmentObserver, Tally, Walk,
};
use etmdb_image::AddressSpace;

use super::code_collector::CodeCollector;
use super::summary::{Content, Piece, SchedulingEvent, SchedulingNote, SegmentSummary, SliceSummary, StackEvent};

/// Observes the decoding of one segment at a time, and cuts it into pieces.
#[derive(Default)]
pub(super) struct Summariser {
    /// Whether to take notes, and to end a slice wherever its thread may have gone to another CPU.
    pub finds_time_slices: bool,
    pieces: Vec<Piece>,
    notes: Vec<SchedulingNote>,
    /// How many of the segment's instructions come before the last note.
    noted: u64,
    /// Whether an exception is the last thing that happened.
    is_suspended: bool,
    segment: Option<Arc<Segment>>,
    context: Option<(Option<ThreadId>, Arc<AddressSpace>)>,
    in_gap: bool,

    // The slice under way.
    skip: u64,
    count: u64,
    steps: Vec<(u64, StackEvent)>,
    calls: OpenCalls,
    touched: CodeCollector,
    times: Vec<(u64, u64)>,
    /// Whether the thread may have waited since the last timestamp, so that the next one must be kept.
    has_waited: bool,
}

impl Summariser {
    fn push(&mut self, content: Content) {
        let Some(segment) = &self.segment else { return };
        let thread = self.context.as_ref().and_then(|(thread, _)| *thread);
        self.pieces.push(Piece { source: segment.source, thread, content });
    }

    fn note(&mut self, event: SchedulingEvent) {
        if self.finds_time_slices {
            let instructions = self.skip + self.count;
            let ran = instructions != self.noted;
            self.noted = instructions;
            self.notes.push(SchedulingNote { pieces: self.pieces.len(), ran, event });
        }
    }

    /// Notes a timestamp. Tracers stamp as often as they can, so most are dropped.
    fn timestamp(&mut self, time: u64) {
        const INTERVAL: u64 = 4096;
        self.note(SchedulingEvent::Time(time));
        match self.times.last_mut() {
            Some(last) if last.0 == self.count => last.1 = time,
            Some(last) if self.count - last.0 < INTERVAL && !self.has_waited => {}
            _ => self.times.push((self.count, time)),
        }
        self.has_waited = false;
    }

    fn end_slice(&mut self) {
        let trailing = self.times.pop_if(|(offset, _)| *offset == self.count);
        if let (Some(segment), Some((_, space))) = (&self.segment, &self.context)
            && (self.count > 0 || !self.steps.is_empty())
        {
            let summary = SliceSummary {
                segment: segment.clone(),
                skip: self.skip,
                count: self.count,
                space: space.clone(),
                steps: self.steps.clone(),
                code: self.touched.take(),
                times: std::mem::take(&mut self.times),
            };
            self.push(Content::Instructions(summary));
        }
        self.steps.clear();
        self.times = trailing.map(|(_, time)| (0, time)).into_iter().collect();
        self.skip += std::mem::take(&mut self.count);
    }

    fn gap(&mut self, gap: Gap, next: Option<Place>) {
        self.end_slice();
        // Each address in missing code is a new attempt, and there can be millions.
        let may_have_moved = self.is_suspended && self.finds_time_slices;
        self.is_suspended = false;
        if self.in_gap
            && !may_have_moved
            && let Gap::MissingCode { file, .. } = &gap
            && let Some(Piece {
                content: Content::Gap { gap: Gap::MissingCode { file: last, .. }, repeats, .. }, ..
            }) = self.pieces.last_mut()
            && last == file
        {
            *repeats += 1;
            return;
        }
        let lost = gap.loses_trace().then(|| gap.clone());
        if lost.is_none() {
            self.note(if gap == Gap::NotTraced {
                SchedulingEvent::TraceOff
            } else {
                SchedulingEvent::Entry { is_traced_handler: false }
            });
        }
        let contradicted = match (&gap, &self.context) {
            (Gap::Contradiction { .. }, Some((_, space))) => Some(space.clone()),
            _ => None,
        };
        self.push(Content::Gap { gap, next, repeats: 1, contradicted });
        self.in_gap = true;
        if let Some(gap) = lost {
            self.context = None;
            self.note(SchedulingEvent::Lost(gap));
        }
    }
}

/// Adds a step for an indirect branch, unless it undoes the last one or changes nothing.
fn arrive(steps: &mut Vec<(u64, StackEvent)>, offset: u64, (exit, from, target): (Exit, Place, Place)) {
    match (exit, steps.last()) {
        (Exit::Return, Some(&(_, StackEvent::Call { return_address, .. }))) if return_address == target.address => {
            steps.pop();
        }
        (Exit::Return | Exit::Unwind | Exit::ExceptionReturn, _) => {
            steps.push((offset, StackEvent::Leave { exit, from, target }))
        }
        (Exit::Fall | Exit::Jump | Exit::Call, _) => {}
    }
}

/// The calls of a walk that have not returned and are not steps yet. A tally says how many there are.
struct OpenCalls {
    tallies: [Tally; Tally::CALLS],
    blocks: [BlockId; Tally::CALLS],
}

impl Default for OpenCalls {
    fn default() -> Self {
        Self { tallies: [Tally::default(); Tally::CALLS], blocks: [BlockId(0); Tally::CALLS] }
    }
}

impl OpenCalls {
    /// Takes a walk to its end, from `start` instructions into the slice. Returns how many it had.
    ///
    /// Nearly all calls return within the walk. Those are matched with no branch, which would be mispredicted.
    #[inline(always)]
    fn follow(
        &mut self,
        walk: &mut Walk<'_, '_>,
        start: u64,
        steps: &mut Vec<(u64, StackEvent)>,
        mut touch: impl FnMut(BlockId),
    ) -> u64 {
        let runs = walk.runs();
        loop {
            for stride in &mut *walk {
                touch(stride.block);
                // Every block is written down, and stays only if it is a call.
                let depth = stride.tally.calls();
                self.tallies[depth] = stride.tally;
                self.blocks[depth] = stride.block;
            }
            let Some(arrival) = walk.hop() else { break };
            let mut leaving = None;
            if let Some(arrival) = arrival {
                let (exit, depth) = (arrival.from.exit, walk.tally.calls());
                let innermost = runs.get(self.blocks[depth.wrapping_sub(1) % Tally::CALLS].0 as usize);
                let is_expected = innermost.is_some_and(|call| call.end == arrival.target);
                let returns = (exit == Exit::Return) & (depth > 0) & is_expected;
                walk.tally = walk.tally.after_return(returns);
                let is_step = matches!(exit, Exit::Return | Exit::Unwind | Exit::ExceptionReturn) != returns;
                leaving = is_step.then_some(arrival);
            }
            if leaving.is_some() || walk.tally.calls() >= Tally::CALLS - u64::BITS as usize {
                walk.tally = self.keep(walk.tally, start, runs, steps);
                if let Some(arrival) = leaving {
                    arrive(steps, start + walk.tally.instructions(), arrival.parts());
                }
            }
        }
        self.keep(walk.tally, start, runs, steps).instructions()
    }

    /// Turns the open calls into stack events. The tallies count from `start`.
    #[inline]
    fn keep(&self, tally: Tally, start: u64, runs: &[Run], steps: &mut Vec<(u64, StackEvent)>) -> Tally {
        for (tally, block) in self.tallies.iter().zip(&self.blocks).take(tally.calls()) {
            let run = &runs[block.0 as usize];
            let offset = start + tally.instructions() + u64::from(run.count);
            steps.push((offset, StackEvent::Call { return_address: run.end, isa: run.isa }));
        }
        tally.without_calls()
    }
}

impl Observer for Summariser {
    fn run(&mut self, run: &Run, taken: bool) {
        self.touched.add_run(run);
        self.count += u64::from(run.count);
        if run.exit == Exit::Call && taken {
            self.steps.push((self.count, StackEvent::Call { return_address: run.end, isa: run.isa }));
        }
    }

    #[inline(always)]
    fn walk(&mut self, walk: &mut Walk<'_, '_>) {
        let Self { calls, steps, touched, count, .. } = self;
        touched.follow(walk.runs(), walk.generation());
        *count += if touched.is_long(*count) {
            calls.follow(walk, *count, steps, touched.dense_marker(walk.runs().len()))
        } else {
            calls.follow(walk, *count, steps, touched.sparse_marker(walk.runs().len()))
        };
    }

    fn arrive(&mut self, exit: Exit, from: Place, target: Place) {
        arrive(&mut self.steps, self.count, (exit, from, target));
    }

    fn exception_time(&mut self, time: u64) {
        self.note(SchedulingEvent::ExceptionTime(time));
    }

    fn event(&mut self, event: Event) {
        match event {
            Event::Context(context, space) => {
                self.note(SchedulingEvent::Thread(context.thread));
                let same = |(thread, old): &(_, Arc<_>)| *thread == context.thread && Arc::ptr_eq(old, &space);
                if !self.context.as_ref().is_some_and(same) {
                    self.end_slice();
                    self.in_gap = false;
                    self.context = Some((context.thread, space));
                }
            }
            Event::Exception(exception) => {
                self.is_suspended = true;
                self.note(SchedulingEvent::Exception);
                if self.in_gap {
                    return;
                }
                self.has_waited = true;
                self.steps.push((self.count, StackEvent::Exception(exception)));
                // The kernel may carry out the instruction itself, and the join then puts it between two slices.
                if exception.kind == ExceptionKind::Trap {
                    self.end_slice();
                }
            }
            Event::Resume { address, isa, vector } => {
                if self.finds_time_slices && (!vector || self.count == 0) {
                    self.end_slice();
                }
                self.note(SchedulingEvent::Entry { is_traced_handler: vector });
                self.in_gap = false;
                self.is_suspended = false;
                match self.steps.last() {
                    // Before the first instruction a gap may be open, and the join must see it close.
                    Some((1.., StackEvent::Exception(exception))) if exception.return_address == address => {
                        self.steps.pop();
                    }
                    _ if vector => self.steps.push((self.count, StackEvent::Resume { address, isa, vector })),
                    // If the join cannot account for the new address, it will need a gap here.
                    _ => {
                        self.end_slice();
                        self.steps.push((0, StackEvent::Resume { address, isa, vector }));
                    }
                }
            }
            Event::Gap { gap, next } => self.gap(gap, next),
            // Zero is what a tracer reports while the counter is off.
            Event::Timestamp(time @ 1..) => self.timestamp(time),
            Event::Doubtful(_) | Event::Timestamp(_) => {}
        }
    }
}

impl SegmentObserver for Summariser {
    fn begin_segment(&mut self, segment: Segment) {
        self.context = segment.context().map(|(context, space)| (context.thread, space.clone()));
        self.segment = Some(Arc::new(segment));
        self.in_gap = false;
        self.is_suspended = false;
        self.has_waited = false;
        self.skip = 0;
        self.noted = 0;
    }

    fn end_segment(&mut self) -> ControlFlow<()> {
        self.end_slice();
        self.note(SchedulingEvent::End);
        ControlFlow::Continue(())
    }
}

impl Reducer for Summariser {
    type Output = SegmentSummary;

    fn fork(&self) -> Self {
        Self { finds_time_slices: self.finds_time_slices, ..Self::default() }
    }

    fn output(&mut self) -> SegmentSummary {
        SegmentSummary {
            source: self.segment.take().expect("a segment has been visited").source,
            pieces: std::mem::take(&mut self.pieces),
            notes: std::mem::take(&mut self.notes),
            time: self.times.pop().map(|(_, time)| time),
        }
    }
}
