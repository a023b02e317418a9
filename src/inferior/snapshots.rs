//! The states that a live process had at its stops, from which past values are worked out.

use std::collections::VecDeque;
use std::rc::Rc;

use etmdb_capture::ProcessState;
use etmdb_history::Histories;
use etmdb_live::{Copier, Process};
use etmdb_values::Snapshot;

/// A copy of memory is paid for by the trace since the last, so that stops do not cost more as the process grows.
const BYTES_PER_INSTRUCTION: usize = 8;
/// What may be spent ahead of that, on the first few stops.
const ADVANCE: usize = 64 << 20;
/// The cost of listing the process's memory, in bytes that could be copied in that time.
const OVERHEAD: usize = 4 << 20;
/// About what a snapshot takes without its copies.
const SNAPSHOT_SIZE: usize = 256;

/// The snapshots of one process. Together they take about half of the limit on its history, at most.
#[derive(Default)]
pub(super) struct Snapshots {
    /// The snapshots, oldest first, each with the memory that it adds.
    list: VecDeque<(Snapshot, usize)>,
    /// The sum of that memory.
    changes: usize,
    /// How many of the oldest have lost their copies.
    emptied: usize,
    copier: Copier,
    /// What the copies have cost, in bytes, that the trace has not yet paid for.
    debt: usize,
    /// The sum of the threads' instruction numbers when the debt was last worked out.
    instructions: u64,
    /// Whether the client has changed the process since it stopped.
    is_edited: bool,
    /// The auxiliary vector, kept for when the process has ended.
    auxv: Vec<u8>,
}

impl Snapshots {
    /// Returns the snapshots, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Snapshot> {
        self.list.iter().map(|(snapshot, _)| snapshot)
    }

    /// Returns the auxiliary vector as it was at the last snapshot.
    pub fn auxv(&self) -> &[u8] {
        &self.auxv
    }

    /// Returns about how much memory they take.
    pub fn bytes(&self) -> u64 {
        (self.changes + self.copier.cost + self.list.len() * SNAPSHOT_SIZE) as u64
    }

    /// Takes a snapshot before the client's first change to the process at this stop.
    pub fn before_edit(&mut self, process: &mut dyn Process, histories: &Histories, history_limit: u64) {
        if !self.is_edited {
            self.is_edited = true;
            self.add(process, histories, copy_limit(history_limit));
        }
    }

    /// Completes the snapshot of a stop at which the process was changed, or else takes one if it has been paid for.
    pub fn before_run(&mut self, process: &mut dyn Process, histories: &Histories, history_limit: u64) {
        let limit = copy_limit(history_limit);
        let instructions = histories.iter().map(|(_, history)| history.end().0).sum::<u64>();
        let new = instructions.saturating_sub(self.instructions);
        self.instructions = instructions;
        self.debt = self.debt.saturating_sub((new as usize).saturating_mul(BYTES_PER_INSTRUCTION));
        self.drop_before(histories);
        let was_edited = std::mem::take(&mut self.is_edited);
        if was_edited && !self.list.is_empty() {
            let (state, size) = self.copy(process, limit);
            if let Some((snapshot, own)) = self.list.back_mut() {
                snapshot.departure = state;
                *own += size;
            }
            self.emptied = self.emptied.min(self.list.len() - 1);
            self.trim(limit);
        } else if self.list.is_empty() || new > 0 && self.debt <= ADVANCE {
            self.add(process, histories, limit);
        }
    }

    /// Copies the process. Also returns how much memory the copy adds.
    fn copy(&mut self, process: &mut dyn Process, limit: u64) -> (Option<Rc<ProcessState>>, usize) {
        let (state, size) = self.copier.copy(process, usize::try_from(limit).unwrap_or(usize::MAX));
        // The first is counted apart, since its pages live on in the later ones.
        let size = if self.list.is_empty() { 0 } else { size };
        self.debt += self.copier.cost + OVERHEAD;
        self.changes += size;
        (Some(Rc::new(state)), size)
    }

    fn add(&mut self, process: &mut dyn Process, histories: &Histories, limit: u64) {
        let (state, size) = self.copy(process, limit);
        self.auxv = process.auxv().unwrap_or_default();
        self.list.push_back((Snapshot::now(histories, state), size));
        self.trim(limit);
    }

    /// Drops the oldest copies. A snapshot stays, since the client may have changed the process there.
    fn trim(&mut self, limit: u64) {
        while self.changes as u64 > limit
            && let Some((snapshot, own)) = self.list.get_mut(self.emptied)
        {
            self.changes -= std::mem::take(own);
            self.emptied += 1;
            snapshot.arrival = None;
            snapshot.departure = None;
        }
    }

    /// Drops each snapshot whose successor is no later than the start of any history. Until then a thread that has
    /// kept more than the others needs it, since the client may have changed that thread there.
    fn drop_before(&mut self, histories: &Histories) {
        let precedes_all = |(snapshot, _): &(Snapshot, usize)| {
            histories.iter().all(|(id, history)| snapshot.positions.get(&id).is_none_or(|&at| at <= history.first()))
        };
        while self.list.get(1).is_some_and(precedes_all)
            && let Some((_, own)) = self.list.pop_front()
        {
            self.changes -= own;
            self.emptied = self.emptied.saturating_sub(1);
        }
    }
}

/// Returns the limit on one copy, and on what the copies have that is not in the oldest.
fn copy_limit(history_limit: u64) -> u64 {
    history_limit / 4
}

#[cfg(test)]
mod tests {
    use etmdb_capture::Journal;
    use etmdb_core::ThreadId;
    use etmdb_history::{Attribution, Position};

    use super::*;

    /// How many of the snapshots stay. Each list has a position for each thread, from the first.
    fn kept(stops: &[&[u64]], starts: &[u64]) -> usize {
        let ids = || (1..).map(ThreadId);
        let mut histories = Histories::new(Attribution::ByContext);
        histories.replay(&Journal { first_numbers: ids().zip(starts.iter().copied()).collect(), entries: Vec::new() });
        let snapshot = |stop: &&[u64]| {
            let positions = ids().zip(stop.iter().copied().map(Position)).collect();
            (Snapshot { positions, arrival: None, departure: None }, 0)
        };
        let mut snapshots = Snapshots { list: stops.iter().map(snapshot).collect(), ..Snapshots::default() };
        snapshots.drop_before(&histories);
        snapshots.list.len()
    }

    #[test]
    fn a_snapshot_from_before_any_thread_ran_goes_with_the_oldest_history() {
        let stops: [&[u64]; 4] = [&[], &[10], &[20], &[30]];
        assert_eq!([1, 10, 25].map(|start| kept(&stops, &[start])), [4, 3, 2]);
    }

    #[test]
    fn a_snapshot_stays_while_any_thread_has_history_around_it() {
        let stops: [&[u64]; 3] = [&[10, 10], &[20, 20], &[30, 30]];
        assert_eq!([[5, 99], [20, 99], [30, 99]].map(|starts| kept(&stops, &starts)), [3, 2, 1]);
    }
}
