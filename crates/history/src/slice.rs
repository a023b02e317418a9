//! The unit of a history's index.

use std::ops::Range;
use std::sync::Arc;

use etmdb_decode::{BlockCache, Gap, Observer, Run, Segment};
use etmdb_image::AddressSpace;

use super::Position;
use super::call_tree::FrameId;
use super::code_set::CodeSet;

/// Where a slice's instructions can be decoded again.
pub(super) enum Origin {
    /// They are in this segment, after so many others.
    Trace(Arc<Segment>, u64),
    /// An instruction that trapped and that the kernel carried out, such as a read of an ID register.
    Emulated(Run),
}

impl Origin {
    /// Tells an observer of all its instructions, with those that come before and after the slice's.
    pub fn decode(&self, blocks: &mut BlockCache, observer: &mut impl Observer) {
        match self {
            Self::Trace(segment, _) => segment.decode(blocks, observer),
            Self::Emulated(run) => observer.run(run, false),
        }
    }

    /// Returns how many of those come before the slice's.
    pub fn skipped(&self) -> u64 {
        if let Self::Trace(_, skipped) = self { *skipped } else { 0 }
    }
}

/// One or more instructions of a thread, from one segment and one version of the code, with no gap between them.
pub(super) struct Slice {
    pub first: Position,
    pub count: u64,
    pub origin: Origin,
    /// When its chunk was traced, by the clock of the [`Histories`](crate::Histories).
    pub period: Range<u64>,
    pub space: Arc<AddressSpace>,
    pub code: CodeSet,
    /// The causes of the gap just before it, if there is one.
    pub gap: Vec<Gap>,
    /// The call stack at its start.
    pub entry: FrameId,
    /// Each change to the stack that outlasts the slice: the number of instructions before it, and the new stack.
    pub stack_changes: Box<[(u64, FrameId)]>,
    /// The first frame to be made after it.
    pub next_frame: FrameId,
}

impl Slice {
    pub fn end(&self) -> Position {
        self.first + self.count
    }

    /// Returns the segment that holds its instructions, unless the kernel carried them out.
    pub fn segment(&self) -> Option<&Arc<Segment>> {
        match &self.origin {
            Origin::Trace(segment, _) => Some(segment),
            Origin::Emulated(_) => None,
        }
    }
}
