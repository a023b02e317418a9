//! One move through the past, from its start to its stop.

use std::ops::Range;
use std::sync::Arc;

use etmdb_core::{Address, StopReason, ThreadId};
use etmdb_history::{Direction, History, Position};
use etmdb_image::AddressSpace;
use etmdb_values::SearchProgress;

use crate::address_map::AddressMap;
use crate::event_stop::EventStop;
use crate::events::EventSearch;
use crate::hits::HitSearch;
use crate::notice::Notice;
use crate::search::{Outcome, Search};
use crate::times::passes_others;
use crate::view::View;
use crate::watch::{Access, WatchSearch};

/// How far a move goes, if no breakpoint or watchpoint stops it first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extent {
    /// The move goes one instruction, and then on for as long as the pc is in this range, which may be empty.
    Step(Range<Address>),
    /// The move goes to the end of the thread's history, while the others stay.
    ContinueAlone,
    /// The move goes to the end of history, with the other threads keeping up.
    ContinueAll,
}

/// What a moment's work on a move has come to.
pub enum MoveEvent {
    /// The move is not over.
    Moving,
    /// The thread is about to run this code: at the start of the move, or because the code has changed. It has not
    /// moved, and the move can go on.
    EntersCode(Arc<AddressSpace>),
    /// The move has ended at a breakpoint, a signal or a system call, at the end of its step, or at an end of history.
    Stopped(StopReason),
    /// The move has ended at a watchpoint.
    Accessed(Access),
}

/// A move through the past. It is made a little at a time, so that it can be given up at any point.
pub struct Move {
    thread: ThreadId,
    start: Position,
    direction: Direction,
    /// The range of a step.
    step: Option<Range<Address>>,
    hits: HitSearch,
    watches: WatchSearch,
    events: EventSearch,
    /// The search of a continue that takes in the other threads.
    together: Option<Search>,
    /// The version of the code that was last reported by [`MoveEvent::EntersCode`].
    entered: Option<u64>,
}

impl Move {
    /// Begins a move with the client's present breakpoints. Also returns what limits it, if anything does.
    ///
    /// `addresses` says what the addresses of its watchpoints stand for, here and in [`Self::advance`].
    pub fn begin(
        view: &mut View<'_>,
        addresses: &mut dyn AddressMap,
        thread: ThreadId,
        direction: Direction,
        extent: Extent,
    ) -> (Self, Option<Notice>) {
        view.places.forget_lead();
        let watches = WatchSearch::new(view, addresses, thread);
        let search = if extent == Extent::ContinueAll { Search::new(view, thread, direction) } else { None };
        let (together, notice) = match search {
            Some(search) if search.is_ordered() => (Some(search), None),
            Some(_) if watches.is_empty() => (None, Some(Notice::ThreadsUnordered)),
            Some(search) => (Some(search), Some(Notice::HitsUnordered)),
            None => (None, None),
        };
        let step = if let Extent::Step(range) = extent { Some(range) } else { None };
        let (start, hits) = (view.position(thread), HitSearch::new(view, direction));
        let events = EventSearch::new(view, direction);
        if step.is_some() {
            view.places.note_step(thread, direction, start);
        } else {
            view.places.forget_step();
        }
        if together.is_none() {
            view.places.remove_bystander(thread);
        }
        (Self { thread, start, direction, step, hits, watches, events, together, entered: None }, notice)
    }

    /// Returns the thread that is moving, or the one that has stopped.
    pub fn thread(&self) -> ThreadId {
        self.thread
    }

    /// Returns which way the move goes.
    pub fn direction(&self) -> Direction {
        self.direction
    }

    /// Whether it is a step, and not a continue.
    pub fn is_step(&self) -> bool {
        self.step.is_some()
    }

    /// Whether it has any watchpoints.
    pub fn has_watchpoints(&self) -> bool {
        !self.watches.is_empty()
    }

    /// Whether it searches the other threads too. Such a move reports no [`MoveEvent::EntersCode`].
    pub fn searches_all_threads(&self) -> bool {
        self.together.is_some()
    }

    /// Whether it searches the other threads too, and timestamps order them all.
    pub fn is_ordered_search(&self) -> bool {
        self.together.as_ref().is_some_and(Search::is_ordered)
    }

    /// Whether another thread ran in the time that this one has moved through.
    pub fn has_passed_others(&self, view: &View<'_>) -> bool {
        passes_others(view.histories(), self.thread, self.start, view.position(self.thread))
    }

    /// Returns how much of the way to the end of history has been searched.
    pub fn percent_searched(&self, view: &View<'_>) -> Option<u64> {
        let stretches: Vec<_> = match &self.together {
            Some(search) => search.reached().map(|(thread, at)| (thread, view.position(thread), at)).collect(),
            None => vec![(self.thread, self.start, view.position(self.thread))],
        };
        let (mut done, mut all) = (0, 0);
        for (thread, from, at) in stretches {
            let history = view.histories().get(thread)?;
            let end = if self.direction == Direction::Forward { history.last() } else { history.first() };
            done += at.0.abs_diff(from.0);
            all += end.0.abs_diff(from.0);
        }
        Some(100 * done / all.max(1))
    }

    /// Moves by one instruction, or by one slice of history when searching.
    pub fn advance(&mut self, view: &mut View<'_>, addresses: &mut dyn AddressMap) -> MoveEvent {
        let Some(search) = &mut self.together else { return self.advance_alone(view, addresses) };
        let before = view.places().in_past().clone();
        let Some((mut stopped, outcome)) =
            search.advance(view, addresses, (&mut self.hits, &self.events), &mut self.watches)
        else {
            return MoveEvent::Moving;
        };
        let event = match outcome {
            Outcome::Access(instruction, index) => {
                let hit = (instruction, index);
                MoveEvent::Accessed(self.watches.stop_at_access(view, addresses, stopped, hit, self.direction))
            }
            Outcome::Breakpoint => MoveEvent::Stopped(view.breakpoint_hit(stopped).unwrap_or(StopReason::Stepped)),
            Outcome::Event(stop) => stop_at_event(view, stopped, stop),
            Outcome::Miss if self.direction == Direction::Forward => {
                stopped = view.cx.end.thread_to_select(stopped);
                MoveEvent::Stopped(StopReason::HistoryEnd)
            }
            Outcome::Miss => MoveEvent::Stopped(StopReason::HistoryBegin),
        };
        if stopped != self.thread {
            let end = view.history(stopped).map_or(Position::FIRST, History::last);
            self.thread = stopped;
            self.start = before.get(&stopped).copied().unwrap_or(end);
        }
        event
    }

    fn advance_alone(&mut self, view: &mut View<'_>, addresses: &mut dyn AddressMap) -> MoveEvent {
        let (thread, direction) = (self.thread, self.direction);
        let from = view.position(thread);
        let is_signalled = view.places.pending_signal(thread).is_some();
        if is_signalled && direction == Direction::Forward {
            // The next place is the first instruction of the handler, which is at the same position.
            view.move_to(thread, from);
            if self.is_step() && view.places.in_past().contains_key(&thread) {
                return MoveEvent::Stopped(view.breakpoint_hit(thread).unwrap_or(StopReason::Stepped));
            }
        }
        let (history, next) = match (direction, view.history(thread)) {
            (Direction::Forward, Ok(history)) if from < history.last() => (history, from + 1),
            (Direction::Backward, Ok(history)) if from > history.first() => (history, from - 1),
            (Direction::Forward, _) => return MoveEvent::Stopped(StopReason::HistoryEnd),
            (Direction::Backward, _) => return MoveEvent::Stopped(StopReason::HistoryBegin),
        };
        if let Some(space) = history.space_at(next)
            && self.entered != Some(space.version())
        {
            self.entered = Some(space.version());
            return MoveEvent::EntersCode(space.clone());
        }

        // A step stops at any breakpoint. Its one hit is not worth judging.
        let found = if self.is_step() { Ok(next) } else { self.hits.search(view, (thread, history), from) };
        let (Ok(to) | Err(to)) = found;
        let event = if self.is_step() { None } else { self.events.nearest(view, thread, from, to) };
        let to = event.as_ref().map_or(to, |stop| stop.position.clamp(from.min(to), from.max(to)));
        match self.watches.search(view, addresses, thread, from, to) {
            SearchProgress::Hit(instruction, index) => {
                let access = self.watches.stop_at_access(view, addresses, thread, (instruction, index), direction);
                return MoveEvent::Accessed(access);
            }
            SearchProgress::Reached(position) if position != to => {
                view.move_to(thread, position);
                return MoveEvent::Moving;
            }
            SearchProgress::Reached(_) => view.move_to(thread, to),
        }
        if let Some(stop) = event {
            return stop_at_event(view, thread, stop);
        }
        if direction == Direction::Forward && to == history.last() {
            // Even after a step: otherwise a client would carry a `next` on into the live process without a stop.
            return MoveEvent::Stopped(StopReason::HistoryEnd);
        }
        if found.is_err() {
            return MoveEvent::Moving;
        }
        let Some(pc) = view.cursor().pc(history, to) else { return MoveEvent::Moving };
        match (view.breakpoints().hit_at(pc), &self.step) {
            (Some(hit), _) => MoveEvent::Stopped(hit),
            (None, Some(range)) if !range.contains(&pc) => MoveEvent::Stopped(StopReason::Stepped),
            (None, _) => MoveEvent::Moving,
        }
    }

    /// Returns what the move has passed over, once it has ended or been given up.
    pub fn notices(&self, view: &mut View<'_>) -> Vec<Notice> {
        let mut notices = Vec::from_iter(self.crossed_gaps(view));
        notices.extend(self.watches.notices(view, self.is_step()));
        notices
    }

    fn crossed_gaps(&self, view: &View<'_>) -> Option<Notice> {
        let (from, to) = (self.start, view.position(self.thread));
        let gaps: Vec<_> = view.history(self.thread).ok()?.gaps_between(from.min(to), from.max(to)).collect();
        let &(nearest, causes) = if to < from { gaps.first() } else { gaps.last() }?;
        Some(Notice::CrossedGaps { count: gaps.len() as u64, nearest, causes: causes.to_vec() })
    }
}

fn stop_at_event(view: &mut View<'_>, thread: ThreadId, stop: EventStop) -> MoveEvent {
    let reason = stop.reason;
    view.places.stop_at(thread, stop);
    MoveEvent::Stopped(reason)
}
