//! Matches each time slice with the trace that should hold it.
//!
//! On a shared sink only the last CPU to leave copies the trace, and the drivers let go of their lock between that copy
//! and the release. Two CPUs that leave together can both skip the copy. One that arrives in between finds the sink
//! stopped, and delivers the old trace again, or nothing. No record tells of either, and a thread in a loop may well
//! come back at the very address where it was last seen. So trace counts as whole only where that is proven.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_capture::Period;
use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, CodeMap, Framing, Loss, TraceId, Tracer};

use super::{Delivery, Roster, Slice, Time};
use crate::Cpus;
use crate::board::trace::openings::{count_slices, opens_with_async};
use crate::board::trace::records::{legacy_id, unframed_id};

/// Each thread's losses are a stream of their own, numbered apart from the sinks.
const LOSS_STREAMS: u32 = 1 << 31;
/// A sink that has stopped may still pad its trace by this many bytes, when it is flushed again.
const MOST_PADDING: u64 = 64;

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
        let lane = self.lanes.get(&cpu)?;
        let id = lane.id.or_else(legacy).or_else(|| lane.is_unframed.then(|| unframed_id(cpu)))?;
        Some(Tracer { id, protocol: *self.configs.get(&cpu)? })
    }
}

/// Whether a delivery is new trace, or the one before it once more.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Novelty {
    New,
    Repeated,
    /// It is as long as the one before, of which the ring has kept nothing to compare it with.
    Unknown,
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
        let (mut deliveries, mut overwritten) = (Vec::new(), Vec::new());
        for (_, lane) in roster.lanes.iter_mut().filter(|(cpu, _)| self.cpus.contains(**cpu)) {
            deliveries.extend(lane.deliveries.drain(..));
            overwritten.extend(lane.overwritten.take());
        }
        let mut previous = overwritten.iter().max_by_key(|delivery| delivery.time);
        let overwritten = previous.map_or(0, |delivery| delivery.time);
        // What other rings still hold from before then is scraps.
        deliveries.retain(|delivery| delivery.time > overwritten);
        deliveries.sort_by_key(|delivery| delivery.time);
        let own: Vec<_> = self.slices.iter().copied().filter(|slice| self.cpus.contains(slice.cpu)).collect();
        let tracers: Arc<[_]> = self.cpus.iter().filter_map(|cpu| roster.tracer(cpu)).collect();
        // The drivers' races take two CPUs, and two threads.
        let can_race = own.iter().any(|slice| slice.cpu != own[0].cpu) && roster.has_context_ids;

        let mut chunks: Vec<(Chunk, Range<Time>)> = Vec::new();
        let (mut waiting, mut since) = (&own[..], 0);
        for delivery in &deliveries {
            let due = waiting.split_off(..waiting.partition_point(|slice| slice.end <= delivery.time)).unwrap_or(&[]);
            let (gone, recent) = due.split_at(due.partition_point(|slice| slice.end <= overwritten));
            let is_shared = due.iter().any(|slice| slice.cpu != delivery.slice.cpu);
            let all = [due, &[delivery.slice]].concat();
            let first = all.iter().map(|slice| slice.start).min().unwrap_or(0).max(since);
            let span = if is_shared { first } else { delivery.slice.start.max(since) }..delivery.time;
            since = delivery.time;

            let novelty = match previous.replace(delivery) {
                Some(previous) if can_race => self.novelty(previous, delivery),
                _ => Novelty::New,
            };
            if novelty == Novelty::Repeated {
                self.lose(roster, &all, first..since, Loss::Truncated);
                continue;
            } else if all.iter().any(|slice| roster.tracer(slice.cpu).is_none()) {
                self.lose(roster, &all, first..since, Loss::RecordsLost);
                continue;
            }

            let (chunk, is_whole) = self.chunk(roster, delivery, &tracers);
            let lacks_slices =
                can_race && !were_held_throughout(recent, delivery) && !holds_all(&chunk, recent, roster);
            if !is_whole || lacks_slices || novelty == Novelty::Unknown {
                let loss = if is_whole && gone.is_empty() { Loss::Truncated } else { Loss::Wrapped };
                self.lose(roster, &all, first..since, loss);
                // These may have come and gone after the sink had stopped.
                let is_late =
                    |slice: &&Slice| novelty == Novelty::Unknown || slice.hold().start > delivery.slice.hold().end;
                for slice in recent.iter().filter(|slice| can_race && is_late(slice)) {
                    roster.losses.add(slice.thread, since..since, Loss::Truncated);
                }
            } else if !gone.is_empty() {
                self.lose(roster, gone, first..since, Loss::Wrapped);
            }
            chunks.push((chunk, span));
        }

        // Without a race, a slice that delivered nothing ran no traced instruction.
        for slice in waiting.iter().filter(|slice| can_race || slice.end <= overwritten) {
            let loss = if slice.end <= overwritten { Loss::Wrapped } else { Loss::Truncated };
            roster.losses.add(slice.thread, slice.start.max(since)..slice.end, loss);
        }
        chunks
    }

    /// Compares the two by their lengths, which the records keep, and by the bytes that the rings still have of both.
    fn novelty(&self, previous: &Delivery, delivery: &Delivery) -> Novelty {
        let length = |delivery: &Delivery| delivery.positions.end - delivery.positions.start;
        if !(length(previous)..=length(previous) + MOST_PADDING).contains(&length(delivery)) {
            return Novelty::New;
        }
        let lost = |delivery: &Delivery| self.kept(delivery).start - delivery.positions.start;
        let common = lost(previous).max(lost(delivery))..length(previous);
        let bytes = |Delivery { slice, positions, .. }: &Delivery| {
            (self.read)(slice.cpu, positions.start + common.start..positions.start + common.end)
        };
        if common.is_empty() {
            Novelty::Unknown
        } else if bytes(previous) == bytes(delivery) {
            Novelty::Repeated
        } else {
            Novelty::New
        }
    }

    /// Returns the positions of the delivery that its ring still holds.
    fn kept(&self, Delivery { slice, positions, .. }: &Delivery) -> Range<u64> {
        (self.window)(slice.cpu).start.clamp(positions.start, positions.end)..positions.end
    }

    /// The delivery's trace, and whether it still has its start.
    fn chunk(&self, roster: &Roster, delivery: &Delivery, tracers: &Arc<[Tracer]>) -> (Chunk, bool) {
        let Delivery { slice: Slice { cpu, thread, .. }, positions, raw, .. } = delivery;
        let (kept, tracer) = (self.kept(delivery), roster.tracer(*cpu));
        let id = tracer.map_or(TraceId(0), |tracer| tracer.id);
        let framing = if *raw { Framing::Raw(id) } else { Framing::Frames };
        let bytes = (self.read)(*cpu, kept.clone());
        // A sink's own buffer wraps with no flag. A TRBE has none, and may go on in the middle of a packet.
        let opens = *raw || tracer.is_some_and(|tracer| opens_with_async(&bytes, framing, tracer));
        let thread = (!roster.has_context_ids).then_some(*thread);
        let chunk = Chunk { bytes: bytes.into(), framing, tracers: tracers.clone(), thread, ..self.blank.clone() };
        (chunk, kept == *positions && opens)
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

/// Returns whether the records prove that the sink ran without a break for all of these slices: each one, but the
/// first, took hold of it before another had let go, and before the one that delivered began to leave.
fn were_held_throughout(slices: &[Slice], delivery: &Delivery) -> bool {
    let mut holds: Vec<_> = slices.iter().map(Slice::hold).collect();
    holds.sort_by_key(|hold| hold.start);
    let mut held_until = holds.first().map_or(0, |hold| hold.start);
    for hold in holds {
        if hold.start > held_until.min(delivery.slice.hold().end) {
            return false;
        }
        held_until = held_until.max(hold.end);
    }
    true
}

/// Returns whether the trace proves that it has all of these slices, by having as many starts of each tracer.
fn holds_all(chunk: &Chunk, slices: &[Slice], roster: &Roster) -> bool {
    let mut expected = BTreeMap::new();
    for slice in slices {
        *expected.entry(slice.cpu).or_insert(0) += 1;
    }
    let has = |cpu, count| roster.tracer(cpu).is_some_and(|tracer| count_slices(chunk, tracer) >= count);
    expected.into_iter().all(|(cpu, count)| has(cpu, count))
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
