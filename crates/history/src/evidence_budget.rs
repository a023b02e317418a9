//! Bounds the memory of the snapshots and system calls in a journal.
//!
//! They are dropped with their run, like every entry. But they can take a hundred times as much as its trace, so each
//! kind also has a limit of its own, and the path is not given up to make room for values.

use etmdb_capture::Entry;
use etmdb_capture::system_calls::Call;

/// The memory that one kind of entry takes.
#[derive(Clone, Copy)]
struct Account {
    /// Returns what an entry takes, if it is of this kind.
    bytes_of: fn(&Entry) -> Option<u64>,
    bytes: u64,
}

impl Account {
    /// Adds to `excess` the indexes of the oldest entries that must go for the rest to fit in `limit`.
    ///
    /// That takes a pass over the journal, so it makes room for more than is needed, but not from `recent` on.
    fn find_excess(&self, entries: &[Entry], limit: u64, recent: usize, excess: &mut Vec<usize>) {
        if self.bytes <= limit {
            return;
        }
        let mut left = self.bytes;
        for (index, entry) in entries.iter().enumerate() {
            let goal = if index < recent { limit - limit / 8 } else { limit };
            if left <= goal {
                break;
            }
            if let Some(bytes) = (self.bytes_of)(entry) {
                left -= bytes;
                excess.push(index);
            }
        }
    }
}

/// The memory that the snapshots and system calls of a journal take.
pub(super) struct EvidenceBudget {
    snapshots: Account,
    syscalls: Account,
}

impl Default for EvidenceBudget {
    fn default() -> Self {
        let snapshot =
            |entry: &Entry| if let Entry::Snapshot { new_bytes, .. } = entry { Some(*new_bytes) } else { None };
        let syscall = |entry: &Entry| if let Entry::Syscall(call) = entry { Some(call.bytes()) } else { None };
        Self { snapshots: Account { bytes_of: snapshot, bytes: 0 }, syscalls: Account { bytes_of: syscall, bytes: 0 } }
    }
}

impl EvidenceBudget {
    /// Counts an entry that has joined the journal.
    pub fn add(&mut self, entry: &Entry) {
        for account in [&mut self.snapshots, &mut self.syscalls] {
            account.bytes += (account.bytes_of)(entry).unwrap_or(0);
        }
    }

    /// Stops counting an entry that has left the journal.
    pub fn remove(&mut self, entry: &Entry) {
        for account in [&mut self.snapshots, &mut self.syscalls] {
            account.bytes -= (account.bytes_of)(entry).unwrap_or(0);
        }
    }

    pub fn snapshot_bytes(&self) -> u64 {
        self.snapshots.bytes
    }

    /// Returns the indexes of the entries that must go, in order. Those from `recent` on go only if they must.
    pub fn excess(&self, entries: &[Entry], snapshot_limit: u64, recent: usize) -> Vec<usize> {
        let mut excess = Vec::new();
        self.snapshots.find_excess(entries, snapshot_limit, recent, &mut excess);
        self.syscalls.find_excess(entries, Call::MEMORY_LIMIT, recent, &mut excess);
        excess.sort_unstable();
        excess
    }
}
