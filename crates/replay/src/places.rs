//! Where each thread stands in its history.

use std::collections::{BTreeMap, HashSet};

use etmdb_core::ThreadId;
use etmdb_history::{Histories, History, Position};

use crate::end_state::EndState;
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
}

impl Places {
    pub(crate) fn new(current: ThreadId) -> Self {
        Self { positions: BTreeMap::new(), current, lead: None, bystanders: HashSet::new() }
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
        if position != self.position(histories, thread) {
            self.positions.insert(thread, position);
        }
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
