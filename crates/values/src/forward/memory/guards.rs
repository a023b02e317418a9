//! The addresses at which an access needs care: those that may change unseen, and those that are watched.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_core::{Address, ThreadId, Watch};
use etmdb_history::Position;
use rangemap::{RangeMap, RangeSet};

use crate::forward::loss::Cause;
use crate::interpreter::intersect;
use crate::path::Moment;

/// What a system call may write while other threads run.
#[derive(Clone)]
pub struct PendingOutputs {
    pub ranges: RangeSet<u64>,
    /// The parts that those threads have stored to, before or after the kernel did.
    pub contested: RangeSet<u64>,
}

/// The memory that may change with no store in the trace.
#[derive(Clone, Default)]
pub struct Guards {
    /// What the log says may change at any time, for now.
    pub volatile: RangeMap<u64, Cause>,
    /// What is not trusted anywhere in the epoch.
    pub withheld: RangeMap<u64, Cause>,
    pub pending: BTreeMap<ThreadId, PendingOutputs>,
    /// What has been given its value from the next snapshot. It is known, but a store to it must be noticed.
    pub foreseen: RangeSet<u64>,
}

impl Guards {
    /// Returns why a byte may be changing, if it may.
    pub fn cause_at(&self, address: u64) -> Option<Cause> {
        let is_pending = || self.pending.values().any(|outputs| outputs.ranges.contains(&address));
        let cause = self.volatile.get(&address).or(self.withheld.get(&address)).copied();
        cause.or_else(|| is_pending().then_some(Cause::CallInProgress))
    }

    /// Returns the guarded ranges that reach into `range`.
    pub fn overlapping<'a>(&'a self, range: &'a Range<u64>) -> impl Iterator<Item = &'a Range<u64>> {
        let lasting = self.volatile.overlapping(range).chain(self.withheld.overlapping(range)).map(|(own, _)| own);
        lasting
            .chain(self.foreseen.overlapping(range))
            .chain(self.pending.values().flat_map(move |outputs| outputs.ranges.overlapping(range)))
    }

    /// Notes a write that is not that of a pending call.
    pub fn note_write(&mut self, range: &Range<u64>) {
        for PendingOutputs { ranges, contested } in self.pending.values_mut() {
            contested.extend(ranges.overlapping(range).map(|own| own.start.max(range.start)..own.end.min(range.end)));
        }
    }
}

/// Memory to search for accesses to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WatchedRange {
    pub range: Range<u64>,
    pub watch: Watch,
}

/// An instruction that has touched what is watched, or may have.
#[derive(Clone, Copy, Debug)]
pub struct Finding {
    pub moment: Moment,
    /// The index of the range that it has touched, or `None` if it only may have touched one.
    pub hit: Option<usize>,
}

/// The instructions in a gap that have touched what is watched, or may have.
#[derive(Clone, Copy, Debug)]
pub struct GapFinding {
    pub thread: ThreadId,
    /// The position after the gap.
    pub position: Position,
    /// The addresses of the first and the last of them.
    pub pcs: [Address; 2],
    /// The index of the watched range that they have touched, if that is certain.
    pub hit: Option<usize>,
}

/// The ranges that are watched, and the accesses to them so far.
#[derive(Default)]
pub struct Watcher {
    pub ranges: Vec<WatchedRange>,
    /// The findings in order, with at most one for each instruction.
    pub findings: Vec<Finding>,
}

impl Watcher {
    /// Notes an access of the kind `access` that lies within `range`. `is_certain` says that it covers all of it.
    pub fn note(&mut self, moment: Moment, range: &Range<u64>, access: Watch, is_certain: bool) {
        let counts = |watched: &WatchedRange| watched.watch == access || watched.watch == Watch::Access;
        let found = self.ranges.iter().position(|watched| counts(watched) && intersect(&watched.range, range));
        let Some(index) = found else { return };
        let hit = is_certain.then_some(index);
        match self.findings.last_mut() {
            Some(last) if last.moment == moment => last.hit = last.hit.or(hit),
            _ => self.findings.push(Finding { moment, hit }),
        }
    }
}
