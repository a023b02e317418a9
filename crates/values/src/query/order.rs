//! Which of two instructions ran first, where they are in different threads.

use std::ops::RangeInclusive;
use std::rc::Rc;

use etmdb_core::ThreadId;
use etmdb_history::{Histories, Position};

use crate::path::{Moment, Timeline};

/// The order of the threads' instructions: exact if they took turns, and otherwise as far as timestamps show it.
#[derive(Clone)]
pub struct Order<'a> {
    pub(super) histories: &'a Histories,
    pub(super) timeline: Option<Rc<Timeline>>,
}

impl Order<'_> {
    /// Returns when the instruction at a position ran, at the earliest and the latest. The unit means nothing else.
    pub fn time(&self, (thread, position): (ThreadId, Position)) -> RangeInclusive<u64> {
        if let Some(timeline) = &self.timeline {
            let Moment(moment) = timeline.moment(thread, position).unwrap_or(timeline.end());
            return moment..=moment;
        }
        let Some(history) = self.histories.get(thread) else { return 0..=u64::MAX };
        let earliest = history.time_at(position);
        let next = history.time_at(history.position_at(earliest));
        earliest..=if next > earliest { next } else { u64::MAX }
    }

    /// Whether one instruction ran before another, if that is known.
    pub fn is_before(&self, one: (ThreadId, Position), other: (ThreadId, Position)) -> Option<bool> {
        if one.0 == other.0 {
            return Some(one.1 < other.1);
        }
        let (one, other) = (self.time(one), self.time(other));
        if one.end() < other.start() { Some(true) } else { (other.end() < one.start()).then_some(false) }
    }

    /// Returns the first position of a thread that cannot have run before an instruction.
    pub fn first_after(&self, thread: ThreadId, place: (ThreadId, Position)) -> Option<Position> {
        let (history, latest) = (self.histories.get(thread)?, *self.time(place).end());
        match &self.timeline {
            _ if thread == place.0 => Some(place.1),
            Some(timeline) => timeline.position(thread, Moment(latest)),
            None if history.position_at(latest) == history.last() => Some(history.end()),
            None => Some(history.position_at(latest)),
        }
    }
}
