//! Decides when to copy a live process, and makes the journal's entries for that.

use std::time::{Duration, Instant};

use etmdb_capture::Entry;
use etmdb_history::{Histories, snapshot_limit};
use etmdb_live::{Copier, EpochLength, Process};

/// A copy of memory is paid for by the trace since the last, so that stops do not cost more as the process grows.
const BYTES_PER_INSTRUCTION: usize = 8;
/// What may be spent ahead of that, on the first few stops.
const ADVANCE: usize = 64 << 20;
/// The cost of listing the process's memory, in bytes that could be copied in that time.
const OVERHEAD: usize = 4 << 20;
/// About what a snapshot takes for each thread, and for each area.
const THREAD_BYTES: usize = 1024;
const AREA_BYTES: usize = 192;

/// How many times as long as a snapshot takes an epoch lasts, at least.
const RUN_TO_PAUSE: u32 = 10;

/// Returns how many bytes of trace and system calls end an epoch, so that a history holds several.
fn epoch_bytes(history_limit: u64) -> u64 {
    (history_limit / 8).max(16 << 10)
}

/// Takes the snapshots of one process.
#[derive(Default)]
pub struct Snapshotter {
    copier: Copier,
    /// How long the last snapshot took, if there has been one.
    last_pause: Option<Duration>,
    /// What the copies have cost, in bytes, that the trace has not yet paid for.
    debt: usize,
    /// The sum of the threads' instruction numbers when the debt was last worked out.
    instructions: u64,
    /// The bytes that the stops of the epoch under way have added to the journal, if there are epochs.
    epoch_bytes: Option<u64>,
    /// Whether the client has changed the process since it stopped.
    is_edited: bool,
}

impl Snapshotter {
    /// Returns the size of the last copy, if that counts against the bound on history, as it does on a board. The
    /// journal counts only what each snapshot replaces of the one before.
    pub fn bytes(&self) -> u64 {
        match (self.epoch_bytes, self.copier.budget) {
            (None, _) => self.copier.cost as u64,
            (Some(_), Some(_)) => self.copier.bytes(),
            (Some(_), None) => 0,
        }
    }

    /// Counts the entries of a stop.
    pub fn note_entries(&mut self, entries: &[Entry]) {
        if let Some(bytes) = &mut self.epoch_bytes {
            *bytes += entries.iter().map(Entry::bytes).sum::<u64>();
        }
    }

    /// Whether there is an epoch, and it has as many entries as it should.
    pub fn is_epoch_full(&self, history_limit: u64) -> bool {
        self.epoch_bytes.is_some_and(|bytes| bytes >= epoch_bytes(history_limit))
    }

    /// Notes that the client is about to change the process. Returns whether that is its first change at this stop.
    pub fn note_edit(&mut self) -> bool {
        !std::mem::replace(&mut self.is_edited, true)
    }

    /// Returns a snapshot if the process has been changed at this stop, if the trace has paid for one, or if the epoch
    /// is full.
    pub fn before_run(&mut self, process: &mut dyn Process, histories: &Histories, history_limit: u64) -> Vec<Entry> {
        let instructions = histories.iter().map(|(_, history)| history.end().0).sum::<u64>();
        let new = instructions.saturating_sub(self.instructions);
        self.instructions = instructions;
        self.debt = self.debt.saturating_sub((new as usize).saturating_mul(BYTES_PER_INSTRUCTION));
        let has_run = new > 0 && self.epoch_bytes != Some(0);
        let is_full = self.is_epoch_full(history_limit);
        let is_due = self.is_edited || self.last_pause.is_none() || has_run && (self.debt <= ADVANCE || is_full);
        self.is_edited = false;
        if is_due { vec![self.take_at_stop(process, history_limit)] } else { Vec::new() }
    }

    /// Returns a snapshot that ends the epoch under way, so that a recording has all that the stopped process has.
    pub fn before_save(&mut self, process: &mut dyn Process, history_limit: u64) -> Option<Entry> {
        if self.epoch_bytes? == 0 && !self.is_edited {
            return None;
        }
        self.is_edited = false;
        Some(self.take_at_stop(process, history_limit))
    }

    /// Returns the rest of an epoch and the snapshot that ends it, if the process has paused for that.
    pub fn end_epoch(&mut self, process: &mut dyn Process, history_limit: u64) -> Option<Vec<Entry>> {
        if !process.is_between_epochs() {
            return None;
        }
        let mut entries = process.take_trace();
        entries.extend(process.take_syscalls());
        entries.push(self.take(process, history_limit));
        Some(entries)
    }

    /// Returns a snapshot of a stopped process, which later trace must pay for.
    pub fn take_at_stop(&mut self, process: &mut dyn Process, history_limit: u64) -> Entry {
        let snapshot = self.take(process, history_limit);
        self.debt = self.debt.saturating_add(self.copier.cost).saturating_add(OVERHEAD);
        snapshot
    }

    /// Returns a snapshot, and begins an epoch if the process has those.
    fn take(&mut self, process: &mut dyn Process, history_limit: u64) -> Entry {
        let start = Instant::now();
        let limit = usize::try_from(snapshot_limit(history_limit)).unwrap_or(usize::MAX);
        let is_on_board = process.trace_setup().is_some_and(|setup| setup.board_memory.is_some());
        self.copier.budget = is_on_board.then_some(history_limit);
        let (state, replaced_bytes) = self.copier.copy(process, limit);
        let outline_bytes = state.threads.len() * THREAD_BYTES + state.areas.len() * AREA_BYTES;
        let snapshot = Entry::snapshot(state, replaced_bytes + outline_bytes as u64);
        // One slow snapshot, as after a heap has been filled, does not say that the next will be slow too.
        let pause = start.elapsed();
        let usual_pause = self.last_pause.replace(pause).map_or(pause, |last| last.min(pause));
        self.epoch_bytes = snapshot.starts_epoch().then_some(0);
        process.begin_epoch(EpochLength {
            instructions: EpochLength::INSTRUCTIONS,
            duration: usual_pause * RUN_TO_PAUSE,
            bytes: epoch_bytes(history_limit),
        });
        snapshot
    }
}
