//! Bounds the memory of a live history, by dropping its oldest runs or epochs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use etmdb_core::ThreadId;

use super::history::DropPoint;

/// Returns the limit on one snapshot that starts no epoch, and on what such snapshots do not share, given the limit on
/// the whole history. Together they thus take half of that at most.
pub fn snapshot_limit(history_limit: u64) -> u64 {
    history_limit / 4
}

/// What is dropped as one: an epoch, or else what the process did from one stop to the next.
#[derive(Default)]
pub(super) struct ProcessRun {
    /// How many entries of the journal it is.
    pub entries: usize,
    /// The bytes that they and their index take.
    bytes: u64,
    /// Where the threads that it added to had got to.
    pub cuts: BTreeMap<ThreadId, DropPoint>,
}

/// The memory that each run of a live process takes.
#[derive(Default)]
pub(super) struct Budget {
    runs: VecDeque<ProcessRun>,
    /// Whether the newest run is an epoch that goes on through stops.
    is_in_epoch: bool,
    /// The sums over `runs`.
    entries: usize,
    bytes: u64,
    /// The bytes that have been added since the last stop, and the threads that they were added to.
    spent: u64,
    changed: BTreeSet<ThreadId>,
}

impl Budget {
    pub fn spend(&mut self, bytes: u64) {
        self.spent += bytes;
    }

    pub fn note_change(&mut self, thread: ThreadId) {
        self.changed.insert(thread);
    }

    pub fn bytes(&self) -> u64 {
        self.bytes + self.spent
    }

    /// Notes a stop, which ends the run under way unless that is an epoch. The journal now has this many `entries`.
    pub fn note_stop(&mut self, entries: usize, cut: impl Fn(ThreadId) -> Option<DropPoint>) {
        if !self.is_in_epoch {
            self.runs.push_back(ProcessRun::default());
        }
        let Some(run) = self.runs.back_mut() else { return };
        let old_cuts = run.cuts.len();
        let changed = std::mem::take(&mut self.changed).into_iter();
        run.cuts.extend(changed.filter_map(|thread| Some((thread, cut(thread)?))));
        let overhead = size_of::<ProcessRun>() + (run.cuts.len() - old_cuts) * size_of::<(ThreadId, DropPoint)>();
        let bytes = std::mem::take(&mut self.spent) + overhead as u64;
        run.entries += entries - self.entries;
        run.bytes += bytes;
        self.entries = entries;
        self.bytes += bytes;
    }

    /// Begins an epoch. It must follow [`Self::note_stop`].
    pub fn begin_epoch(&mut self) {
        self.runs.push_back(ProcessRun::default());
        self.is_in_epoch = true;
    }

    pub fn is_in_epoch(&self) -> bool {
        self.is_in_epoch
    }

    /// Ends an epoch that no other follows at once. It must follow [`Self::note_stop`].
    pub fn end_epoch(&mut self) {
        self.is_in_epoch = false;
    }

    /// Returns the index of the first entry of the newest run that has ended.
    pub fn newest_run_start(&self) -> usize {
        self.entries - self.runs.back().map_or(0, |run| run.entries)
    }

    /// Notes that entries which cost it nothing have left the journal from these indexes, which are in order.
    pub fn remove_entries(&mut self, mut indexes: &[usize]) {
        let mut end = 0;
        for run in &mut self.runs {
            end += run.entries;
            let count = indexes.partition_point(|&index| index < end);
            indexes = &indexes[count..];
            run.entries -= count;
            self.entries -= count;
        }
    }

    /// Takes out the runs that must go. The newest stays, and so does the last whole epoch before one that has just
    /// begun.
    ///
    /// Dropping costs as much as what is kept, so it makes room for many more stops at once.
    pub fn excess(&mut self, limit: u64) -> Vec<ProcessRun> {
        if self.bytes <= limit {
            return Vec::new();
        }
        let whole = self.runs.iter().rev().skip(1).position(|run| !run.cuts.is_empty());
        let kept = if self.is_in_epoch { whole.map_or(1, |index| index + 2) } else { 1 };
        let mut dropped = Vec::new();
        while self.bytes > limit - limit / 8
            && self.runs.len() > kept
            && let Some(run) = self.runs.pop_front()
        {
            self.entries -= run.entries;
            self.bytes -= run.bytes;
            dropped.push(run);
        }
        dropped
    }
}
