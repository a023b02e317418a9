//! A continue through the past that moves every thread, in the order of their timestamps.

use gdbstub_target::{StopReason, ThreadId};

use super::Debugger;
use crate::history::{Direction, Position};
use crate::image::Address;

/// One thread's search for its next breakpoint.
struct Seeker {
    thread: ThreadId,
    /// There is no hit up to here, unless this is it.
    at: Position,
    outcome: Option<Outcome>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Hit,
    Miss,
}

pub(super) struct Search {
    seekers: Vec<Seeker>,
}

impl Debugger {
    /// `None` if `thread` must move alone: it is the only one, or nothing orders it among the others.
    pub(super) fn search_together(&mut self, thread: ThreadId) -> Option<Search> {
        let ran = || self.histories.iter().filter(|(_, history)| history.instructions() > 0);
        if ran().all(|(other, _)| other == thread) {
            return None;
        } else if !ran().all(|(_, history)| history.is_timed()) {
            if !std::mem::replace(&mut self.client.knows_threads_are_unordered, true) {
                self.say("Warning: no timestamps order the threads, so only the selected one moves in the past.");
            }
            return None;
        }
        let seekers = ran().map(|(thread, _)| Seeker { thread, at: self.position(thread), outcome: None });
        Some(Search { seekers: seekers.collect() })
    }

    /// Searches one slice. When every thread has its answer, moves them all and says which stopped, and why.
    pub(super) fn search_some(
        &mut self,
        search: &mut Search,
        selected: ThreadId,
        direction: Direction,
        sites: &[Address],
    ) -> Option<(ThreadId, StopReason)> {
        let Some(seeker) = search.seekers.iter_mut().find(|seeker| seeker.outcome.is_none()) else {
            return Some(self.conclude(search, selected, direction));
        };
        let history = self.histories.get(seeker.thread)?;
        let is_forward = direction == Direction::Forward;
        // A thread that was put on a breakpoint while another stopped has yet to hit it.
        let is_owed = is_forward && self.client.bystanders.remove(&seeker.thread) && seeker.at < history.last();
        if is_owed && self.cursor.pc(history, seeker.at).is_some_and(|pc| sites.contains(&pc)) {
            seeker.outcome = Some(Outcome::Hit);
        } else if seeker.at == if is_forward { history.last() } else { history.first() } {
            seeker.outcome = Some(Outcome::Miss);
        } else {
            let found = self.cursor.search(history, seeker.at, direction, sites);
            seeker.at = found.unwrap_or_else(|searched| searched);
            // A breakpoint at the end belongs to the present.
            seeker.outcome = (found.is_ok() && seeker.at < history.last()).then_some(Outcome::Hit);
        }
        None
    }

    fn conclude(&mut self, search: &Search, selected: ThreadId, direction: Direction) -> (ThreadId, StopReason) {
        let is_forward = direction == Direction::Forward;
        let hits = search.seekers.iter().filter(|seeker| seeker.outcome == Some(Outcome::Hit));
        let timed =
            hits.filter_map(|seeker| Some((self.histories.get(seeker.thread)?.time_at(seeker.at), seeker.thread)));
        let nearest = if is_forward { timed.min() } else { timed.max() };
        for seeker in &search.seekers {
            let (here, is_hit) = (self.position(seeker.thread), seeker.outcome == Some(Outcome::Hit));
            let position =
                match nearest.filter(|&(_, thread)| thread != seeker.thread).zip(self.histories.get(seeker.thread)) {
                    // No thread passes a hit of its own, or moves the wrong way.
                    Some(((time, _), history)) if is_forward => history.position_at(time).clamp(here, seeker.at),
                    Some(((time, _), history)) => history.position_at(time).clamp(seeker.at + u64::from(is_hit), here),
                    None => seeker.at,
                };
            let is_bystander = nearest.is_none_or(|(_, thread)| thread != seeker.thread);
            if is_bystander && (position != here || is_forward && is_hit && position == seeker.at) {
                self.client.bystanders.insert(seeker.thread);
            } else if !is_bystander {
                self.client.bystanders.remove(&seeker.thread);
            }
            self.move_to(seeker.thread, position);
        }
        match nearest {
            Some((_, thread)) => (thread, self.breakpoint_hit(thread).unwrap_or(StopReason::Stepped)),
            None if is_forward => (selected, StopReason::HistoryEnd),
            None => (selected, StopReason::HistoryBegin),
        }
    }
}
