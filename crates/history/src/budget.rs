//! Bounds the memory of a live history, by dropping its oldest runs.

use std::collections::{BTreeSet, VecDeque};

use etmdb_core::ThreadId;

use super::history::DropPoint;

/// Returns how many bytes a live history may take: the `chosen` number, or else enough for several full buffers.
pub fn limit(chosen: Option<u64>, buffer_size: u64) -> u64 {
    chosen.unwrap_or(buffer_size.saturating_mul(4).max(256 << 20))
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
