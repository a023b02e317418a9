//! Cuts each source's trace into stints, and notes what is known of when each one ran.
//!
//! A stint is a stay of one thread on one CPU. It ends at any exception whose handler is not traced, because the
//! thread may run elsewhere before it comes back. So a thread's stints never overlap, and one known moment in each is
//! enough to order two of them.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use gdbstub_target::ThreadId;

use super::summary::{Content, Piece, Summariser};
use crate::capture::Period;
use crate::decode::{self, Blocks, Chunk, Event, Exit, Gap, Observer, Place, Run, Segment, TraceId, Visitor};

/// A stream and a source in it. With no source, it holds the losses of the sink as a whole.
pub(super) type LaneId = (u32, Option<TraceId>);

#[derive(Clone, Debug)]
pub(super) struct When {
    pub lane: LaneId,
    /// Rises along the lane.
    serial: usize,
    chunk: usize,
    period: Period,
    /// By the trace's timestamps: it was still under way at `reached` or later, and had begun by `begun_by`.
    reached: u64,
    begun_by: u64,
}

impl When {
    /// Whether this is known to have come first, given that the two did not overlap.
    pub fn precedes(&self, other: &Self) -> bool {
        if self.lane == other.lane && self.lane.1.is_some() {
            return self.serial < other.serial;
        }
        let (own, theirs) = (&self.period, &other.period);
        let by_records = self.chunk < other.chunk
            && (own.shared_clock || own.stream == theirs.stream)
            && own.span.end <= theirs.span.start;
        let opens_chunk = self.lane.1.is_none() && self.chunk == other.chunk;
        by_records || opens_chunk || self.begun_by < other.reached
    }

    /// An order to fall back on. It proves nothing.
    pub fn likely_order(&self) -> usize {
        self.serial
    }
}

pub(super) struct Stint {
    pub when: When,
    pub thread: Option<ThreadId>,
    pub pieces: Vec<Piece>,
}

/// A time in which `thread`, or any thread if none is named, may have run unseen.
pub(super) struct Blackout {
    pub when: When,
    pub thread: Option<ThreadId>,
    pub gap: Gap,
}

#[derive(Default)]
pub(super) struct Lane {
    pub stints: Vec<Stint>,
    pub blackouts: Vec<Blackout>,
    time: u64,
    /// How many stints and blackouts a timestamp has followed.
    dated: (usize, usize),
    /// By the context ID.
    thread: Option<ThreadId>,
    /// Whether the last stint can go on, and whether an exception has put that in doubt.
    is_open: bool,
    is_suspended: bool,
}

/// Every lane of the chunks. Within a lane, stints and blackouts are in their true order.
pub(super) fn split(
    chunks: &[Chunk],
    periods: &[Period],
    blocks: &mut Blocks,
    summariser: &mut Summariser,
) -> BTreeMap<LaneId, Lane> {
    let (mut lanes, mut serial) = (BTreeMap::<LaneId, Lane>::new(), 0);
    for (index, (chunk, period)) in chunks.iter().zip(periods).enumerate() {
        let sole_source = if let [tracer] = *chunk.tracers { Some(tracer.id) } else { None };
        let mut splitter = Splitter {
            summariser,
            lanes: &mut lanes,
            serial: &mut serial,
            chunk: (index, chunk.thread, period),
            source: sole_source,
            ran: false,
        };
        if let Some(loss) = chunk.loss {
            splitter.black_out(Gap::Lost(loss));
        }
        let _ = decode::decode_chunk(&Arc::new(chunk.clone()), None, blocks, &mut splitter);
        for tracer in chunk.tracers.iter() {
            if let Some(lane) = lanes.get_mut(&(period.stream, Some(tracer.id))) {
                (lane.thread, lane.is_open) = (None, false);
            }
        }
    }
    // A sink's losses are listed by their ends. Widening them puts their starts in order too.
    for (_, lane) in lanes.iter_mut().filter(|((_, source), _)| source.is_none()) {
        let mut start = usize::MAX;
        for blackout in lane.blackouts.iter_mut().rev() {
            start = start.min(blackout.when.period.span.start);
            blackout.when.period.span.start = start;
        }
    }
    lanes
}

struct Splitter<'a> {
    summariser: &'a mut Summariser,
    lanes: &'a mut BTreeMap<LaneId, Lane>,
    serial: &'a mut usize,
    /// Its index, the thread that it names, and its period.
    chunk: (usize, Option<ThreadId>, &'a Period),
    source: Option<TraceId>,
    /// Whether an instruction has run since the last timestamp.
    ran: bool,
}

impl Splitter<'_> {
    fn lane(&mut self) -> &mut Lane {
        self.lanes.entry((self.chunk.2.stream, self.source)).or_default()
    }

    fn now(&mut self) -> When {
        *self.serial += 1;
        let (chunk, _, period) = self.chunk;
        let (lane, reached) = ((period.stream, self.source), self.lane().time);
        When { lane, serial: *self.serial, chunk, period: period.clone(), reached, begun_by: u64::MAX }
    }

    fn black_out(&mut self, gap: Gap) {
        let blackout = Blackout { when: self.now(), thread: self.chunk.1, gap };
        self.lane().blackouts.push(blackout);
    }

    fn note_progress(&mut self) {
        if std::mem::take(&mut self.ran) {
            let lane = self.lane();
            lane.stints.last_mut().into_iter().for_each(|stint| stint.when.reached = lane.time);
        }
    }

    /// Moves the pieces so far into the last stint.
    fn collect(&mut self) {
        self.note_progress();
        for piece in std::mem::take(&mut self.summariser.pieces) {
            let (chunk, thread) = (self.chunk.0, piece.thread.or(self.chunk.1));
            if self.lane().stints.last().is_none_or(|last| (last.when.chunk, last.thread) != (chunk, thread)) {
                // A blackout says all that there is to say of a loss outside any stint.
                if matches!(&piece.content, Content::Gap { gap, .. } if gap.loses_trace()) {
                    continue;
                }
                let when = When { reached: 0, ..self.now() };
                self.lane().stints.push(Stint { when, thread, pieces: Vec::new() });
            }
            self.lane().stints.last_mut().into_iter().zip([piece]).for_each(|(last, piece)| last.pieces.push(piece));
        }
    }

    /// Something is executing.
    fn enter(&mut self, is_traced_handler: bool) {
        let lane = self.lane();
        let goes_on = lane.is_open && (is_traced_handler || !lane.is_suspended);
        (lane.is_open, lane.is_suspended) = (true, false);
        if !goes_on {
            self.summariser.end_slice();
            self.collect();
            let (when, thread) = (self.now(), self.lane().thread.or(self.chunk.1));
            self.lane().stints.push(Stint { when, thread, pieces: Vec::new() });
        }
    }

    fn timestamp(&mut self, time: u64) {
        self.note_progress();
        let lane = self.lane();
        let stints = lane.stints[lane.dated.0..].iter_mut().map(|stint| &mut stint.when);
        let blackouts = lane.blackouts[lane.dated.1..].iter_mut().map(|blackout| &mut blackout.when);
        stints.chain(blackouts).for_each(|when| when.begun_by = time);
        (lane.time, lane.dated) = (time, (lane.stints.len(), lane.blackouts.len()));
    }
}

impl Observer for Splitter<'_> {
    fn run(&mut self, run: &Run, taken: bool) {
        self.ran = true;
        self.summariser.run(run, taken);
    }

    #[inline]
    fn walk(&mut self, walk: &mut decode::Walk<'_>) {
        self.summariser.walk(walk);
        self.ran = true;
    }

    #[inline]
    fn arrive(&mut self, exit: Exit, from: Place, target: Place) {
        self.summariser.arrive(exit, from, target);
    }

    fn event(&mut self, event: Event) {
        match &event {
            // Zero is what a tracer reports while the counter is off.
            Event::Timestamp(time @ 1..) => self.timestamp(*time),
            Event::Exception(_) => self.lane().is_suspended = true,
            Event::Resume { vector, .. } => self.enter(*vector),
            Event::Context(context, _) if self.lane().thread != context.thread => {
                let lane = self.lane();
                (lane.thread, lane.is_open) = (context.thread, false);
            }
            Event::Gap { gap, .. } if gap.loses_trace() => {
                let gap = gap.clone();
                self.summariser.event(event);
                self.collect();
                let lane = self.lane();
                (lane.thread, lane.is_open) = (None, false);
                return self.black_out(gap);
            }
            Event::Gap { gap: Gap::NotTraced, .. } => self.lane().is_open = false,
            Event::Gap { .. } => self.enter(false),
            _ => {}
        }
        self.summariser.event(event);
    }
}

impl Visitor for Splitter<'_> {
    fn begin_segment(&mut self, segment: Segment) {
        self.source = Some(segment.source);
        self.summariser.begin_segment(segment);
    }

    fn end_segment(&mut self) -> ControlFlow<()> {
        let flow = self.summariser.end_segment();
        self.collect();
        flow
    }
}
