//! Decides when to copy a live process at its stops, and makes the journal's entries for that.

use etmdb_capture::Entry;
use etmdb_history::{Histories, snapshot_limit};
use etmdb_live::{Copier, Process};

/// A copy of memory is paid for by the trace since the last, so that stops do not cost more as the process grows.
const BYTES_PER_INSTRUCTION: usize = 8;
/// What may be spent ahead of that, on the first few stops.
const ADVANCE: usize = 64 << 20;
/// The cost of listing the process's memory, in bytes that could be copied in that time.
const OVERHEAD: usize = 4 << 20;
/// About what a snapshot takes without its pages.
const SNAPSHOT_SIZE: u64 = 256;

/// Takes the snapshots of one process.
#[derive(Default)]
pub(super) struct Snapshotter {
    copier: Copier,
    has_taken_one: bool,
    /// What the copies have cost, in bytes, that the trace has not yet paid for.
    debt: usize,
    /// The sum of the threads' instruction numbers when the debt was last worked out.
    instructions: u64,
    /// Whether the client has changed the process since it stopped.
    is_edited: bool,
}

impl Snapshotter {
    /// Returns the size of the last copy. The journal counts only what each snapshot adds to the one before.
    pub fn bytes(&self) -> u64 {
        self.copier.cost as u64
    }

    /// Returns a snapshot and an edit, if the client is about to make its first change to the process at this stop.
    pub fn before_edit(&mut self, process: &mut dyn Process, history_limit: u64) -> Vec<Entry> {
        if self.is_edited {
            return Vec::new();
        }
        self.is_edited = true;
        vec![self.take(process, history_limit), Entry::edit()]
    }

    /// Returns a snapshot if the process has been changed at this stop, or if the trace has paid for one.
    pub fn before_run(&mut self, process: &mut dyn Process, histories: &Histories, history_limit: u64) -> Vec<Entry> {
        let instructions = histories.iter().map(|(_, history)| history.end().0).sum::<u64>();
        let new = instructions.saturating_sub(self.instructions);
        self.instructions = instructions;
        self.debt = self.debt.saturating_sub((new as usize).saturating_mul(BYTES_PER_INSTRUCTION));
        let is_due = self.is_edited || !self.has_taken_one || new > 0 && self.debt <= ADVANCE;
        self.is_edited = false;
        if is_due { vec![self.take(process, history_limit)] } else { Vec::new() }
    }

    fn take(&mut self, process: &mut dyn Process, history_limit: u64) -> Entry {
        let limit = usize::try_from(snapshot_limit(history_limit)).unwrap_or(usize::MAX);
        let (state, size) = self.copier.copy(process, limit);
        // The first is counted apart, since its pages live on in the later ones.
        let new_bytes = if self.has_taken_one { size as u64 } else { 0 } + SNAPSHOT_SIZE;
        self.has_taken_one = true;
        self.debt += self.copier.cost + OVERHEAD;
        Entry::snapshot(state, new_bytes)
    }
}
