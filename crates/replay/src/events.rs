//! Finds the signals and the caught system calls at which a continue through the past stops.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_capture::system_calls::Call;
use etmdb_core::{CaughtCalls, Signal, StopReason, ThreadId};
use etmdb_history::{Direction, Position};
use etmdb_values::{KernelEvent, KernelEventKind, WantedEvents};

use crate::event_stop::{EventStop, Phase};
use crate::view::View;

/// The search of one move for the event at which it stops.
pub(crate) struct EventSearch {
    direction: Direction,
    /// The last place whose events each thread has met, keyed by the thread and its position at the start of the move.
    starts: BTreeMap<(ThreadId, Position), (Position, Phase)>,
}

impl EventSearch {
    /// Takes the places of the threads, for a continue in this direction.
    ///
    /// A step stops at no event. So if the client has just made one in the course of this continue, the search starts
    /// from where that did.
    pub fn new(view: &View<'_>, direction: Direction) -> Self {
        let start = |(thread, _)| {
            let position = view.position(thread);
            let stepped_from =
                view.places().step_start(thread, direction).filter(|(from, _)| from.0.abs_diff(position.0) <= 1);
            ((thread, position), stepped_from.unwrap_or((position, view.places().phase(thread))))
        };
        Self { direction, starts: view.histories().iter().map(start).collect() }
    }

    /// Returns the nearest stop on a thread's way from one position to another.
    pub fn nearest(&self, view: &mut View<'_>, thread: ThreadId, from: Position, to: Position) -> Option<EventStop> {
        let start = self.starts.get(&(thread, from)).copied().unwrap_or((from, Phase::Ready));
        let end = (to, Phase::Ready);
        let mut stops = stops(view, thread, start.0.min(to) - 1..start.0.max(to) + 2);
        let place = |stop: &EventStop| (stop.position, stop.phase);
        if self.direction == Direction::Backward {
            return stops.into_iter().filter(|stop| (end..start).contains(&place(stop))).max_by_key(place);
        }
        // From a signal, the first instruction of its handler is still to come.
        if matches!(start, (position, Phase::Signalled(_)) if position == from)
            && let Some(pc) = view.history(thread).ok().and_then(|history| view.cursor().pc(history, from))
            && let Some(reason) = view.breakpoints().hit_at(pc)
        {
            stops.push(EventStop { position: from, phase: Phase::Ready, reason, pending: None });
        }
        stops.into_iter().filter(|stop| start < place(stop) && place(stop) <= end).min_by_key(place)
    }
}

/// Returns the stops that the client wants for the events at some positions.
fn stops(view: &mut View<'_>, thread: ThreadId, positions: Range<Position>) -> Vec<EventStop> {
    let breakpoints = view.breakpoints();
    let catches_calls = breakpoints.caught_calls != CaughtCalls::None;
    if !catches_calls && breakpoints.passed_signals.is_none() {
        return Vec::new();
    }
    // The return from a call needs any signal that comes with it.
    let signals = &|signal| catches_calls || breakpoints.stops_at(signal);
    let events = view.kernel_events(thread, positions, WantedEvents { calls: &breakpoints.caught_calls, signals });
    let last = view.history(thread).map_or(Position::FIRST, |history| history.last());
    let mut stops = Vec::new();
    for (index, event @ KernelEvent { position, kind }) in events.iter().enumerate() {
        let mut add = |position, phase, reason, pending| stops.push(EventStop { position, phase, reason, pending });
        if let KernelEventKind::Signal(delivery) = kind {
            let signal = Signal(delivery.signal);
            if breakpoints.stops_at(signal) {
                add(*position, Phase::Signalled(delivery.ordinal), StopReason::Signal(signal), Some(delivery.clone()));
            }
            continue;
        }
        let pending = match events.get(index + 1) {
            Some(KernelEvent { position: next, kind: KernelEventKind::Signal(delivery) }) if *next == *position + 1 => {
                Some(delivery.clone())
            }
            _ => None,
        };
        // A stop of the process makes a call start again, which the program never sees.
        let is_made_again =
            pending.is_none() && matches!(kind, KernelEventKind::Call(call) if call.result == Call::RESTARTED);
        let Some(number) = event.call_number().filter(|_| !is_made_again) else { continue };
        add(*position, Phase::Entering, StopReason::CallEntered(number), None);
        // A return at the end belongs to the present.
        if *position + 1 < last {
            add(*position + 1, Phase::Returned, StopReason::CallReturned(number), pending);
        }
    }
    stops
}
