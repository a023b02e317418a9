//! Accounts for the time slices of several threads, from the records of each CPU.
//!
//! This part follows one CPU at a time, as the records come. `settle` matches slices with trace at the end of a run.

mod settle;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use etmdb_core::ThreadId;
use etmdb_decode::{Loss, Protocol, TraceId};

use super::records::{Record, Stamp, is_raw};
use crate::Cpus;
use crate::board::perf;

/// Nanoseconds of the records' clock.
type Time = u64;

/// No slice leaves less trace than one frame.
const SMALLEST_SLICE: u64 = 16;
/// Beyond this many in a run, a thread's losses are merged, so that they cannot fill our memory.
const MOST_LOSSES: usize = 1024;

/// A stay of one thread on one CPU.
#[derive(Clone, Copy)]
struct Slice {
    thread: ThreadId,
    cpu: u32,
    /// The tracer and the sink were started after this, and before `arrival`.
    start: Time,
    arrival: Option<Time>,
    /// They were stopped after this. The kernel does not report it of an event that is disabled on its CPU.
    departure: Option<Time>,
    /// It is `Time::MAX` while the slice lasts.
    end: Time,
}

impl Slice {
    /// Returns the time in which the slice is known to have held its sink.
    fn hold(&self) -> Range<Time> {
        let start = self.arrival.unwrap_or(self.end);
        start..self.departure.unwrap_or(start)
    }
}

/// Trace that a sink delivered as this slice left it.
struct Delivery {
    slice: Slice,
    time: Time,
    positions: Range<u64>,
    raw: bool,
}

/// What is known of one CPU.
#[derive(Default)]
struct Lane {
    id: Option<TraceId>,
    slices: VecDeque<Slice>,
    deliveries: VecDeque<Delivery>,
    /// The newest delivery that the ring has overwritten.
    overwritten: Option<Delivery>,
    is_unframed: bool,
    /// The time of the last record.
    heard: Time,
    /// The threads whose event failed to start here. The kernel disables it, but only after its next good slice.
    doomed: BTreeSet<ThreadId>,
}

/// When each thread may have run unseen.
#[derive(Default)]
struct Losses(BTreeMap<ThreadId, Vec<(Range<Time>, Loss)>>);

impl Losses {
    fn add(&mut self, thread: ThreadId, span: Range<Time>, loss: Loss) {
        let losses = self.0.entry(thread).or_default();
        let is_full = losses.len() >= MOST_LOSSES;
        match losses.last_mut() {
            Some((last, _)) if is_full => *last = last.start.min(span.start)..last.end.max(span.end),
            _ => losses.push((span, loss)),
        }
    }
}

pub struct Roster {
    /// The CPUs of each sink.
    sinks: Vec<Cpus>,
    configs: BTreeMap<u32, Protocol>,
    aux_size: u64,
    has_context_ids: bool,
    lanes: BTreeMap<u32, Lane>,
    losses: Losses,
    /// The threads whose events the kernel may have disabled, and since when.
    disabled: BTreeMap<ThreadId, Time>,
    /// All that may have run in this run.
    pub threads: BTreeSet<ThreadId>,
    /// The threads that have been seen on a CPU that is not traced.
    pub strays: BTreeMap<ThreadId, u32>,
    pub start_failed: bool,
}

impl Roster {
    pub fn new(sinks: Vec<Cpus>, configs: BTreeMap<u32, Protocol>, aux_size: u64, has_context_ids: bool) -> Self {
        Self {
            sinks,
            configs,
            aux_size,
            has_context_ids,
            lanes: BTreeMap::new(),
            losses: Losses::default(),
            disabled: BTreeMap::new(),
            threads: BTreeSet::new(),
            strays: BTreeMap::new(),
            start_failed: false,
        }
    }

    /// Only we can enable their events again.
    pub fn may_be_disabled(&self) -> Vec<ThreadId> {
        self.disabled.keys().copied().collect()
    }

    pub fn enabled_again(&mut self, thread: ThreadId, time: Time) {
        if let Some(since) = self.disabled.remove(&thread) {
            self.losses.add(thread, since..time, Loss::Truncated);
        }
    }

    pub fn lose(&mut self, thread: ThreadId, span: Range<Time>, loss: Loss) {
        self.losses.add(thread, span, loss);
    }

    /// The thread ran on a CPU that is not traced.
    pub fn strayed(&mut self, thread: ThreadId, cpu: u32, time: Time) {
        self.strays.insert(thread, cpu);
        self.losses.add(thread, time..time, Loss::Truncated);
    }

    /// The end of the thread's trace may not have been delivered.
    pub fn lose_rest(&mut self, thread: ThreadId) {
        self.losses.add(thread, Time::MAX..Time::MAX, Loss::RecordsLost);
    }

    /// Each CPU's records must come in order.
    pub fn add(&mut self, cpu: u32, Stamp { thread, time, .. }: Stamp, record: &Record) {
        let lane = self.lanes.entry(cpu).or_default();
        let heard = std::mem::replace(&mut lane.heard, time);
        let mut disable = |thread, since: Time| {
            self.disabled.entry(thread).and_modify(|known| *known = since.min(*known)).or_insert(since);
        };
        match *record {
            Record::ItraceStart { .. } if !self.sinks.iter().any(|cpus| cpus.contains(cpu)) => {
                self.strayed(thread, cpu, time)
            }
            Record::ItraceStart { .. } => {
                lane.end_slice(time);
                lane.slices.push_back(Slice {
                    thread,
                    cpu,
                    start: time,
                    arrival: None,
                    departure: None,
                    end: Time::MAX,
                });
                if lane.slices.len() as u64 > self.aux_size / SMALLEST_SLICE
                    && let Some(old) = lane.slices.pop_front()
                {
                    self.losses.add(old.thread, old.start..old.end, Loss::Wrapped);
                }
            }
            Record::Arrived => {
                if let Some(slice) = lane.open_slice() {
                    slice.arrival.get_or_insert(time);
                }
            }
            Record::Aux { .. } if record.is_failed_start() => {
                lane.slices.pop_back_if(|slice| slice.end == Time::MAX);
                lane.doomed.insert(thread);
                self.start_failed = true;
                self.losses.add(thread, time..time, Loss::Truncated);
            }
            Record::Aux { ref positions, flags, .. } => {
                let raw = is_raw(flags);
                lane.is_unframed |= raw;
                // Only a TRBE delivers in the middle of a slice.
                if !raw {
                    lane.end_slice(time);
                }
                let own = lane.slices.back().copied().filter(|slice| slice.thread == thread);
                let slice = own.unwrap_or(Slice { thread, cpu, start: 0, arrival: None, departure: None, end: time });
                lane.deliver(Delivery { slice, time, positions: positions.clone(), raw }, self.aux_size);
                if flags & perf::PERF_AUX_FLAG_TRUNCATED != 0 || lane.doomed.contains(&thread) {
                    disable(thread, time);
                }
                if flags & (perf::PERF_AUX_FLAG_COLLISION | perf::PERF_AUX_FLAG_PARTIAL) != 0 {
                    self.losses.add(thread, time..time, Loss::Truncated);
                }
            }
            Record::Left => {
                if let Some(slice) = lane.open_slice() {
                    slice.departure = Some(time);
                }
                if lane.end_slice(time) && lane.doomed.remove(&thread) {
                    disable(thread, time);
                }
            }
            Record::HardwareId { id, .. } => lane.id = Some(id),
            Record::Lost => {
                lane.end_slice(heard);
                for &thread in &self.threads {
                    self.losses.add(thread, heard..time, Loss::RecordsLost);
                    disable(thread, time);
                }
                // One of them may have told of a failed start.
                lane.doomed.clone_from(&self.threads);
            }
            Record::Mmap(_) | Record::Exec | Record::Exit | Record::Switch | Record::Fork { .. } => {}
        }
    }
}

impl Lane {
    fn open_slice(&mut self) -> Option<&mut Slice> {
        self.slices.back_mut().filter(|slice| slice.end == Time::MAX)
    }

    /// Returns whether there was one to end.
    fn end_slice(&mut self, time: Time) -> bool {
        self.open_slice().map(|slice| slice.end = time).is_some()
    }

    fn deliver(&mut self, delivery: Delivery, aux_size: u64) {
        let head = delivery.positions.end;
        self.deliveries.extend((!delivery.positions.is_empty()).then_some(delivery));
        self.forget_before(head.saturating_sub(aux_size));
    }

    /// Drops the deliveries of which nothing is left at or after `position`.
    fn forget_before(&mut self, position: u64) {
        while let Some(old) = self.deliveries.pop_front_if(|old| old.positions.end <= position) {
            self.overwritten = Some(old);
        }
    }
}

#[cfg(test)]
mod tests;
