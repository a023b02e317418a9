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
pub(super) enum Step {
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
pub(super) struct Summary {
    pub segment: Arc<Segment>,
    /// How many of the segment's instructions come before these.
    pub skip: u64,
    pub count: u64,
    pub space: Arc<AddressSpace>,
    /// Each with the number of these instructions that come before it.
    pub steps: Vec<(u64, Step)>,
    pub code: CodeSet,
    /// Timestamps, each with the number of these instructions that come before it.
    pub times: Vec<(u64, u64)>,
}

impl Summary {
    /// About how many bytes the index needs for it.
    pub fn weight(&self) -> usize {
        const PER_STEP: usize = 64;
        let segment = if self.skip == 0 { size_of::<Segment>() } else { 0 };
        size_of::<Self>() + segment + self.code.weight() + PER_STEP * self.steps.len() + size_of_val(&self.times[..])
    }
}

pub(super) enum Content {
    Instructions(Summary),
    /// The same gap, `repeats` times running.
    Gap {
        gap: Gap,
        next: Option<Place>,
        repeats: u64,
        /// The code, if the gap is a contradiction of it.
        contradicted: Option<Arc<AddressSpace>>,
    },
}

pub(super) struct Piece {
    pub source: TraceId,
    /// By the context ID, where there is one.
    pub thread: Option<ThreadId>,
    pub content: Content,
}

impl Piece {
    pub fn instructions(&self) -> u64 {
        if let Content::Instructions(summary) = &self.content { summary.count } else { 0 }
    }
}

/// What bears on when a thread was on its CPU.
pub(super) enum Sign {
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

pub(super) struct Note {
    /// How many pieces come before it.
    pub pieces: usize,
    /// Whether an instruction has run since the note before.
    pub ran: bool,
    pub sign: Sign,
}

/// All that is kept of a segment.
pub(super) struct Digest {
    pub source: TraceId,
    pub pieces: Vec<Piece>,
    pub notes: Vec<Note>,
    /// The last timestamp, if no instruction follows it.
    pub time: Option<u64>,
}

/// Each source's last timestamp, if no instruction has followed it yet.
#[derive(Default)]
pub(super) struct Clocks(HashMap<TraceId, u64>);

impl Clocks {
    /// Gives a digest the time that those before it left over.
    pub fn carry(&mut self, digest: &mut Digest) {
        let mut carried = self.0.remove(&digest.source);
        let first = digest.pieces.iter_mut().find(|piece| piece.instructions() > 0);
        if let Some(Piece { content: Content::Instructions(Summary { times, .. }), .. }) = first
            && let Some(time) = carried.take()
            && times.first().is_none_or(|&(offset, _)| offset > 0)
        {
            times.insert(0, (0, time));
        }
        self.0.extend(digest.time.or(carried).map(|time| (digest.source, time)));
    }
}
