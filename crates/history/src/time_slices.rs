//! Cuts each source's trace into time slices, and notes what is known of when each one ran.
//!
//! A time slice is a stay of one thread on one CPU. It ends at any exception whose handler is not traced, because the
//! thread may run elsewhere before it comes back. So a thread's time slices never overlap, and one known moment in each
//! is enough to order two of them.

use std::collections::BTreeMap;

use etmdb_capture::Period;
use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, Decoded, Gap, TraceId};

use super::summary::{Content, Piece, SchedulingEvent, SchedulingNote, SegmentSummary};

/// Names a lane by its stream and its source. The lane with no source holds the losses of the sink as a whole.
pub(super) type LaneId = (u32, Option<TraceId>);

/// What is known of when a time slice or a loss interval happened.
#[derive(Clone, Debug)]
pub(super) struct Timing {
    pub lane: LaneId,
    /// A number that rises along the lane.
    serial: usize,
    chunk: usize,
    pub period: Period,
    /// A timestamp at which it had not ended yet.
    reached: u64,
    /// A timestamp by which it had begun.
    begun_by: u64,
}

impl Timing {
    /// Returns whether this is known to have come first, given that the two did not overlap.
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

    /// Returns an order to fall back on, which proves nothing.
    pub fn likely_order(&self) -> usize {
        self.serial
    }
}

/// A stay of one thread on one CPU.
pub(super) struct TimeSlice {
    pub timing: Timing,
    pub thread: Option<ThreadId>,
    pub pieces: Vec<Piece>,
}

/// A time in which `thread`, or any thread if none is named, may have run unseen.
pub(super) struct LossInterval {
    pub timing: Timing,
    pub thread: Option<ThreadId>,
    pub gap: Gap,
}

/// All that one trace source did, in order.
#[derive(Default)]
pub(super) struct Lane {
    pub time_slices: Vec<TimeSlice>,
    pub losses: Vec<LossInterval>,
    time: u64,
    /// How many time slices and losses a timestamp has followed.
    dated_slices: usize,
    dated_losses: usize,
    /// The thread that the last context ID named.
    thread: Option<ThreadId>,
    /// Whether the last time slice can go on.
    is_open: bool,
    /// Whether an exception has put that in doubt.
    is_suspended: bool,
}

impl Lane {
    fn forget_thread(&mut self) {
        self.thread = None;
        self.is_open = false;
    }
}

/// Takes the parts of some chunks in order, and makes their lanes.
pub(super) struct TimeSlicer<'a> {
    chunks: &'a [Chunk],
    periods: &'a [Period],
    lanes: BTreeMap<LaneId, Lane>,
    serial: usize,
    /// The index of the chunk under way.
    chunk: usize,
    source: Option<TraceId>,
    /// The pieces that are in no time slice yet.
    pieces: Vec<Piece>,
    /// Whether an instruction has run since the last timestamp.
    ran: bool,
}

impl<'a> TimeSlicer<'a> {
    pub fn new(chunks: &'a [Chunk], periods: &'a [Period]) -> Self {
        Self {
            chunks,
            periods,
            lanes: BTreeMap::new(),
            serial: 0,
            chunk: 0,
            source: None,
            pieces: Vec::new(),
            ran: false,
        }
    }

    pub fn add(&mut self, part: Decoded<SegmentSummary>) {
        match part {
            Decoded::Chunk(index) => self.begin_chunk(index),
            Decoded::Segment(SegmentSummary { source, pieces, notes, .. }) => {
                self.source = Some(source);
                let mut pieces = pieces.into_iter();
                let mut taken = 0;
                for SchedulingNote { pieces: before, ran, event } in notes {
                    self.pieces.extend(pieces.by_ref().take(before - taken));
                    taken = before;
                    self.ran |= ran;
                    self.read(event);
                }
            }
        }
    }

    /// Returns the lanes. Within each, time slices and losses are in their true order.
    pub fn finish(mut self) -> BTreeMap<LaneId, Lane> {
        // A sink's losses are listed by their ends. Widening them puts their starts in order too.
        for (_, lane) in self.lanes.iter_mut().filter(|((_, source), _)| source.is_none()) {
            let mut start = usize::MAX;
            for loss in lane.losses.iter_mut().rev() {
                start = start.min(loss.timing.period.span.start);
                loss.timing.period.span.start = start;
            }
        }
        self.lanes
    }

    fn begin_chunk(&mut self, index: usize) {
        let chunk = &self.chunks[index];
        self.chunk = index;
        self.source = if let [tracer] = *chunk.tracers { Some(tracer.id) } else { None };
        for tracer in chunk.tracers.iter() {
            if let Some(lane) = self.lanes.get_mut(&(self.periods[index].stream, Some(tracer.id))) {
                lane.forget_thread();
            }
        }
        if let Some(loss) = chunk.loss {
            self.add_loss(Gap::Lost(loss));
        }
    }

    fn read(&mut self, event: SchedulingEvent) {
        match event {
            SchedulingEvent::Time(time) => self.timestamp(time),
            SchedulingEvent::Exception => self.lane().is_suspended = true,
            SchedulingEvent::ExceptionTime(time) => {
                let lane = self.lane();
                if lane.is_open
                    && let Some(time_slice) = lane.time_slices.last_mut()
                {
                    time_slice.timing.reached = time_slice.timing.reached.max(time);
                }
            }
            SchedulingEvent::Entry { is_traced_handler } => self.enter(is_traced_handler),
            SchedulingEvent::Thread(thread) => {
                let lane = self.lane();
                lane.is_open &= lane.thread == thread;
                lane.thread = thread;
            }
            SchedulingEvent::Lost(gap) => {
                self.collect();
                self.lane().forget_thread();
                self.add_loss(gap);
            }
            SchedulingEvent::TraceOff => self.lane().is_open = false,
            SchedulingEvent::End => self.collect(),
        }
    }

    /// Returns the thread that the chunk names.
    fn owner(&self) -> Option<ThreadId> {
        self.chunks[self.chunk].thread
    }

    fn lane(&mut self) -> &mut Lane {
        self.lanes.entry((self.periods[self.chunk].stream, self.source)).or_default()
    }

    fn now(&mut self) -> Timing {
        self.serial += 1;
        let (chunk, period) = (self.chunk, &self.periods[self.chunk]);
        let (lane, reached) = ((period.stream, self.source), self.lane().time);
        Timing { lane, serial: self.serial, chunk, period: period.clone(), reached, begun_by: u64::MAX }
    }

    fn add_loss(&mut self, gap: Gap) {
        let loss = LossInterval { timing: self.now(), thread: self.owner(), gap };
        self.lane().losses.push(loss);
    }

    /// Dates the last time slice by the latest timestamp, if an instruction has run since that.
    fn note_progress(&mut self) {
        if self.ran {
            self.ran = false;
            let lane = self.lane();
            if let Some(time_slice) = lane.time_slices.last_mut() {
                time_slice.timing.reached = lane.time;
            }
        }
    }

    /// Moves the pieces so far into the last time slice.
    fn collect(&mut self) {
        self.note_progress();
        for piece in std::mem::take(&mut self.pieces) {
            let (chunk, thread) = (self.chunk, piece.thread.or(self.owner()));
            if self.lane().time_slices.last().is_none_or(|last| (last.timing.chunk, last.thread) != (chunk, thread)) {
                // A loss interval says all that there is to say of a loss outside any time slice.
                if matches!(&piece.content, Content::Gap { gap, .. } if gap.loses_trace()) {
                    continue;
                }
                let timing = Timing { reached: 0, ..self.now() };
                self.lane().time_slices.push(TimeSlice { timing, thread, pieces: Vec::with_capacity(1) });
            }
            if let Some(last) = self.lane().time_slices.last_mut() {
                last.pieces.push(piece);
            }
        }
    }

    /// Notes that something is executing, which starts a time slice unless the last one goes on.
    fn enter(&mut self, is_traced_handler: bool) {
        let lane = self.lane();
        let goes_on = lane.is_open && (is_traced_handler || !lane.is_suspended);
        lane.is_open = true;
        lane.is_suspended = false;
        if !goes_on {
            self.collect();
            let (timing, thread) = (self.now(), self.lane().thread.or(self.owner()));
            self.lane().time_slices.push(TimeSlice { timing, thread, pieces: Vec::with_capacity(1) });
        }
    }

    fn timestamp(&mut self, time: u64) {
        self.note_progress();
        let lane = self.lane();
        for time_slice in &mut lane.time_slices[lane.dated_slices..] {
            time_slice.timing.begun_by = time;
        }
        for loss in &mut lane.losses[lane.dated_losses..] {
            loss.timing.begun_by = time;
        }
        lane.time = time;
        lane.dated_slices = lane.time_slices.len();
        lane.dated_losses = lane.losses.len();
    }
}
