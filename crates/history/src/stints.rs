//! Cuts each source's trace into stints, and notes what is known of when each one ran.
//!
//! A stint is a stay of one thread on one CPU. It ends at any exception whose handler is not traced, because the
//! thread may run elsewhere before it comes back. So a thread's stints never overlap, and one known moment in each is
//! enough to order two of them.

use std::collections::BTreeMap;

use etmdb_capture::Period;
use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, Gap, Part, TraceId};

use super::summary::{Content, Digest, Note, Piece, Sign};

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

/// Takes the parts of some chunks in order, and makes their lanes.
pub(super) struct Splitter<'a> {
    chunks: &'a [Chunk],
    periods: &'a [Period],
    lanes: BTreeMap<LaneId, Lane>,
    serial: usize,
    /// The index of the chunk under way.
    chunk: usize,
    source: Option<TraceId>,
    /// Those that are in no stint yet.
    pieces: Vec<Piece>,
    /// Whether an instruction has run since the last timestamp.
    ran: bool,
}

impl<'a> Splitter<'a> {
    pub fn new(chunks: &'a [Chunk], periods: &'a [Period]) -> Self {
        let (lanes, pieces) = (BTreeMap::new(), Vec::new());
        Self { chunks, periods, lanes, serial: 0, chunk: 0, source: None, pieces, ran: false }
    }

    pub fn add(&mut self, part: Part<Digest>) {
        match part {
            Part::Chunk(index) => self.begin_chunk(index),
            Part::Segment(Digest { source, pieces, notes, .. }) => {
                self.source = Some(source);
                let (mut pieces, mut taken) = (pieces.into_iter(), 0);
                for Note { pieces: before, ran, sign } in notes {
                    self.pieces.extend(pieces.by_ref().take(before - std::mem::replace(&mut taken, before)));
                    self.ran |= ran;
                    self.read(sign);
                }
            }
        }
    }

    /// Within a lane, stints and blackouts are in their true order.
    pub fn finish(mut self) -> BTreeMap<LaneId, Lane> {
        // A sink's losses are listed by their ends. Widening them puts their starts in order too.
        for (_, lane) in self.lanes.iter_mut().filter(|((_, source), _)| source.is_none()) {
            let mut start = usize::MAX;
            for blackout in lane.blackouts.iter_mut().rev() {
                start = start.min(blackout.when.period.span.start);
                blackout.when.period.span.start = start;
            }
        }
        self.lanes
    }

    fn begin_chunk(&mut self, index: usize) {
        let chunk = &self.chunks[index];
        (self.chunk, self.source) = (index, if let [tracer] = *chunk.tracers { Some(tracer.id) } else { None });
        for tracer in chunk.tracers.iter() {
            if let Some(lane) = self.lanes.get_mut(&(self.periods[index].stream, Some(tracer.id))) {
                (lane.thread, lane.is_open) = (None, false);
            }
        }
        if let Some(loss) = chunk.loss {
            self.black_out(Gap::Lost(loss));
        }
    }

    fn read(&mut self, sign: Sign) {
        match sign {
            Sign::Time(time) => self.timestamp(time),
            Sign::Exception => self.lane().is_suspended = true,
            Sign::ExceptionTime(time) => {
                let lane = self.lane();
                if let Some(stint) = lane.stints.last_mut().filter(|_| lane.is_open) {
                    stint.when.reached = stint.when.reached.max(time);
                }
            }
            Sign::Entry { is_traced_handler } => self.enter(is_traced_handler),
            Sign::Thread(thread) => {
                let lane = self.lane();
                (lane.is_open, lane.thread) = (lane.is_open && lane.thread == thread, thread);
            }
            Sign::Lost(gap) => {
                self.collect();
                let lane = self.lane();
                (lane.thread, lane.is_open) = (None, false);
                self.black_out(gap);
            }
            Sign::TraceOff => self.lane().is_open = false,
            Sign::End => self.collect(),
        }
    }

    /// The thread that the chunk names.
    fn owner(&self) -> Option<ThreadId> {
        self.chunks[self.chunk].thread
    }

    fn lane(&mut self) -> &mut Lane {
        self.lanes.entry((self.periods[self.chunk].stream, self.source)).or_default()
    }

    fn now(&mut self) -> When {
        self.serial += 1;
        let (chunk, period) = (self.chunk, &self.periods[self.chunk]);
        let (lane, reached) = ((period.stream, self.source), self.lane().time);
        When { lane, serial: self.serial, chunk, period: period.clone(), reached, begun_by: u64::MAX }
    }

    fn black_out(&mut self, gap: Gap) {
        let blackout = Blackout { when: self.now(), thread: self.owner(), gap };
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
        for piece in std::mem::take(&mut self.pieces) {
            let (chunk, thread) = (self.chunk, piece.thread.or(self.owner()));
            if self.lane().stints.last().is_none_or(|last| (last.when.chunk, last.thread) != (chunk, thread)) {
                // A blackout says all that there is to say of a loss outside any stint.
                if matches!(&piece.content, Content::Gap { gap, .. } if gap.loses_trace()) {
                    continue;
                }
                let when = When { reached: 0, ..self.now() };
                self.lane().stints.push(Stint { when, thread, pieces: Vec::with_capacity(1) });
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
            self.collect();
            let (when, thread) = (self.now(), self.lane().thread.or(self.owner()));
            self.lane().stints.push(Stint { when, thread, pieces: Vec::with_capacity(1) });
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
