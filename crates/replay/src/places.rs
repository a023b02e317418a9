//! Where each thread stands in its history.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use etmdb_capture::Delivery;
use etmdb_core::ThreadId;
use etmdb_history::{Direction, Histories, History, Position};

use crate::end_state::EndState;
use crate::event_stop::{EventStop, Phase};
use crate::times::{position_when, recorded};

/// Where all the threads stand. A copy can be put back later, with [`crate::Replayer::places_mut`].
#[derive(Clone)]
pub struct Places {
    /// The threads that are in the past, and where. The others are at the end of their histories.
    positions: BTreeMap<ThreadId, Position>,
    current: ThreadId,
    /// The thread whose place gives the time, if a jump has made that another than the current one.
    lead: Option<ThreadId>,
    /// The threads that were moved to keep up with another, and so may stand on a breakpoint that they have not hit.
    bystanders: HashSet<ThreadId>,
    /// The threads that have stopped at a signal or a system call, and have not moved since.
    events: BTreeMap<ThreadId, EventStop>,
    /// The last move if that was a step: its thread, its direction, and where it began.
    step: Option<(ThreadId, Direction, (Position, Phase))>,
}

impl Places {
    pub(crate) fn new(current: ThreadId) -> Self {
        Self {
            positions: BTreeMap::new(),
            current,
            lead: None,
            bystanders: HashSet::new(),
            events: BTreeMap::new(),
            step: None,
        }
    }

    /// Returns the threads that are in the past, and where.
    pub fn in_past(&self) -> &BTreeMap<ThreadId, Position> {
        &self.positions
    }

    /// Whether every thread is at the end of its history.
    pub fn is_at_end(&self) -> bool {
        self.positions.is_empty()
    }

    /// Returns the thread that moved or stopped last.
    pub fn current(&self) -> ThreadId {
        self.current
    }

    /// Makes a thread the current one.
    pub fn select(&mut self, thread: ThreadId) {
        self.current = thread;
    }

    /// Forgets what earlier moves and jumps have left, since the process itself is to run.
    pub fn forget_moves(&mut self) {
        self.bystanders.clear();
        self.lead = None;
    }

    /// Puts every thread at the end of its history.
    pub(crate) fn return_to_end(&mut self) {
        self.positions.clear();
        self.events.clear();
        self.bystanders.clear();
    }

    /// Returns the thread whose place says what time it is.
    pub(crate) fn lead(&self) -> ThreadId {
        self.lead.unwrap_or(self.current)
    }

    /// Lets the current thread give the time again.
    pub(crate) fn forget_lead(&mut self) {
        self.lead = None;
    }

    /// Makes a thread give the time, and every other that is in the past a bystander.
    pub(crate) fn set_lead(&mut self, lead: ThreadId) {
        self.bystanders = self.positions.keys().copied().filter(|&thread| thread != lead).collect();
        self.lead = Some(lead);
    }

    pub(crate) fn add_bystander(&mut self, thread: ThreadId) {
        self.bystanders.insert(thread);
    }

    /// Returns whether the thread was one.
    pub(crate) fn remove_bystander(&mut self, thread: ThreadId) -> bool {
        self.bystanders.remove(&thread)
    }

    /// Returns where the thread is in its history, which may be at the end.
    pub(crate) fn position(&self, histories: &Histories, thread: ThreadId) -> Position {
        let end = || histories.get(thread).map_or(Position::FIRST, History::last);
        self.positions.get(&thread).copied().unwrap_or_else(end)
    }

    pub(crate) fn move_to(&mut self, histories: &Histories, thread: ThreadId, position: Position) {
        self.positions.remove(&thread);
        self.events.remove(&thread);
        if position != self.position(histories, thread) {
            self.positions.insert(thread, position);
        }
    }

    /// Puts a thread at an event. That is in the past even at the last position.
    pub(crate) fn stop_at(&mut self, thread: ThreadId, stop: EventStop) {
        self.positions.insert(thread, stop.position);
        self.events.insert(thread, stop);
    }

    /// Returns the signal at which a thread stands, before the start of its handler.
    pub fn pending_signal(&self, thread: ThreadId) -> Option<&Arc<Delivery>> {
        self.events.get(&thread)?.pending.as_ref()
    }

    /// Returns which of the events at its position a thread has met.
    pub(crate) fn phase(&self, thread: ThreadId) -> Phase {
        let unstopped = if self.bystanders.contains(&thread) { Phase::Waiting } else { Phase::Ready };
        self.events.get(&thread).map_or(unstopped, |stop| stop.phase)
    }

    /// Notes that a thread begins a step from a position.
    pub(crate) fn note_step(&mut self, thread: ThreadId, direction: Direction, position: Position) {
        self.step = Some((thread, direction, (position, self.phase(thread))));
    }

    /// Notes that the next move does not go on from the last step.
    pub(crate) fn forget_step(&mut self) {
        self.step = None;
    }

    /// Returns where the last step began, if it was of this thread and in this direction.
    pub(crate) fn step_start(&self, thread: ThreadId, direction: Direction) -> Option<(Position, Phase)> {
        let (own, way, start) = self.step?;
        ((own, way) == (thread, direction)).then_some(start)
    }

    /// Returns where in its history the thread is, unless the end state can speak for it. That cannot for a thread
    /// which has not run since the time that the lead has gone back to, because memory has changed meanwhile.
    pub(crate) fn past(&self, histories: &Histories, end: &dyn EndState, thread: ThreadId) -> Option<Position> {
        if let Some(&position) = self.positions.get(&thread) {
            return Some(position);
        }
        let is_drawn_back = self.positions.get(&self.lead()).is_some_and(|&at| self.is_in_step(histories, thread, at));
        if end.has_thread(thread) && !is_drawn_back {
            return None;
        }
        recorded(histories, thread).map(History::last)
    }

    /// Returns the place whose memory a thread with no history shows, while any other is in the past.
    pub(crate) fn time_of_idle(&self, histories: &Histories, thread: ThreadId) -> Option<(ThreadId, Position)> {
        if recorded(histories, thread).is_some() {
            return None;
        }
        let (&other, &position) = self.positions.get_key_value(&self.lead()).or(self.positions.first_key_value())?;
        Some((other, position))
    }

    /// Returns the place whose memory a thread at a position shows. The thread may have waited there for long, and the
    /// lead says at what moment of that wait it is.
    pub(crate) fn vantage(
        &self,
        histories: &Histories,
        end: &dyn EndState,
        (thread, position): (ThreadId, Position),
    ) -> (ThreadId, Position) {
        match self.past(histories, end, self.lead()) {
            Some(at) if self.is_in_step(histories, thread, at) => (self.lead(), at),
            _ => (thread, position),
        }
    }

    /// Whether a thread stands where it did when the lead was at a position.
    fn is_in_step(&self, histories: &Histories, thread: ThreadId, position: Position) -> bool {
        position_when(histories, thread, (self.lead(), position)) == Some(self.position(histories, thread))
    }
}
