//! Follows the records of a set of rings, and turns their AUX areas into chunks at the end of each run.

use std::collections::BTreeMap;
use std::sync::Arc;

use etmdb_decode::{CodeMap, Protocol};

use super::delivery::{AuxAreas, Deliveries, Delivery};
use super::policy::{EndedRun, LossPolicy, Origin};
use super::tracers::Tracers;
use crate::board::trace::records::{Record, Stamp, is_raw};

/// Tracks the trace in the AUX areas of one set of events. The policy `P` places the losses.
pub struct AuxTracker<P: LossPolicy> {
    /// The caller tells it of the losses that no record reports.
    pub policy: P,
    tracers: Tracers,
    /// The size of each AUX area.
    aux_size: u64,
    deliveries: Deliveries<P::Context>,
    start_failed: bool,
}

impl<P: LossPolicy> AuxTracker<P> {
    /// `protocols` says how each CPU's tracer is configured.
    pub fn new(policy: P, protocols: BTreeMap<u32, Protocol>, aux_size: u64) -> Self {
        Self { policy, tracers: Tracers::new(protocols), aux_size, deliveries: Deliveries::new(), start_failed: false }
    }

    /// Takes in the next record of a ring. Each ring's records must come in order.
    pub fn add(&mut self, ring: u32, stamp: Stamp, record: &Record) {
        let cpu = match *record {
            _ if P::HAS_RING_PER_CPU => ring,
            Record::ItraceStart { cpu } | Record::HardwareId { cpu, .. } | Record::Aux { cpu, .. } => cpu,
            // The other records name no CPU, and a policy for one ring needs none for them.
            _ => ring,
        };
        let origin = Origin { cpu, thread: stamp.thread, time: stamp.time };
        match *record {
            Record::ItraceStart { .. } => self.policy.slice_begins(origin),
            Record::Arrived => self.policy.thread_arrived(origin),
            Record::Left => self.policy.thread_leaves(origin),
            Record::HardwareId { id, .. } => {
                self.tracers.set_id(cpu, id);
                self.policy.id_reported(origin);
            }
            Record::Aux { ref positions, flags, .. } if positions.is_empty() && flags & P::FAILED_START_FLAGS != 0 => {
                self.start_failed = true;
                self.policy.start_failed(origin);
            }
            Record::Aux { ref positions, flags, .. } => {
                if let Some(context) = self.policy.delivered(origin, positions.is_empty(), flags) {
                    let delivery = Delivery { ring, cpu, positions: positions.clone(), is_raw: is_raw(flags), context };
                    self.deliveries.entry(ring).or_default().push(delivery, self.aux_size);
                }
            }
            Record::Lost => self.policy.records_lost(origin),
            Record::Mmap(_)
            | Record::VirtualCpu
            | Record::Exec
            | Record::Exit
            | Record::Switch
            | Record::Fork { .. } => {}
        }
        self.policy.record_ends(origin);
    }

    /// Ends a run, and returns its trace. The events must be disabled, and all their records added.
    pub fn take(&mut self, code: Arc<dyn CodeMap>, areas: &dyn AuxAreas) -> P::Output {
        let mut deliveries = std::mem::take(&mut self.deliveries);
        for (&ring, queue) in &mut deliveries {
            queue.overwrite_before(areas.window(ring).start);
        }
        self.policy.settle(EndedRun { deliveries, tracers: &self.tracers, areas, code })
    }

    /// Returns how many bytes have been delivered to the fullest ring in this run.
    pub fn delivered_bytes(&self) -> u64 {
        let spans = self.deliveries.values().filter_map(|queue| queue.live.front().zip(queue.live.back()));
        spans.map(|(first, last)| last.positions.end.saturating_sub(first.positions.start)).max().unwrap_or(0)
    }

    /// Returns whether a tracer has ever failed to start.
    pub fn start_failed(&self) -> bool {
        self.start_failed
    }

    /// Returns how many deliveries are held in memory.
    #[cfg(test)]
    pub fn delivery_count(&self) -> usize {
        self.deliveries.values().map(|queue| queue.overwritten.iter().count() + queue.live.len()).sum()
    }
}
