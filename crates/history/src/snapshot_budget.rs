//! Bounds the memory of the snapshots that start no epoch, as a board's do not.
//!
//! They are dropped with their run, like every entry. But they can take a hundred times as much as its trace, so they
//! also have a limit of their own, and the path is not given up to make room for them.

use etmdb_capture::Entry;

/// The memory that those snapshots take.
#[derive(Default)]
pub(super) struct SnapshotBudget {
    pub bytes: u64,
}

impl SnapshotBudget {
    /// Returns what an entry takes, if it is such a snapshot.
    pub fn cost(entry: &Entry) -> Option<u64> {
        match entry {
            Entry::Snapshot { replaced_bytes, .. } if !entry.starts_epoch() => Some(*replaced_bytes),
            _ => None,
        }
    }

    /// Stops counting an entry that has left the journal.
    pub fn remove(&mut self, entry: &Entry) {
        self.bytes -= Self::cost(entry).unwrap_or(0);
    }

    /// Returns the indexes of the oldest snapshots that must go for the rest to fit in `limit`.
    ///
    /// That takes a pass over the journal, so it makes room for more than is needed, but not from `recent` on.
    pub fn excess(&self, entries: &[Entry], limit: u64, recent: usize) -> Vec<usize> {
        let (mut excess, mut left) = (Vec::new(), self.bytes);
        if left <= limit {
            return excess;
        }
        for (index, entry) in entries.iter().enumerate() {
            let goal = if index < recent { limit - limit / 8 } else { limit };
            if left <= goal {
                break;
            }
            if let Some(bytes) = Self::cost(entry) {
                left -= bytes;
                excess.push(index);
            }
        }
        excess
    }
}
