//! Accounts for every time slice of a thread: each one either has its trace in the AUX area, or is a loss.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use etmdb_decode::{Framing, Loss, Protocol, TraceId, Tracer};

use super::openings::opens_with_async;
use super::records::{Record, is_raw, legacy_id, unframed_id};
use crate::board::perf;

/// Trace that a sink has delivered.
struct Delivery {
    cpu: u32,
    positions: Range<u64>,
    raw: bool,
    loss: Option<Loss>,
}

/// A chunk, but for its code and its thread.
#[derive(Debug, PartialEq, Eq)]
pub struct Piece {
    pub bytes: Vec<u8>,
    pub framing: Framing,
    pub tracers: Arc<[Tracer]>,
    pub loss: Option<Loss>,
}

impl Piece {
    pub fn lost(loss: Loss) -> Self {
        Self { bytes: Vec::new(), framing: Framing::Frames, tracers: Arc::new([]), loss: Some(loss) }
    }
}

pub struct Ledger {
    configs: BTreeMap<u32, Protocol>,
    ids: BTreeMap<u32, TraceId>,
    aux_size: u64,
    deliveries: VecDeque<Delivery>,
    /// What has been lost since the last delivery.
    loss: Option<Loss>,
    /// The CPU of the latest slice.
    running_on: Option<u32>,
    /// The CPUs that have shown that they can reach the sink. The kernel reports nothing when one cannot.
    proven: BTreeSet<u32>,
    /// The CPUs on which the thread ran untraced.
    pub silent: BTreeSet<u32>,
    /// Whether a tracer has ever failed to start.
    pub start_failed: bool,
    /// After such a failure the kernel disables the event, but only once the next good slice has ended.
    is_doomed: bool,
}

impl Ledger {
    pub fn new(configs: BTreeMap<u32, Protocol>, aux_size: u64) -> Self {
        Self {
            configs,
            ids: BTreeMap::new(),
            aux_size,
            deliveries: VecDeque::new(),
            loss: None,
            running_on: None,
            proven: BTreeSet::new(),
            silent: BTreeSet::new(),
            start_failed: false,
            is_doomed: false,
        }
    }

    /// Whether the kernel may have disabled the event. Only we can enable it again.
    pub fn may_be_disabled(&self) -> bool {
        self.loss.is_some_and(|loss| loss != Loss::Untraced)
    }

    /// The thread is about to run code that is not traced.
    pub fn goes_unseen(&mut self) {
        self.loss.get_or_insert(Loss::Untraced);
    }

    pub fn add(&mut self, record: &Record) {
        match *record {
            Record::ItraceStart { cpu } => {
                self.end_slice();
                self.running_on = Some(cpu);
            }
            Record::HardwareId { cpu, id, .. } => {
                self.ids.insert(cpu, id);
                self.proven.insert(cpu);
            }
            Record::Aux { cpu, ref positions, flags } => self.deliver(cpu, positions.clone(), flags),
            Record::Lost => (self.loss, self.running_on) = (Some(Loss::RecordsLost), None),
            Record::Mmap(_)
            | Record::Exec
            | Record::Exit
            | Record::Arrived
            | Record::Left
            | Record::Switch
            | Record::Fork { .. } => {}
        }
    }

    /// Ends a run, and returns its trace. `window` is what the AUX area still holds, and `read` reads from it.
    pub fn take(&mut self, window: Range<u64>, read: impl Fn(Range<u64>) -> Vec<u8>) -> Vec<Piece> {
        self.end_slice();
        let mut pieces = Vec::new();
        let mut carried = None;
        for delivery in std::mem::take(&mut self.deliveries) {
            let mut loss = carried.take().or(delivery.loss);
            let kept = delivery.positions.start.max(window.start)..delivery.positions.end;
            if kept != delivery.positions {
                loss = Some(Loss::Wrapped);
            }
            let Some(tracer) = self.tracer(&delivery).filter(|_| !kept.is_empty()) else {
                carried = loss.or(Some(Loss::RecordsLost));
                continue;
            };
            let bytes = read(kept);
            let framing = if delivery.raw { Framing::Raw(tracer.id) } else { Framing::Frames };
            // A sink's own buffer wraps with no flag. A TRBE has none, and may go on in the middle of a packet.
            if !delivery.raw && !opens_with_async(&bytes, framing, tracer) {
                loss = Some(Loss::Wrapped);
            }
            pieces.push(Piece { bytes, framing, tracers: Arc::new([tracer]), loss });
        }
        pieces.extend(carried.or(self.loss.take()).map(Piece::lost));
        pieces
    }

    fn deliver(&mut self, cpu: u32, positions: Range<u64>, flags: u32) {
        let truncated = flags & (perf::PERF_AUX_FLAG_TRUNCATED | perf::PERF_AUX_FLAG_PARTIAL) != 0;
        if truncated {
            self.loss = Some(Loss::Truncated);
        }
        if positions.is_empty() {
            self.start_failed |= truncated;
            self.is_doomed |= truncated;
            self.running_on = self.running_on.filter(|_| !truncated);
        } else {
            self.proven.insert(cpu);
            // The ring would have overwritten these by now, and a long run must not fill our memory with them. One
            // is kept to show that it has.
            while self.deliveries.get(1).is_some_and(|old| old.positions.end + self.aux_size <= positions.end) {
                self.deliveries.pop_front();
            }
            self.deliveries.push_back(Delivery { cpu, positions, raw: is_raw(flags), loss: self.loss.take() });
            if std::mem::take(&mut self.is_doomed) || truncated {
                self.loss = Some(Loss::Truncated);
            }
        }
        // TRBE paused at its limit while the core ran on.
        if flags & perf::PERF_AUX_FLAG_COLLISION != 0 {
            self.loss = Some(Loss::Truncated);
        }
    }

    fn end_slice(&mut self) {
        if let Some(cpu) = self.running_on.take().filter(|cpu| !self.proven.contains(cpu)) {
            self.silent.insert(cpu);
            self.loss = Some(Loss::Truncated);
        }
    }

    fn tracer(&self, &Delivery { cpu, raw, .. }: &Delivery) -> Option<Tracer> {
        let legacy = || legacy_id(cpu).filter(|_| self.ids.is_empty());
        let id = self.ids.get(&cpu).copied().or_else(legacy).or_else(|| raw.then(|| unframed_id(cpu)))?;
        Some(Tracer { id, protocol: *self.configs.get(&cpu)? })
    }
}

#[cfg(test)]
mod tests;
