//! One thread's part of a timeline.

use std::ops::Range;

use etmdb_core::ThreadId;
use etmdb_decode::Gap;
use etmdb_history::{History, Position};
use etmdb_values::KernelEvent;

use crate::report::activations::Activation;

/// One thread's calls within the window.
pub struct Track<'a> {
    pub thread: ThreadId,
    pub history: &'a History,
    pub positions: Range<Position>,
    pub calls: Vec<Activation>,
    /// The system calls and signals, in order.
    pub events: Vec<KernelEvent>,
    pub stamps: Timestamps,
}

impl Track<'_> {
    /// Returns the gaps within the window, each by the position just after it.
    pub fn gaps(&self) -> impl Iterator<Item = (Position, &[Gap])> {
        self.history.gaps_between(self.positions.start - 1, self.positions.end)
    }

    /// Returns whether the window leaves out some of the history.
    pub fn is_cut(&self) -> bool {
        self.positions != (self.history.first()..self.history.end())
    }

    /// Returns the words that say which instructions are shown.
    pub fn extent(&self) -> String {
        let shown = format!("instructions {} to {}", self.positions.start, self.positions.end - 1);
        if self.is_cut() { format!("{shown} of {} to {}", self.history.first(), self.history.end() - 1) } else { shown }
    }
}

/// One thread's timestamps, each by the position just after it. Neither ever decreases.
pub struct Timestamps(pub Vec<(Position, u64)>);

impl Timestamps {
    /// Takes the timestamps of these positions. There are none if the order of the history is not that of time.
    pub fn new(history: &History, positions: Range<Position>) -> Self {
        let stamps = history.timestamps(positions);
        let is_ordered = stamps.is_sorted_by_key(|&(_, time)| time)
            && !history.gaps().any(|(_, causes)| causes.contains(&Gap::Unordered));
        Self(if is_ordered { stamps } else { Vec::new() })
    }

    /// Returns the last timestamp before the instruction at `position`.
    pub fn before(&self, position: Position) -> Option<(Position, u64)> {
        self.0[..self.0.partition_point(|&(at, _)| at <= position)].last().copied()
    }

    /// Returns the first timestamp after the instruction at `position`.
    pub fn after(&self, position: Position) -> Option<(Position, u64)> {
        self.0.get(self.0.partition_point(|&(at, _)| at <= position)).copied()
    }
}
