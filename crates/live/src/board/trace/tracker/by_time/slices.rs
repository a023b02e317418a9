//! When each thread was on each CPU, and when it may have run unseen.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_core::ThreadId;
use etmdb_decode::Loss;

use crate::board::trace::event::Time;
use crate::board::trace::tracker::delivery::Delivery;
use crate::board::trace::tracker::policy::Origin;

/// Beyond this many in a run, a thread's losses are merged, so that they cannot fill our memory.
const MOST_LOSSES: usize = 1024;

/// A stay of one thread on one CPU.
#[derive(Clone, Copy)]
pub struct TimeSlice {
    pub thread: ThreadId,
    pub cpu: u32,
    /// The tracer and the sink were started after this, and before `arrival`.
    pub start: Time,
    pub arrival: Option<Time>,
    /// They were stopped after this. The kernel does not report it of an event that is disabled on its CPU.
    pub departure: Option<Time>,
    /// It is `Time::MAX` while the slice lasts.
    pub end: Time,
}

impl TimeSlice {
    /// Returns a slice of the record's thread and CPU, of which only the bounds are known.
    pub fn new(Origin { cpu, thread, .. }: Origin, start: Time, end: Time) -> Self {
        Self { thread, cpu, start, arrival: None, departure: None, end }
    }

    pub fn is_open(&self) -> bool {
        self.end == Time::MAX
    }

    /// Returns the time in which the slice is known to have held its sink.
    pub fn hold(&self) -> Range<Time> {
        let start = self.arrival.unwrap_or(self.end);
        start..self.departure.unwrap_or(start)
    }
}

/// The slice that made a sink deliver its trace, and when it did.
pub struct Flush {
    pub slice: TimeSlice,
    pub time: Time,
}

pub type TimedDelivery = Delivery<Flush>;

/// The times in which each thread may have run unseen.
#[derive(Default)]
pub struct Losses(pub BTreeMap<ThreadId, Vec<(Range<Time>, Loss)>>);

impl Losses {
    pub fn add(&mut self, thread: ThreadId, span: Range<Time>, loss: Loss) {
        let losses = self.0.entry(thread).or_default();
        let is_full = losses.len() >= MOST_LOSSES;
        match losses.last_mut() {
            Some((last, _)) if is_full => *last = last.start.min(span.start)..last.end.max(span.end),
            _ => losses.push((span, loss)),
        }
    }
}
