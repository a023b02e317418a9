//! What a replay is given.

use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::{LogState, ProcessState};
use etmdb_core::{ThreadId, Watch};
use etmdb_history::{Course, Histories, History, Parts, Position};
use rangemap::RangeSet;

use super::bounds::Bounds;
use super::memory::WatchedRange;
use super::partial::Processor;
use crate::evidence::{Evidence, Snapshot, Syscalls};
use crate::path::Moment;

/// All that is known of a process.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub histories: &'a Histories,
    pub evidence: &'a Evidence,
}

/// All that a process did from a snapshot that has a log to the next snapshot.
pub struct Epoch {
    /// Its moments. They count the instructions of all threads, so they do not depend on the order of those.
    pub span: Range<Moment>,
    pub parts: Parts,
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

    /// Returns the epoch between two consecutive snapshots, if it has instructions and the histories have them all.
    pub fn new(Sources { histories, evidence }: Sources<'_>, first: &Snapshot, last: &Snapshot) -> Option<Self> {
        let (departure, arrival) = (first.departure.clone()?, last.arrival.clone());
        let (mut span, mut parts) = (Moment(0)..Moment(0), Parts::new());
        for (thread, history) in histories.iter() {
            let [start, end] = [first, last].map(|snapshot| position_at(snapshot, thread, history));
            let part = start?..end?.max(start?);
            span = Moment(span.start.0 + (part.start - history.first()))
                ..Moment(span.end.0 + (part.end - history.first()));
            let has_state = [Some(&departure), arrival.as_ref()]
                .into_iter()
                .flatten()
                .any(|state| state.threads.contains_key(&thread));
            // A thread may also have come and gone with all its trace lost.
            if !part.is_empty() || has_state || !history.gap_before(part.start).is_empty() {
                parts.insert(thread, part);
            }
        }
        let processor = Processor::of(evidence);
        let (log, unwritten) = (departure.log.clone()?, arrival.as_deref().map(unwritten).unwrap_or_default());
        (!span.is_empty()).then_some(Self { span, parts, departure, log, arrival, processor, unwritten })
    }

    pub fn course(&self, histories: &Histories) -> Course {
        histories.course(&self.parts, [Some(&self.departure), self.arrival.as_ref()])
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

    /// Returns the values that a word of the kernel's clocks can have had for a thread after so many calls, going by a
    /// stop before and one after.
    pub fn clock_word(&self, log: &Syscalls, (thread, count): (ThreadId, u64), address: u64) -> Option<Bounds> {
        let before = [log.get(thread, count).map(|call| &call.clocks[1]), Some(&self.log.clocks)];
        let after = [log.get(thread, count + 1).map(|call| &call.clocks[0]), self.last_log().map(|log| &log.clocks)];
        let pairs = before.into_iter().flat_map(|before| after.map(|after| before?.values_until(after?, address)));
        let narrowest = pairs.flatten().min_by_key(|values| values.end() - values.start())?;
        Bounds::covering([narrowest.into_inner().into()])
    }

    /// Returns where the log stood at its end.
    pub fn last_log(&self) -> Option<&LogState> {
        self.arrival.as_ref()?.log.as_ref()
    }
}

/// Returns where a thread stood at a snapshot, unless some of what it ran afterwards has been dropped.
fn position_at(snapshot: &Snapshot, thread: ThreadId, history: &History) -> Option<Position> {
    let position = snapshot.positions.get(&thread).copied().unwrap_or(Position::FIRST).min(history.end());
    if history.instructions() == 0 { Some(history.end()) } else { (position >= history.first()).then_some(position) }
}

/// Returns the memory that the recorder knows nothing to have written since the snapshot before this one.
fn unwritten(arrival: &ProcessState) -> RangeSet<u64> {
    let mut unwritten = arrival.unwritten.clone();
    // A call's write counts at its SVC, though it may come after the snapshot.
    for range in arrival.log.iter().flat_map(|log| log.calls_in_progress.values()).flat_map(RangeSet::iter) {
        unwritten.remove(range.clone());
    }
    unwritten
}
