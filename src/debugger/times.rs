//! Which threads are in the past, and how their places relate in time.

use std::collections::BTreeMap;

use etmdb_core::ThreadId;
use etmdb_history::{History, Position};

use super::{Debugger, Subject};

impl Debugger {
    /// Where the thread is in its history.
    pub(super) fn position(&self, thread: ThreadId) -> Position {
        let end = || self.histories.get(thread).map_or(Position::FIRST, |history| history.last());
        self.positions.get(&thread).copied().unwrap_or_else(end)
    }

    pub(super) fn move_to(&mut self, thread: ThreadId, position: Position) {
        self.positions.remove(&thread);
        if position != self.position(thread) {
            self.positions.insert(thread, position);
        }
    }

    /// The thread whose place says what time it is.
    pub(super) fn lead(&self) -> ThreadId {
        self.lead.unwrap_or(self.current)
    }

    /// Where in its history the thread is, unless a live process or a core can speak for it. They cannot for one that has
    /// not run since the time that the lead has gone back to, because memory has changed meanwhile.
    pub(super) fn past(&self, thread: ThreadId) -> Option<Position> {
        let has_no_present = match &self.subject {
            Subject::Live(live) => !live.alive.contains(&thread),
            Subject::File(file) => file.registers(thread).is_none(),
        };
        let is_drawn_back = || self.positions.get(&self.lead()).is_some_and(|&at| self.is_in_step(thread, at));
        let at_end = || (has_no_present || is_drawn_back()).then(|| self.history(thread).map(History::last)).flatten();
        self.positions.get(&thread).copied().or_else(at_end)
    }

    /// Returns the place whose memory a thread with no history shows, while any other is in the past.
    pub(super) fn time_of_idle(&self, thread: ThreadId) -> Option<(ThreadId, Position)> {
        if self.history(thread).is_some() {
            return None;
        }
        let (&other, &position) = self.positions.get_key_value(&self.lead()).or(self.positions.first_key_value())?;
        Some((other, position))
    }

    /// Whether a thread with no history may have had other registers than it has now.
    pub(super) fn may_have_run_unseen(&self, thread: ThreadId) -> bool {
        let is_whole = |history: &History| history.lost_before().is_empty() && history.lost_after().is_empty();
        !self.histories.get(thread).is_some_and(|history| is_whole(history) && history.first() == Position::FIRST)
    }

    /// The place whose memory a thread shows. It may have waited at its own for long, and the lead says at what moment of
    /// that wait it is.
    pub(super) fn vantage(&self, thread: ThreadId, position: Position) -> (ThreadId, Position) {
        let shared = self.past(self.lead()).filter(|&at| self.is_in_step(thread, at));
        shared.map_or((thread, position), |at| (self.lead(), at))
    }

    /// Whether a thread stands where it did when the lead was at a position.
    fn is_in_step(&self, thread: ThreadId, position: Position) -> bool {
        self.position_when(thread, (self.lead(), position)) == Some(self.position(thread))
    }

    /// Where a thread was when another was at a position, if timestamps say.
    fn position_when(&self, thread: ThreadId, (other, position): (ThreadId, Position)) -> Option<Position> {
        let timed = |thread| self.history(thread).filter(|history| history.is_timed());
        let (own, other) = timed(thread).zip(timed(other)).filter(|_| thread != other)?;
        Some(own.position_at(other.time_at(position)))
    }

    /// Where the other threads were when one was at a position, as far as timestamps say.
    pub(super) fn others_when(&self, thread: ThreadId, position: Position) -> BTreeMap<ThreadId, Position> {
        let placed = |(other, _)| Some((other, self.position_when(other, (thread, position))?));
        self.histories.iter().filter_map(placed).collect()
    }

    /// Whether another thread ran between two positions of this one.
    pub(super) fn passes_others(&self, thread: ThreadId, from: Position, to: Position) -> bool {
        let is_one_time = self.history(thread).is_none_or(|history| history.time_at(from) == history.time_at(to));
        !is_one_time && self.others_when(thread, from) != self.others_when(thread, to)
    }
}
