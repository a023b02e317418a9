//! Matches each time slice with the trace that should hold it.
//!
//! On a shared sink only the last CPU to leave copies the trace, and the drivers let go of their lock between that copy
//! and the release. Two CPUs that leave together can both skip the copy. One that arrives in between finds the sink
//! stopped, and delivers the old trace again. No record tells of either, and a thread in a loop may well come back at
//! the very address where it was last seen. So the slices in the trace are counted against those in the records.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gdbstub_target::ThreadId;

use super::{Delivery, Roster, Slice, Time};
use crate::capture::Period;
use crate::decode::{Chunk, CodeMap, Framing, Loss, TraceId, Tracer};
use crate::live::Cpus;
use crate::live::board::trace::openings::{Openings, opens_with_async};
use crate::live::board::trace::records::legacy_id;

/// Each thread's losses are a stream of their own, numbered apart from the sinks.
const LOSS_STREAMS: u32 = 1 << 31;

type Window<'a> = &'a dyn Fn(u32) -> Range<u64>;
type Read<'a> = &'a dyn Fn(u32, Range<u64>) -> Vec<u8>;

/// A chunk, with its stream and its time.
type Dated = (Chunk, u32, Range<Time>);

impl Roster {
    /// Ends a run, and returns its trace. `window` is what a CPU's AUX area still holds, and `read` reads from it.
    pub fn take(&mut self, code: Arc<dyn CodeMap>, window: Window<'_>, read: Read<'_>) -> (Vec<Chunk>, Vec<Period>) {
        self.may_be_disabled().into_iter().for_each(|thread| self.enabled_again(thread, Time::MAX));
        let (framing, tracers) = (Framing::Frames, Arc::from([]));
        let blank = Chunk { bytes: Bytes::new(), framing, tracers, code, thread: None, loss: None };
        let mut slices = Vec::new();
        for (&cpu, lane) in &mut self.lanes {
            lane.forget_before(window(cpu).start);
            slices.extend(lane.slices.drain(..));
        }
        slices.sort_by_key(|slice| slice.end);

        let mut dated = Vec::new();
        for (stream, cpus) in (0..).zip(self.sinks.clone()) {
            let sink = Sink { cpus, slices: &slices, blank: &blank, window, read };
            dated.extend(sink.settle(self).into_iter().map(|(chunk, span)| (chunk, stream, span)));
        }
        for (thread, losses) in std::mem::take(&mut self.losses.0) {
            let marker = |loss| Chunk { thread: Some(thread), loss: Some(loss), ..blank.clone() };
            dated.extend(losses.into_iter().map(|(span, loss)| (marker(loss), LOSS_STREAMS | thread.0, span)));
        }
        in_order(dated)
    }

    fn tracer(&self, cpu: u32) -> Option<Tracer> {
        let legacy = || legacy_id(cpu).filter(|_| self.lanes.values().all(|lane| lane.id.is_none()));
        Some(Tracer { id: self.lanes.get(&cpu)?.id.or_else(legacy)?, protocol: *self.configs.get(&cpu)? })
    }
}

struct Sink<'a> {
    cpus: Cpus,
    /// Those of every sink, by their ends.
    slices: &'a [Slice],
    blank: &'a Chunk,
    window: Window<'a>,
    read: Read<'a>,
}

impl Sink<'_> {
    fn settle(&self, roster: &mut Roster) -> Vec<(Chunk, Range<Time>)> {
        let (mut deliveries, mut overwritten) = (Vec::new(), 0);
        for (_, lane) in roster.lanes.iter_mut().filter(|(cpu, _)| self.cpus.contains(**cpu)) {
            deliveries.extend(lane.deliveries.drain(..));
            overwritten = std::mem::take(&mut lane.overwritten).max(overwritten);
        }
        // What other rings still hold from before then is scraps.
        deliveries.retain(|delivery| delivery.time > overwritten);
        deliveries.sort_by_key(|delivery| delivery.time);
        let own: Vec<_> = self.slices.iter().copied().filter(|slice| self.cpus.contains(slice.cpu)).collect();
        let tracers: Arc<[_]> = self.cpus.iter().filter_map(|cpu| roster.tracer(cpu)).collect();

        let mut chunks: Vec<(Chunk, Range<Time>)> = Vec::new();
        let (mut waiting, mut since) = (&own[..], 0);
        for delivery in &deliveries {
            let due = waiting.split_off(..waiting.partition_point(|slice| slice.end <= delivery.time)).unwrap_or(&[]);
            let is_shared = due.iter().any(|slice| slice.cpu != delivery.slice.cpu);
            let all = [due, &[delivery.slice]].concat();
            let first = all.iter().map(|slice| slice.start).min().unwrap_or(0).max(since);
            let span = if is_shared { first } else { delivery.slice.start.max(since) }..delivery.time;
            since = delivery.time;

            let (chunk, is_whole) = self.chunk(roster, delivery, &tracers);
            let count = |cpu| roster.tracer(cpu).map(|tracer| Openings::of(&chunk, tracer.id)).unwrap_or_default();
            let is_stale = roster.has_context_ids
                && chunks.last().is_some_and(|(last, _)| chunk.bytes.starts_with(&last.bytes))
                && self.cpus.iter().any(|cpu| count(cpu).ran);
            let mut expected = BTreeMap::new();
            due.iter().for_each(|slice| *expected.entry(slice.cpu).or_insert(0) += 1);
            let lacks_id = all.iter().any(|slice| roster.tracer(slice.cpu).is_none());

            let gone: Vec<_> = due.iter().copied().filter(|slice| slice.end <= overwritten).collect();
            let (lost, loss) = if lacks_id || is_stale {
                let loss = if is_stale { Loss::Truncated } else { Loss::RecordsLost };
                self.lose(roster, &all, first..since, loss);
                continue;
            } else if !is_whole {
                (&all, Loss::Wrapped)
            } else if is_shared && expected.iter().any(|(&cpu, &slices)| count(cpu).slices < slices) {
                (&all, if gone.is_empty() { Loss::Truncated } else { Loss::Wrapped })
            } else if !gone.is_empty() {
                (&gone, Loss::Wrapped)
            } else {
                chunks.push((chunk, span));
                continue;
            };
            self.lose(roster, lost, first..since, loss);
            // These may have come and gone while the sink was being copied.
            for slice in due.iter().filter(|slice| slice.end > delivery.slice.end) {
                roster.losses.add(slice.thread, since..since, Loss::Truncated);
            }
            chunks.push((chunk, span));
        }

        // A slice that had the sink to itself and delivered nothing ran no traced instruction.
        let is_shared = waiting.iter().any(|slice| slice.cpu != waiting[0].cpu);
        for slice in waiting.iter().filter(|slice| is_shared || slice.end <= overwritten) {
            let loss = if slice.end <= overwritten { Loss::Wrapped } else { Loss::Truncated };
            roster.losses.add(slice.thread, slice.start.max(since)..slice.end, loss);
        }
        chunks
    }

    /// The delivery's trace, and whether it still has its start.
    fn chunk(&self, roster: &Roster, delivery: &Delivery, tracers: &Arc<[Tracer]>) -> (Chunk, bool) {
        let Delivery { slice: Slice { cpu, thread, .. }, positions, raw, .. } = delivery;
        let kept = positions.start.max((self.window)(*cpu).start)..positions.end;
        let tracer = roster.tracer(*cpu);
        let id = tracer.map_or(TraceId(0), |tracer| tracer.id);
        let framing = if *raw { Framing::Raw(id) } else { Framing::Frames };
        let bytes = (self.read)(*cpu, kept.clone());
        // A sink's own buffer wraps with no flag.
        let is_whole = kept == *positions && tracer.is_some_and(|tracer| opens_with_async(&bytes, framing, tracer));
        let thread = (!roster.has_context_ids).then_some(*thread);
        (Chunk { bytes: bytes.into(), framing, tracers: tracers.clone(), thread, ..self.blank.clone() }, is_whole)
    }

    /// The threads of these slices lost trace within `span`, and before any that this sink kept of it.
    fn lose(&self, roster: &mut Roster, slices: &[Slice], span: Range<Time>, loss: Loss) {
        let later = &self.slices[self.slices.partition_point(|slice| slice.end < span.start)..];
        for thread in slices.iter().map(|slice| slice.thread).collect::<BTreeSet<ThreadId>>() {
            // With trace in another sink meanwhile, the loss could be on either side of that.
            let mut meanwhile = later.iter().filter(|slice| slice.thread == thread).take_while(|s| s.start < span.end);
            let end = if meanwhile.any(|slice| !self.cpus.contains(slice.cpu)) { span.end } else { span.start };
            roster.losses.add(thread, span.start..end, loss);
        }
    }
}

fn in_order(mut dated: Vec<Dated>) -> (Vec<Chunk>, Vec<Period>) {
    dated.sort_by_key(|(.., span)| (span.end, span.start));
    // Ranks stand for the times, which a 32-bit machine's `usize` cannot hold.
    let mut times: Vec<_> = dated.iter().flat_map(|(.., span)| [span.start, span.end]).collect();
    times.sort_unstable();
    let rank = |time| times.partition_point(|&other| other < time);
    let period =
        |stream, span: Range<Time>| Period { stream, span: rank(span.start)..rank(span.end), shared_clock: true };
    dated.into_iter().map(|(chunk, stream, span)| (chunk, period(stream, span))).unzip()
}
