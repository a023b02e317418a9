//! The loss policy for one thread whose event follows it from CPU to CPU, and writes to one ring.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, CodeMap, Framing, Loss};
use etmdb_image::AddressSpace;

use super::policy::{EndedRun, LossPolicy, Origin};
use crate::board::perf;

/// The number under which the tracker knows the thread's ring.
pub const ONLY_RING: u32 = 0;

const INCOMPLETE: u32 = perf::PERF_AUX_FLAG_TRUNCATED | perf::PERF_AUX_FLAG_PARTIAL;

/// Places each loss before the next chunk in the ring, whose order is that of the thread's history.
pub struct InOrder {
    thread: ThreadId,
    /// What has been lost since the last delivery.
    loss: Option<Loss>,
    /// The CPU of the latest slice.
    running_on: Option<u32>,
    /// The CPUs that have shown that they can reach the sink. The kernel reports nothing when one cannot.
    proven_cpus: BTreeSet<u32>,
    /// The CPUs on which the thread ran untraced.
    untraced_cpus: BTreeSet<u32>,
    /// Whether a start has failed. The kernel then disables the event, but only once the next good slice has ended.
    is_disable_pending: bool,
}

impl InOrder {
    pub fn new(thread: ThreadId) -> Self {
        Self {
            thread,
            loss: None,
            running_on: None,
            proven_cpus: BTreeSet::new(),
            untraced_cpus: BTreeSet::new(),
            is_disable_pending: false,
        }
    }

    /// Returns whether the kernel may have disabled the event. Only we can enable it again.
    pub fn may_be_disabled(&self) -> bool {
        self.loss.is_some_and(|loss| loss != Loss::Untraced)
    }

    /// Notes that the thread is about to run code outside the filter.
    pub fn leaves_filter(&mut self) {
        self.loss.get_or_insert(Loss::Untraced);
    }

    fn end_slice(&mut self) {
        if let Some(cpu) = self.running_on.take()
            && !self.proven_cpus.contains(&cpu)
        {
            self.untraced_cpus.insert(cpu);
            self.loss = Some(Loss::Truncated);
        }
    }
}

impl LossPolicy for InOrder {
    /// What was lost just before the delivery.
    type Context = Option<Loss>;
    type Output = Vec<Chunk>;

    const HAS_RING_PER_CPU: bool = false;
    const FAILED_START_FLAGS: u32 = INCOMPLETE;

    fn slice_begins(&mut self, origin: Origin) {
        self.end_slice();
        self.running_on = Some(origin.cpu);
    }

    fn id_reported(&mut self, origin: Origin) {
        self.proven_cpus.insert(origin.cpu);
    }

    fn start_failed(&mut self, _: Origin) {
        self.loss = Some(Loss::Truncated);
        self.is_disable_pending = true;
        self.running_on = None;
    }

    fn delivered(&mut self, origin: Origin, is_empty: bool, flags: u32) -> Option<Self::Context> {
        let mut context = None;
        if !is_empty {
            self.proven_cpus.insert(origin.cpu);
            let is_incomplete = flags & INCOMPLETE != 0;
            context = Some(if is_incomplete { Some(Loss::Truncated) } else { self.loss });
            self.loss = (is_incomplete || self.is_disable_pending).then_some(Loss::Truncated);
            self.is_disable_pending = false;
        }
        // A TRBE paused at its limit while the core ran on.
        if flags & perf::PERF_AUX_FLAG_COLLISION != 0 {
            self.loss = Some(Loss::Truncated);
        }
        context
    }

    fn records_lost(&mut self, _: Origin) {
        self.loss = Some(Loss::RecordsLost);
        self.running_on = None;
    }

    fn settle(&mut self, mut run: EndedRun<'_, Self::Context>) -> Vec<Chunk> {
        self.end_slice();
        let queue = run.deliveries.remove(&ONLY_RING).unwrap_or_default();
        let mut chunks = Vec::new();
        // A loss that has no chunk yet, because the deliveries since then have given none.
        let mut carried = queue.overwritten.map(|_| Loss::Wrapped);
        for delivery in queue.live {
            let loss = carried.take().or(delivery.context);
            let kept = delivery.kept(run.areas);
            let tracer = if kept.is_empty() { None } else { run.tracers.get(delivery.cpu, delivery.is_raw) };
            let Some(tracer) = tracer else {
                let is_overwritten = kept != delivery.positions;
                carried = Some(if is_overwritten { Loss::Wrapped } else { loss.unwrap_or(Loss::RecordsLost) });
                continue;
            };
            let trace = delivery.read(tracer, run.areas);
            chunks.push(Chunk {
                bytes: trace.bytes.into(),
                framing: trace.framing,
                tracers: Arc::new([tracer]),
                code: run.code.clone(),
                thread: Some(self.thread),
                loss: if trace.is_whole { loss } else { Some(Loss::Wrapped) },
            });
        }
        let since_last_delivery = self.loss.take();
        if let Some(loss) = carried.or(since_last_delivery) {
            chunks.push(loss_marker(self.thread, loss, run.code));
        }
        chunks
    }

    fn take_strays(&mut self) -> Vec<(ThreadId, u32)> {
        std::mem::take(&mut self.untraced_cpus).into_iter().map(|cpu| (self.thread, cpu)).collect()
    }
}

/// Returns a chunk which says that what `thread` does from now on is not traced.
pub fn end_marker(thread: ThreadId) -> Chunk {
    loss_marker(thread, Loss::Truncated, Arc::new(AddressSpace::new([])))
}

fn loss_marker(thread: ThreadId, loss: Loss, code: Arc<dyn CodeMap>) -> Chunk {
    let tracers = Arc::new([]);
    Chunk { bytes: Bytes::new(), framing: Framing::Frames, tracers, code, thread: Some(thread), loss: Some(loss) }
}

#[cfg(test)]
mod tests;
