//! Bounds the memory of a live history, by dropping its oldest runs.

use std::collections::{BTreeSet, VecDeque};

use etmdb_core::ThreadId;

use super::history::DropPoint;

/// Returns how many bytes a live history may take: the `chosen` number, or else enough for several full buffers.
pub fn limit(chosen: Option<u64>, buffer_size: u64) -> u64 {
    chosen.unwrap_or(buffer_size.saturating_mul(4).max(256 << 20))
}

/// Returns the limit on one snapshot, and on what the snapshots do not share, given the limit on the whole history.
/// Together they thus take half of that at most.
pub fn snapshot_limit(history_limit: u64) -> u64 {
    history_limit / 4
}

/// What the process did from one stop to the next.
pub(super) struct ProcessRun {
    /// How many entries of the journal it is.
    pub entries: usize,
    /// The bytes that they and their index take.
    bytes: u64,
    /// Where the threads that it added to had got to.
    pub cuts: Vec<(ThreadId, DropPoint)>,
}

/// The memory that each run of a live process takes.
#[derive(Default)]
pub(super) struct Budget {
    runs: VecDeque<ProcessRun>,
    /// The sums over `runs`.
    entries: usize,
    bytes: u64,
    /// The bytes that the run under way has added, and the threads that it has added to.
    spent: u64,
    changed: BTreeSet<ThreadId>,
}

impl Budget {
    pub fn spend(&mut self, bytes: usize) {
        self.spent += bytes as u64;
    }

    pub fn note_change(&mut self, thread: ThreadId) {
        self.changed.insert(thread);
    }

    pub fn bytes(&self) -> u64 {
        self.bytes + self.spent
    }

    /// Ends the run under way. The journal now has this many `entries`.
    pub fn end_run(&mut self, entries: usize, cut: impl Fn(ThreadId) -> Option<DropPoint>) {
        let changed = std::mem::take(&mut self.changed).into_iter();
        let cuts: Vec<_> = changed.filter_map(|thread| Some((thread, cut(thread)?))).collect();
        let bytes = std::mem::take(&mut self.spent) + (size_of::<ProcessRun>() + size_of_val(&cuts[..])) as u64;
        self.runs.push_back(ProcessRun { entries: entries - self.entries, bytes, cuts });
        self.entries = entries;
        self.bytes += bytes;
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

    /// Takes out the runs that must go, which never include the newest.
    ///
    /// Dropping costs as much as what is kept, so it makes room for many more stops at once.
    pub fn excess(&mut self, limit: u64) -> Vec<ProcessRun> {
        let goal = if self.bytes > limit { limit - limit / 8 } else { limit };
        let mut dropped = Vec::new();
        while self.bytes > goal
            && self.runs.len() > 1
            && let Some(run) = self.runs.pop_front()
        {
            self.entries -= run.entries;
            self.bytes -= run.bytes;
            dropped.push(run);
        }
        dropped
    }
}
