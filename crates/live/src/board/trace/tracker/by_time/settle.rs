//! Matches each time slice with the trace that should hold it.
//!
//! On a shared sink only the last CPU to leave copies the trace, and the drivers let go of their lock between that copy
//! and the release. Two CPUs that leave together can both skip the copy. One that arrives in between finds the sink
//! stopped, and delivers the old trace again, or nothing. No record tells of either, and a thread in a loop may well
//! come back at the very address where it was last seen. So trace counts as whole only where that is proven.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, Loss, Tracer};

use super::slices::{Flush, Losses, TimeSlice, TimedDelivery};
use crate::Cpus;
use crate::board::trace::event::Time;
use crate::board::trace::tracker::delivery::{AuxAreas, DeliveryQueue};
use crate::board::trace::tracker::tracer_starts::count_slices;

/// A sink that has stopped may still pad its trace by this many bytes, when it is flushed again.
const MOST_PADDING: u64 = 64;

/// Whether a delivery is new trace, or the one before it once more.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Repetition {
    New,
    Repeated,
    /// It is as long as the one before, of which the ring has kept nothing to compare it with.
    Unknown,
}

/// One sink's part in a run that has ended.
pub struct SinkRun<'a> {
    /// The CPUs that write to the sink.
    pub cpus: &'a Cpus,
    /// The slices of every sink, in the order of their ends.
    pub slices: &'a [TimeSlice],
    /// The tracer of each CPU whose trace can be told from that of others.
    pub tracers: &'a BTreeMap<u32, Tracer>,
    pub has_context_ids: bool,
    /// An empty chunk with the run's code.
    pub blank: &'a Chunk,
    pub areas: &'a dyn AuxAreas,
}

impl SinkRun<'_> {
    /// Returns the sink's chunks, each with its time, and adds to `losses` what they are not proven to hold. `queues`
    /// are those of the sink's CPUs.
    pub fn settle(&self, queues: Vec<DeliveryQueue<Flush>>, losses: &mut Losses) -> Vec<(Chunk, Range<Time>)> {
        let mut deliveries = Vec::new();
        let mut overwritten = Vec::new();
        for queue in queues {
            deliveries.extend(queue.live);
            overwritten.extend(queue.overwritten);
        }
        let mut previous = overwritten.iter().max_by_key(|delivery| delivery.context.time);
        let wrapped_until = previous.map_or(0, |delivery| delivery.context.time);
        // What other rings still hold from before then is scraps.
        deliveries.retain(|delivery| delivery.context.time > wrapped_until);
        deliveries.sort_by_key(|delivery| delivery.context.time);
        let own: Vec<_> = self.slices.iter().copied().filter(|slice| self.cpus.contains(slice.cpu)).collect();
        let tracers: Arc<[_]> = self.cpus.iter().filter_map(|cpu| self.tracers.get(&cpu).copied()).collect();
        // The drivers' races take two CPUs, and two threads.
        let can_race = own.iter().any(|slice| slice.cpu != own[0].cpu) && self.has_context_ids;

        let mut chunks = Vec::new();
        // The slices that no delivery has accounted for yet, and the time of the last delivery.
        let mut waiting = &own[..];
        let mut since = 0;
        for delivery in &deliveries {
            let Flush { slice: flusher, time } = delivery.context;
            // Of the slices that this delivery should hold, those that are `gone` ended before the ring wrapped.
            let due = waiting.split_off(..waiting.partition_point(|slice| slice.end <= time)).unwrap_or(&[]);
            let (gone, recent) = due.split_at(due.partition_point(|slice| slice.end <= wrapped_until));
            let is_shared = due.iter().any(|slice| slice.cpu != flusher.cpu);
            let all = [due, &[flusher]].concat();
            let first = all.iter().map(|slice| slice.start).min().unwrap_or(0).max(since);
            let span = if is_shared { first } else { flusher.start.max(since) }..time;
            since = time;

            let repetition = match previous {
                Some(previous) if can_race => self.repetition(previous, delivery),
                _ => Repetition::New,
            };
            previous = Some(delivery);
            if repetition == Repetition::Repeated {
                self.lose(losses, &all, first..time, Loss::Truncated);
                continue;
            } else if all.iter().any(|slice| !self.tracers.contains_key(&slice.cpu)) {
                self.lose(losses, &all, first..time, Loss::RecordsLost);
                continue;
            }

            let trace = delivery.read(self.tracers[&flusher.cpu], self.areas);
            let chunk = Chunk {
                bytes: trace.bytes.into(),
                framing: trace.framing,
                tracers: tracers.clone(),
                thread: (!self.has_context_ids).then_some(flusher.thread),
                ..self.blank.clone()
            };
            let lacks_slices = can_race && !were_held_throughout(recent, &flusher) && !self.holds_all(&chunk, recent);
            if !trace.is_whole || lacks_slices || repetition == Repetition::Unknown {
                let loss = if trace.is_whole && gone.is_empty() { Loss::Truncated } else { Loss::Wrapped };
                self.lose(losses, &all, first..time, loss);
                for slice in recent {
                    // Such a slice may have come and gone after the sink had stopped.
                    let is_late = repetition == Repetition::Unknown || slice.hold().start > flusher.hold().end;
                    if can_race && is_late {
                        losses.add(slice.thread, time..time, Loss::Truncated);
                    }
                }
            } else if !gone.is_empty() {
                self.lose(losses, gone, first..time, Loss::Wrapped);
            }
            chunks.push((chunk, span));
        }

        for slice in waiting {
            let span = slice.start.max(since)..slice.end;
            if slice.end <= wrapped_until {
                losses.add(slice.thread, span, Loss::Wrapped);
            } else if can_race {
                // Without a race, a slice that delivered nothing ran no traced instruction.
                losses.add(slice.thread, span, Loss::Truncated);
            }
        }
        chunks
    }

    /// Compares the two by their lengths, which the records keep, and by the bytes that the rings still have of both.
    fn repetition(&self, previous: &TimedDelivery, delivery: &TimedDelivery) -> Repetition {
        if !(previous.length()..=previous.length() + MOST_PADDING).contains(&delivery.length()) {
            return Repetition::New;
        }
        let lost = |delivery: &TimedDelivery| delivery.kept(self.areas).start - delivery.positions.start;
        let common = lost(previous).max(lost(delivery))..previous.length();
        let bytes = |TimedDelivery { ring, positions, .. }: &TimedDelivery| {
            self.areas.read(*ring, positions.start + common.start..positions.start + common.end)
        };
        if common.is_empty() {
            Repetition::Unknown
        } else if bytes(previous) == bytes(delivery) {
            Repetition::Repeated
        } else {
            Repetition::New
        }
    }

    /// Notes that the threads of these slices lost trace within `span`, and before any that this sink kept of it.
    fn lose(&self, losses: &mut Losses, slices: &[TimeSlice], span: Range<Time>, loss: Loss) {
        let later = &self.slices[self.slices.partition_point(|slice| slice.end < span.start)..];
        for thread in slices.iter().map(|slice| slice.thread).collect::<BTreeSet<ThreadId>>() {
            // With trace in another sink meanwhile, the loss could be on either side of that.
            let mut meanwhile = later.iter().filter(|slice| slice.thread == thread).take_while(|s| s.start < span.end);
            let end = if meanwhile.any(|slice| !self.cpus.contains(slice.cpu)) { span.end } else { span.start };
            losses.add(thread, span.start..end, loss);
        }
    }

    /// Returns whether the trace proves that it has all of these slices, by having as many starts of each tracer.
    fn holds_all(&self, chunk: &Chunk, slices: &[TimeSlice]) -> bool {
        let mut expected = BTreeMap::new();
        for slice in slices {
            *expected.entry(slice.cpu).or_insert(0) += 1;
        }
        let has = |cpu, count| self.tracers.get(&cpu).is_some_and(|&tracer| count_slices(chunk, tracer) >= count);
        expected.into_iter().all(|(cpu, count)| has(cpu, count))
    }
}

/// Returns whether the records prove that the sink ran without a break for all of these slices: each one, but the
/// first, took hold of it before another had let go, and before `flusher`, which delivered, began to leave.
fn were_held_throughout(slices: &[TimeSlice], flusher: &TimeSlice) -> bool {
    let mut holds: Vec<_> = slices.iter().map(TimeSlice::hold).collect();
    holds.sort_by_key(|hold| hold.start);
    let mut held_until = holds.first().map_or(0, |hold| hold.start);
    for hold in holds {
        if hold.start > held_until.min(flusher.hold().end) {
            return false;
        }
        held_until = held_until.max(hold.end);
    }
    true
}
