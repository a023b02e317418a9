//! What a replay is given.

use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::{LogState, ProcessState};
use etmdb_core::Watch;
use etmdb_history::Histories;
use rangemap::RangeSet;

use super::memory::WatchedRange;
use super::partial::Processor;
use crate::evidence::{Evidence, Interval};
use crate::path::{Moment, Timeline};

/// All that is known of a process.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub histories: &'a Histories,
    pub evidence: &'a Evidence,
    /// The order of all its threads' instructions.
    pub timeline: &'a Timeline,
}

/// The part of a timeline from a snapshot that has a log to the next snapshot.
pub struct Epoch {
    pub span: Range<Moment>,
    pub departure: Arc<ProcessState>,
    pub log: LogState,
    /// The state at its end, unless the process did not last that long.
    pub arrival: Option<Arc<ProcessState>>,
    pub processor: Processor,
    /// The memory that none of it can have written.
    unwritten: RangeSet<u64>,
}

impl Epoch {
    /// How many instructions a replay runs between two checkpoints, and before it can be interrupted.
    const STRETCH: u64 = 1 << 21;

    /// Returns an interval as an epoch, if it can be replayed.
    pub fn new(interval: &Interval<'_>, evidence: &Evidence) -> Option<Self> {
        let departure = interval.departure()?.clone();
        let processor = Processor {
            signature_bits: evidence.platform().signature_bits,
            system_registers: evidence.system_registers.clone(),
        };
        let (span, log, arrival) = (interval.span.clone(), departure.log.clone()?, interval.arrival().cloned());
        Some(Self { span, departure, log, arrival, processor, unwritten: interval.unwritten() })
    }

    /// Whether it may have made the kind of access that is watched, as far as the recorder can tell.
    pub fn may_touch(&self, WatchedRange { range, watch }: &WatchedRange) -> bool {
        *watch != Watch::Write || self.unwritten.gaps(range).next().is_some()
    }

    /// Returns the stretch that holds a moment.
    pub fn stretch(&self, moment: Moment) -> Range<Moment> {
        let start = moment.0 - (moment.0 - self.span.start.0) % Self::STRETCH;
        Moment(start)..Moment(start + Self::STRETCH).min(self.span.end)
    }

    /// Returns where the log stood at its end.
    pub fn last_log(&self) -> Option<&LogState> {
        self.arrival.as_ref()?.log.as_ref()
    }
}
