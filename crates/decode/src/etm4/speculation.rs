//! Holds back elements until the tracer commits them, since it may yet cancel or correct them.

use std::collections::VecDeque;

use crate::flow::Location;
use crate::{Context, ExceptionKind};

/// One thing that the trace says, in the specification's sense of the word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Element {
    Atom {
        taken: bool,
    },
    Exception {
        kind: ExceptionKind,
        return_address: Location,
        at_target: bool,
    },
    Q {
        count: Option<u32>,
        next: Location,
    },
    SourceAddress(Location),
    TransactionStart {
        is_p0: bool,
    },
    TransactionCommit,
    TransactionFailure,
    /// The return from a handler on an M-profile core.
    ExceptionReturn,
    /// A P0 element that changes nothing for us.
    Filler,
    /// A P0 element from before the Trace Info at which we started.
    Unseen,
    Address(Location),
    Context(Context),
    TraceOn,
    /// A Trace On with nothing executed since Trace Info.
    TraceOnAtSync,
    TraceInfo,
    Timestamp(u64),
}

impl Element {
    /// Whether this is a P0 element. Commits and cancels count those alone.
    #[inline]
    fn is_p0(&self) -> bool {
        match *self {
            Self::TransactionStart { is_p0 } => is_p0,
            Self::TransactionCommit | Self::TransactionFailure => false,
            Self::Address(_) | Self::Context(_) | Self::TraceInfo | Self::Timestamp(_) => false,
            Self::TraceOn | Self::TraceOnAtSync => false,
            _ => true,
        }
    }
}

/// The packets cannot follow each other, as when the tracer resolves more than it has sent.
pub(super) struct BadSequence;

/// The elements that are not committed yet.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Speculation {
    /// The elements, oldest first.
    queue: VecDeque<Element>,
    /// How many of them are P0 elements.
    depth: u32,
}

impl Speculation {
    /// The most elements to hold, which is far beyond any core's depth. It bounds the size of a checkpoint, whatever
    /// the input.
    pub const LIMIT: usize = 4096;

    #[inline]
    pub fn depth(&self) -> u32 {
        self.depth
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.queue.len() > Self::LIMIT
    }

    #[inline]
    pub fn push(&mut self, element: Element) {
        self.depth += u32::from(element.is_p0());
        self.queue.push_back(element);
    }

    /// Releases the oldest `count` P0 elements, and the others up to the next P0 element, which no cancel can reach.
    pub fn commit(&mut self, count: u32, mut release: impl FnMut(Element)) -> Result<(), BadSequence> {
        let keep = self.depth.saturating_sub(count);
        let overrun = count > self.depth;
        while let Some(element) = self.queue.pop_front_if(|element| !element.is_p0() || self.depth > keep) {
            self.depth -= u32::from(element.is_p0());
            release(element);
        }
        if overrun { Err(BadSequence) } else { Ok(()) }
    }

    /// Drops the newest `count` P0 elements and what followed them. Time passed all the same.
    pub fn cancel(&mut self, count: u32) -> Result<(), BadSequence> {
        let keep = self.depth.checked_sub(count).ok_or(BadSequence)?;
        let mut time = None;
        while self.depth > keep
            && let Some(element) = self.queue.pop_back()
        {
            self.depth -= u32::from(element.is_p0());
            if time.is_none() && matches!(element, Element::Timestamp(_)) {
                time = Some(element);
            }
        }
        self.queue.extend(time);
        Ok(())
    }

    /// Inverts the newest atom, and drops the addresses that its old outcome led to.
    pub fn mispredict(&mut self) -> Result<(), BadSequence> {
        let is_atom = |element: &Element| matches!(element, Element::Atom { .. } | Element::Unseen);
        let index = self.queue.iter().rposition(is_atom).ok_or(BadSequence)?;
        if let Element::Atom { taken } = &mut self.queue[index] {
            *taken = !*taken;
        }
        let later = self.queue.split_off(index + 1);
        self.queue.extend(later.into_iter().filter(|element| !matches!(element, Element::Address(_))));
        Ok(())
    }
}
