//! The system calls and signals of each thread, found on demand.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use etmdb_core::{CaughtCalls, Signal, ThreadId};
use etmdb_history::{Cursor, Histories, Position};

use super::kernel_events::{KernelEvent, KernelEventKind, Mark, find_marks, ordinals, place_events};
use super::values::Values;

/// How many threads' parts of spans keep their events.
const MOST_KEPT: usize = 64;

/// The events that a search is for.
#[derive(Clone, Copy)]
pub struct WantedEvents<'a> {
    /// The system calls.
    pub calls: &'a CaughtCalls,
    /// Whether a signal is.
    pub signals: &'a dyn Fn(Signal) -> bool,
}

impl WantedEvents<'_> {
    /// Every event.
    pub const ALL: Self = Self { calls: &CaughtCalls::All, signals: &|_| true };

    fn has(&self, event: &KernelEvent) -> bool {
        match (&event.kind, event.call_number()) {
            (KernelEventKind::Signal(delivery), _) => (self.signals)(Signal(delivery.signal)),
            (_, Some(number)) => self.calls.contains(number),
            (_, None) => *self.calls == CaughtCalls::All,
        }
    }
}

/// Finds the kernel's events in the histories of some [`Values`]. Make a new one whenever those are made anew.
#[derive(Default)]
pub struct KernelHistory {
    cursor: Cursor,
    /// The events of a thread in a span that has a log.
    placed: BTreeMap<(ThreadId, usize), Rc<[KernelEvent]>>,
}

impl KernelHistory {
    /// Returns the wanted events at some positions of a thread, in order. 32-bit code has none.
    ///
    /// It reads the trace only of the spans in which the log has such an event, or that have no log.
    pub fn events(
        &mut self,
        values: &mut Values,
        histories: &Histories,
        (thread, positions): (ThreadId, Range<Position>),
        wanted: WantedEvents<'_>,
    ) -> Vec<KernelEvent> {
        let (evidence, mut events) = (values.evidence().clone(), Vec::new());
        let Some(history) = histories.get(thread).filter(|own| !own.is_aarch32() && !positions.is_empty()) else {
            return events;
        };
        let first = evidence.span_of(thread, positions.start - 1);
        for span in (first..=evidence.span_of(thread, positions.end - 1)).take(evidence.snapshots.len()) {
            let (part, log) = (evidence.part(span, thread, history), &evidence.syscalls);
            let Some(ordinals) = ordinals(&evidence, span, thread) else {
                if *wanted.calls != CaughtCalls::None {
                    let asked = part.start.max(positions.start)..part.end.min(positions.end);
                    let marks = find_marks(&mut self.cursor, history, asked, &[]);
                    events.extend(place_events(&evidence, (thread, history), &marks, None, |_| None));
                }
                continue;
            };
            let deliveries = || log.deliveries(thread, ordinals.clone());
            // The last call may not have returned, and then the log lacks it.
            let has_calls = *wanted.calls != CaughtCalls::None
                && (log.calls(thread, ordinals.clone()).any(|call| wanted.calls.contains(call.number))
                    || !ordinals.is_empty() && log.get(thread, *ordinals.end()).is_none());
            if !has_calls && !deliveries().any(|delivery| (wanted.signals)(Signal(delivery.signal))) {
                continue;
            }
            if self.placed.len() > MOST_KEPT {
                self.placed.clear();
            }
            let placed = self.placed.entry((thread, span)).or_insert_with(|| {
                let mut handlers = Vec::from_iter(deliveries().filter_map(|delivery| delivery.handler()));
                handlers.sort_unstable();
                // A snapshot may find the thread at a handler's first instruction.
                let with_next = part.start..(part.end + 1).min(history.end());
                let mut marks = find_marks(&mut self.cursor, history, with_next, &handlers);
                marks.retain(|&(position, mark)| {
                    position < part.end || matches!(mark, Mark::Handler(_)) && position == part.end
                });
                let count_at = |position| values.count_at(histories, thread, position);
                place_events(&evidence, (thread, history), &marks, Some(ordinals.clone()), count_at).into()
            });
            let index = |position| placed.partition_point(|event| event.position < position);
            events.extend_from_slice(&placed[index(positions.start)..index(positions.end)]);
        }
        events.retain(|event| wanted.has(event));
        events
    }
}
