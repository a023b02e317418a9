//! The loss policy for a ring on each CPU, where only the times of the records put the trace in order.
//!
//! This file follows one CPU at a time, as the records come. `settle` matches slices with trace at the end of a run.

mod settle;
mod slices;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_capture::Period;
use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, Framing, Loss};

use self::settle::SinkRun;
use self::slices::{Flush, Losses, TimeSlice};
use super::policy::{EndedRun, LossPolicy, Origin};
use crate::Cpus;
use crate::board::perf;
use crate::board::trace::event::Time;
use crate::board::trace::records::is_raw;

/// No slice leaves less trace than one frame.
const SMALLEST_SLICE: u64 = 16;
/// Each thread's losses are a stream of their own, numbered apart from the sinks.
const LOSS_STREAMS: u32 = 1 << 31;

/// What is known of one CPU.
#[derive(Default)]
struct CpuState {
    slices: VecDeque<TimeSlice>,
    /// Whether it has ever delivered raw trace.
    is_raw: bool,
    last_record: Time,
    /// The threads whose event failed to start here. The kernel disables it, but only after its next good slice.
    disable_pending: BTreeSet<ThreadId>,
}

impl CpuState {
    fn open_slice(&mut self) -> Option<&mut TimeSlice> {
        self.slices.back_mut().filter(|slice| slice.is_open())
    }

    fn end_slice(&mut self, time: Time) {
        if let Some(slice) = self.open_slice() {
            slice.end = time;
        }
    }
}

/// Places each loss in a span of one thread's time, and dates each chunk.
pub struct ByTime {
    /// The CPUs of each sink.
    sinks: Vec<Cpus>,
    /// The most slices whose trace one AUX area can hold.
    most_slices: u64,
    has_context_ids: bool,
    cpus: BTreeMap<u32, CpuState>,
    losses: Losses,
    /// The threads whose events the kernel may have disabled, and since when.
    disabled: BTreeMap<ThreadId, Time>,
    /// The threads that may have run in this run.
    pub threads: BTreeSet<ThreadId>,
    /// The threads that have been seen on a CPU that is not traced.
    strays: BTreeMap<ThreadId, u32>,
}

impl ByTime {
    pub fn new(sinks: Vec<Cpus>, aux_size: u64, has_context_ids: bool) -> Self {
        Self {
            sinks,
            most_slices: aux_size / SMALLEST_SLICE,
            has_context_ids,
            cpus: BTreeMap::new(),
            losses: Losses::default(),
            disabled: BTreeMap::new(),
            threads: BTreeSet::new(),
            strays: BTreeMap::new(),
        }
    }

    /// Returns the threads whose events the kernel may have disabled. Only we can enable them again.
    pub fn may_be_disabled(&self) -> Vec<ThreadId> {
        self.disabled.keys().copied().collect()
    }

    /// Notes that the thread's events are known to be enabled from `time` on.
    pub fn enabled_again(&mut self, thread: ThreadId, time: Time) {
        if let Some(since) = self.disabled.remove(&thread) {
            self.losses.add(thread, since..time, Loss::Truncated);
        }
    }

    /// Notes that the thread may have run unseen within `span`.
    pub fn lose(&mut self, thread: ThreadId, span: Range<Time>, loss: Loss) {
        self.losses.add(thread, span, loss);
    }

    /// Notes that the thread ran on a CPU that is not traced.
    pub fn strayed(&mut self, thread: ThreadId, cpu: u32, time: Time) {
        self.strays.insert(thread, cpu);
        self.losses.add(thread, time..time, Loss::Truncated);
    }

    /// Notes that the end of the thread's trace may not have been delivered.
    pub fn lose_rest(&mut self, thread: ThreadId) {
        self.losses.add(thread, Time::MAX..Time::MAX, Loss::RecordsLost);
    }

    fn cpu(&mut self, cpu: u32) -> &mut CpuState {
        self.cpus.entry(cpu).or_default()
    }

    fn note_disabled(&mut self, thread: ThreadId, since: Time) {
        let earliest = self.disabled.entry(thread).or_insert(since);
        *earliest = since.min(*earliest);
    }
}

impl LossPolicy for ByTime {
    type Context = Flush;
    type Output = (Vec<Chunk>, Vec<Period>);

    const HAS_RING_PER_CPU: bool = true;
    const FAILED_START_FLAGS: u32 = perf::PERF_AUX_FLAG_TRUNCATED;

    fn slice_begins(&mut self, origin @ Origin { cpu, thread, time }: Origin) {
        if !self.sinks.iter().any(|cpus| cpus.contains(cpu)) {
            self.strayed(thread, cpu, time);
            return;
        }
        let state = self.cpus.entry(cpu).or_default();
        state.end_slice(time);
        state.slices.push_back(TimeSlice::new(origin, time, Time::MAX));
        if state.slices.len() as u64 > self.most_slices
            && let Some(old) = state.slices.pop_front()
        {
            self.losses.add(old.thread, old.start..old.end, Loss::Wrapped);
        }
    }

    fn thread_arrived(&mut self, Origin { cpu, time, .. }: Origin) {
        if let Some(slice) = self.cpu(cpu).open_slice() {
            slice.arrival.get_or_insert(time);
        }
    }

    fn thread_leaves(&mut self, Origin { cpu, thread, time }: Origin) {
        let state = self.cpu(cpu);
        let Some(slice) = state.open_slice() else { return };
        slice.departure = Some(time);
        slice.end = time;
        if state.disable_pending.remove(&thread) {
            self.note_disabled(thread, time);
        }
    }

    fn start_failed(&mut self, Origin { cpu, thread, time }: Origin) {
        let state = self.cpu(cpu);
        state.slices.pop_back_if(|slice| slice.is_open());
        state.disable_pending.insert(thread);
        self.losses.add(thread, time..time, Loss::Truncated);
    }

    fn delivered(&mut self, origin @ Origin { cpu, thread, time }: Origin, _: bool, flags: u32) -> Option<Flush> {
        let state = self.cpu(cpu);
        // Only a TRBE delivers in the middle of a slice.
        if is_raw(flags) {
            state.is_raw = true;
        } else {
            state.end_slice(time);
        }
        let slice = match state.slices.back() {
            Some(&slice) if slice.thread == thread => slice,
            _ => TimeSlice::new(origin, 0, time),
        };
        if flags & perf::PERF_AUX_FLAG_TRUNCATED != 0 || state.disable_pending.contains(&thread) {
            self.note_disabled(thread, time);
        }
        if flags & (perf::PERF_AUX_FLAG_COLLISION | perf::PERF_AUX_FLAG_PARTIAL) != 0 {
            self.losses.add(thread, time..time, Loss::Truncated);
        }
        Some(Flush { slice, time })
    }

    fn records_lost(&mut self, Origin { cpu, time, .. }: Origin) {
        let state = self.cpus.entry(cpu).or_default();
        let since = state.last_record;
        state.end_slice(since);
        // One of the missing records may have told of a failed start.
        state.disable_pending.clone_from(&self.threads);
        for thread in self.threads.clone() {
            self.losses.add(thread, since..time, Loss::RecordsLost);
            self.note_disabled(thread, time);
        }
    }

    fn record_ends(&mut self, Origin { cpu, time, .. }: Origin) {
        self.cpu(cpu).last_record = time;
    }

    fn settle(&mut self, mut run: EndedRun<'_, Flush>) -> Self::Output {
        for thread in self.may_be_disabled() {
            self.enabled_again(thread, Time::MAX);
        }
        let mut slices: Vec<_> = self.cpus.values_mut().flat_map(|state| state.slices.drain(..)).collect();
        slices.sort_by_key(|slice| slice.end);
        // A CPU that has written no record has no tracer here.
        let tracer = |(&cpu, state): (&u32, &CpuState)| Some((cpu, run.tracers.get(cpu, state.is_raw)?));
        let tracers = self.cpus.iter().filter_map(tracer).collect();
        let blank = Chunk {
            bytes: Bytes::new(),
            framing: Framing::Frames,
            tracers: Arc::from([]),
            code: run.code,
            thread: None,
            loss: None,
        };

        let mut dated = Vec::new();
        for (stream, cpus) in (0..).zip(&self.sinks) {
            let sink = SinkRun {
                cpus,
                slices: &slices,
                tracers: &tracers,
                has_context_ids: self.has_context_ids,
                blank: &blank,
                areas: run.areas,
            };
            let queues = cpus.iter().filter_map(|cpu| run.deliveries.remove(&cpu)).collect();
            for (chunk, span) in sink.settle(queues, &mut self.losses) {
                dated.push(DatedChunk { chunk, stream, span });
            }
        }
        for (thread, losses) in std::mem::take(&mut self.losses.0) {
            for (span, loss) in losses {
                let chunk = Chunk { thread: Some(thread), loss: Some(loss), ..blank.clone() };
                dated.push(DatedChunk { chunk, stream: LOSS_STREAMS | thread.0, span });
            }
        }
        sort_into_periods(dated)
    }

    fn take_strays(&mut self) -> Vec<(ThreadId, u32)> {
        std::mem::take(&mut self.strays).into_iter().collect()
    }
}

struct DatedChunk {
    chunk: Chunk,
    stream: u32,
    span: Range<Time>,
}

/// Returns the chunks in the order of their ends, and the period of each.
fn sort_into_periods(mut dated: Vec<DatedChunk>) -> (Vec<Chunk>, Vec<Period>) {
    dated.sort_by_key(|DatedChunk { span, .. }| (span.end, span.start));
    // Ranks stand for the times, which a 32-bit machine's `usize` cannot hold.
    let mut times: Vec<_> = dated.iter().flat_map(|DatedChunk { span, .. }| [span.start, span.end]).collect();
    times.sort_unstable();
    let rank = |time| times.partition_point(|&other| other < time);
    let period =
        |stream, span: Range<Time>| Period { stream, span: rank(span.start)..rank(span.end), shared_clock: true };
    dated.into_iter().map(|DatedChunk { chunk, stream, span }| (chunk, period(stream, span))).unzip()
}

#[cfg(test)]
mod tests;
