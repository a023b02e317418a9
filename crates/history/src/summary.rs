//! What can be said of a segment without knowing what came before.

use std::collections::HashMap;
use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_decode::isa::Isa;
use etmdb_decode::{Exception, Exit, Gap, Place, Segment, TraceId};
use etmdb_image::AddressSpace;

use super::code_set::CodeSet;

/// A change to the call stack that the slice does not undo by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StackEvent {
    Call {
        return_address: Address,
        isa: Isa,
    },
    /// An indirect branch, ending at `from`, that is not a call or an ordinary jump.
    Leave {
        exit: Exit,
        from: Place,
        target: Place,
    },
    Exception(Exception),
    Resume {
        address: Address,
        isa: Isa,
        vector: bool,
    },
}

/// Instructions of one thread, within one segment and one address space, with no gap between them.
pub(super) struct SliceSummary {
    pub segment: Arc<Segment>,
    /// How many of the segment's instructions come before these.
    pub skip: u64,
    pub count: u64,
    pub space: Arc<AddressSpace>,
    /// The changes to the call stack, each with the number of these instructions that come before it.
    pub steps: Vec<(u64, StackEvent)>,
    pub code: CodeSet,
    /// Timestamps, each with the number of these instructions that come before it.
    pub times: Vec<(u64, u64)>,
}

impl SliceSummary {
    /// Returns about how many bytes the index needs for it.
    pub fn weight(&self) -> usize {
        const PER_STEP: usize = 64;
        let segment = if self.skip == 0 { size_of::<Segment>() } else { 0 };
        size_of::<Self>() + segment + self.code.weight() + PER_STEP * self.steps.len() + size_of_val(&self.times[..])
    }
}

/// What a piece is.
pub(super) enum Content {
    Instructions(SliceSummary),
    /// A gap that came `repeats` times running.
    Gap {
        gap: Gap,
        next: Option<Place>,
        repeats: u64,
        /// The code, if the gap is a contradiction of it.
        contradicted: Option<Arc<AddressSpace>>,
    },
}

/// A slice or a gap, before it is joined to a thread's history.
pub(super) struct Piece {
    pub source: TraceId,
    /// The thread that the context ID names, if there is one.
    pub thread: Option<ThreadId>,
    pub content: Content,
}

impl Piece {
    pub fn instructions(&self) -> u64 {
        if let Content::Instructions(summary) = &self.content { summary.count } else { 0 }
    }
}

/// An event that bears on when a thread was on its CPU.
pub(super) enum SchedulingEvent {
    Time(u64),
    Exception,
    /// The last exception was taken at this time.
    ExceptionTime(u64),
    /// Something is executing.
    Entry {
        is_traced_handler: bool,
    },
    Thread(Option<ThreadId>),
    Lost(Gap),
    TraceOff,
    /// The end of the segment.
    End,
}

/// A scheduling event, with its place among a segment's pieces.
pub(super) struct SchedulingNote {
    /// How many pieces come before it.
    pub pieces: usize,
    /// Whether an instruction has run since the previous note.
    pub ran: bool,
    pub event: SchedulingEvent,
}

/// All that is kept of a segment.
pub(super) struct SegmentSummary {
    pub source: TraceId,
    pub pieces: Vec<Piece>,
    pub notes: Vec<SchedulingNote>,
    /// The last timestamp, if no instruction follows it.
    pub time: Option<u64>,
}

/// Each source's last timestamp, if no instruction has followed it yet.
#[derive(Default)]
pub(super) struct PendingTimestamps(HashMap<TraceId, u64>);

impl PendingTimestamps {
    /// Gives a summary the time that those before it left over.
    pub fn carry(&mut self, summary: &mut SegmentSummary) {
        let mut carried = self.0.remove(&summary.source);
        let first = summary.pieces.iter_mut().find(|piece| piece.instructions() > 0);
        if let Some(Piece { content: Content::Instructions(SliceSummary { times, .. }), .. }) = first
            && let Some(time) = carried.take()
            && times.first().is_none_or(|&(offset, _)| offset > 0)
        {
            times.insert(0, (0, time));
        }
        if let Some(time) = summary.time.or(carried) {
            self.0.insert(summary.source, time);
        }
    }
}
