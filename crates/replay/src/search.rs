//! A continue through the past that moves every thread, in the order of their timestamps.

use etmdb_core::ThreadId;
use etmdb_history::{Direction, Position};
use etmdb_values::SearchProgress;

use crate::address_map::AddressMap;
use crate::event_stop::EventStop;
use crate::events::EventSearch;
use crate::hits::HitSearch;
use crate::view::View;
use crate::watch::WatchSearch;

/// One thread's search for its next stop.
#[derive(Clone)]
struct ThreadSearch {
    thread: ThreadId,
    /// There is no hit up to here, unless this is it.
    at: Position,
    outcome: Option<Outcome>,
}

/// What a search has found.
#[derive(Clone)]
pub(crate) enum Outcome {
    Breakpoint,
    Event(EventStop),
    /// The instruction at this position touches the watchpoint with this index.
    Access(Position, usize),
    /// Nothing, up to the end of history.
    Miss,
}

/// A search of all the threads for the nearest hit.
pub(crate) struct Search {
    threads: Vec<ThreadSearch>,
    selected: ThreadId,
    direction: Direction,
    /// Whether timestamps order the threads. If not, the others are searched only for watchpoints, and only the one
    /// that stops moves.
    is_ordered: bool,
}

impl Search {
    /// Returns `None` if no thread but `selected` has run.
    pub fn new(view: &View<'_>, selected: ThreadId, direction: Direction) -> Option<Self> {
        let ran = || view.histories().iter().filter(|(_, history)| history.instructions() > 0);
        if ran().all(|(other, _)| other == selected) {
            return None;
        }
        let is_ordered = ran().all(|(_, history)| history.is_timed());
        let threads = ran().map(|(thread, _)| ThreadSearch { thread, at: view.position(thread), outcome: None });
        Some(Self { threads: threads.collect(), selected, direction, is_ordered })
    }

    pub fn is_ordered(&self) -> bool {
        self.is_ordered
    }

    /// Returns how far each thread has been searched.
    pub fn reached(&self) -> impl Iterator<Item = (ThreadId, Position)> {
        self.threads.iter().map(|search| (search.thread, search.at))
    }

    /// Searches a little. When the nearest hit is certain, moves the threads, and returns which stopped and why.
    pub fn advance(
        &mut self,
        view: &mut View<'_>,
        addresses: &mut dyn AddressMap,
        stops: (&mut HitSearch, &EventSearch),
        watches: &mut WatchSearch,
    ) -> Option<(ThreadId, Outcome)> {
        let hopeful = self.threads.iter().cloned().enumerate();
        let hopeful = hopeful.filter(|(_, search)| !matches!(search.outcome, Some(Outcome::Miss)));
        let Some((index, nearest)) = hopeful.min_by_key(|(_, search)| self.distance(view, search)) else {
            self.move_threads(view, None);
            return Some((self.selected, Outcome::Miss));
        };
        if let Some(outcome) = nearest.outcome.clone() {
            self.move_threads(view, Some(&nearest));
            return Some((nearest.thread, outcome));
        }
        let stops = (self.is_ordered || nearest.thread == self.selected).then_some(stops);
        self.threads[index] = self.seek(view, addresses, nearest, stops, watches);
        None
    }

    /// Returns less for a thread whose search is nearer to its start. Without times, the selected one is the nearest.
    fn distance(&self, view: &View<'_>, search: &ThreadSearch) -> (u64, u32) {
        match self.direction {
            _ if !self.is_ordered => (u64::from(search.thread != self.selected), search.thread.0),
            Direction::Forward => (time_of(view, search), search.thread.0),
            Direction::Backward => (!time_of(view, search), !search.thread.0),
        }
    }

    /// Returns a thread's search, up to one slice further on. With no `stops`, it looks only for watchpoints.
    fn seek(
        &self,
        view: &mut View<'_>,
        addresses: &mut dyn AddressMap,
        search: ThreadSearch,
        stops: Option<(&mut HitSearch, &EventSearch)>,
        watches: &mut WatchSearch,
    ) -> ThreadSearch {
        let ThreadSearch { thread, at: from, .. } = search;
        let (hits, events) = stops.unzip();
        let miss = ThreadSearch { outcome: Some(Outcome::Miss), ..search };
        let Some(history) = view.histories().get(thread) else { return miss };
        let is_forward = self.direction == Direction::Forward;
        let last = history.last();
        // A thread that was put on a breakpoint while another stopped has yet to hit it.
        if is_forward {
            let was_bystander = view.places.remove_bystander(thread);
            if was_bystander
                && from < last
                && let Some(hits) = &hits
                && view.cursor().pc(history, from).is_some_and(|pc| hits.has_site(pc))
            {
                return ThreadSearch { outcome: Some(Outcome::Breakpoint), ..search };
            }
        }
        if from == if is_forward { last } else { history.first() } {
            return miss;
        }
        let found = match hits {
            Some(hits) => hits.search(view, (thread, history), from),
            None => view.cursor().search(history, from, self.direction, &[]),
        };
        let to = found.unwrap_or_else(|searched| searched);
        let event = events.and_then(|events| events.nearest(view, thread, from, to));
        let to = event.as_ref().map_or(to, |stop| stop.position.clamp(from.min(to), from.max(to)));
        let (at, outcome) = match watches.search(view, addresses, thread, from, to) {
            SearchProgress::Hit(instruction, index) => {
                (instruction + u64::from(!is_forward), Some(Outcome::Access(instruction, index)))
            }
            SearchProgress::Reached(at) if at == to && event.is_some() => (at, event.map(Outcome::Event)),
            // A breakpoint at the end belongs to the present.
            SearchProgress::Reached(at) => (at, (found == Ok(at) && at < last).then_some(Outcome::Breakpoint)),
        };
        ThreadSearch { thread, at, outcome }
    }

    /// Moves the threads to the time of the nearest hit, or with none, as far as they were searched.
    fn move_threads(&self, view: &mut View<'_>, nearest: Option<&ThreadSearch>) {
        let is_forward = self.direction == Direction::Forward;
        let stopped = nearest.map_or(self.selected, |nearest| nearest.thread);
        let time = nearest.map(|nearest| time_of(view, nearest));
        for search in self.threads.iter().filter(|search| self.is_ordered || search.thread == stopped) {
            let here = view.position(search.thread);
            let is_hit = matches!(search.outcome, Some(Outcome::Breakpoint));
            let is_bystander = nearest.is_none() || search.thread != stopped;
            let position = match (time, view.histories().get(search.thread)) {
                // No thread passes a hit of its own, or moves the wrong way.
                (Some(time), Some(history)) if is_bystander && is_forward => {
                    history.position_at(time).clamp(here, search.at)
                }
                (Some(time), Some(history)) if is_bystander => {
                    history.position_at(time).clamp(search.at + u64::from(is_hit), here)
                }
                _ => search.at,
            };
            if !is_bystander {
                view.places.remove_bystander(search.thread);
            } else if position != here || is_forward && is_hit && position == search.at {
                view.places.add_bystander(search.thread);
            }
            view.move_to(search.thread, position);
        }
    }
}

/// Returns the time that a thread's search has reached.
fn time_of(view: &View<'_>, search: &ThreadSearch) -> u64 {
    let position = if let Some(Outcome::Access(instruction, _)) = search.outcome { instruction } else { search.at };
    view.histories().get(search.thread).map_or(0, |history| history.time_at(position))
}
