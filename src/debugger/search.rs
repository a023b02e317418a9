//! A continue through the past that moves every thread, in the order of their timestamps.

use etmdb_core::{Address, StopReason, ThreadId};
use etmdb_history::{Direction, Position};
use etmdb_values::Progress;

use super::watching::Watching;
use super::{Debugger, Subject};

/// One thread's search for its next breakpoint or watchpoint.
#[derive(Clone, Copy)]
struct Seeker {
    thread: ThreadId,
    /// There is no hit up to here, unless this is it.
    at: Position,
    outcome: Option<Outcome>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Hit,
    /// The instruction at this position touches the watchpoint with this index.
    Access(Position, usize),
    Miss,
}

pub(super) struct Search {
    seekers: Vec<Seeker>,
    /// If not, the other threads are searched only for watchpoints, and only the one that stops moves.
    is_ordered: bool,
}

impl Search {
    /// How far each thread has been searched.
    pub(super) fn reached(&self) -> impl Iterator<Item = (ThreadId, Position)> {
        self.seekers.iter().map(|seeker| (seeker.thread, seeker.at))
    }
}

impl Debugger {
    /// `None` if `thread` must move alone: it is the only one, or nothing orders it among the others.
    pub(super) fn search_together(&mut self, thread: ThreadId, watching: &Watching) -> Option<Search> {
        let ran = || self.histories.iter().filter(|(_, history)| history.instructions() > 0);
        if ran().all(|(other, _)| other == thread) {
            return None;
        }
        let is_ordered = ran().all(|(_, history)| history.is_timed());
        let seekers = ran().map(|(thread, _)| Seeker { thread, at: self.position(thread), outcome: None }).collect();
        if !is_ordered && !watching.is_empty() {
            self.say("Warning: no timestamps order the threads, so a hit in one may not be the nearest of all.");
        } else if !is_ordered {
            if !std::mem::replace(&mut self.client.knows_threads_are_unordered, true) {
                self.say("Warning: no timestamps order the threads, so only one moves at a time in the past.");
            }
            return None;
        } else if std::mem::take(&mut self.client.had_drifted) && !watching.is_empty() {
            self.say(
                "Warning: steps have left the threads at different times, so a hit may not be the nearest of all.",
            );
        }
        Some(Search { seekers, is_ordered })
    }

    /// Less for a seeker that is nearer to where the search began. Without times, the selected thread is the nearest.
    fn distance(&self, search: &Search, seeker: &Seeker, selected: ThreadId, direction: Direction) -> (u64, u32) {
        let position = if let Some(Outcome::Access(instruction, _)) = seeker.outcome { instruction } else { seeker.at };
        let time = self.histories.get(seeker.thread).map_or(0, |history| history.time_at(position));
        match direction {
            _ if !search.is_ordered => (u64::from(seeker.thread != selected), seeker.thread.0),
            Direction::Forward => (time, seeker.thread.0),
            Direction::Backward => (!time, !seeker.thread.0),
        }
    }

    /// Searches a little. When the nearest hit is certain, moves the threads and says which stopped, and why.
    pub(super) fn search_some(
        &mut self,
        search: &mut Search,
        selected: ThreadId,
        direction: Direction,
        sites: &[Address],
        watching: &mut Watching,
    ) -> Option<(ThreadId, StopReason)> {
        let hopeful = search.seekers.iter().enumerate().filter(|(_, seeker)| seeker.outcome != Some(Outcome::Miss));
        match hopeful.min_by_key(|(_, seeker)| self.distance(search, seeker, selected, direction)) {
            Some((index, &seeker)) if seeker.outcome.is_none() => {
                let sites = if search.is_ordered || seeker.thread == selected { sites } else { &[] };
                search.seekers[index] = self.seek(seeker, direction, sites, watching)?;
                None
            }
            nearest => Some(self.conclude(search, nearest.map(|(_, &seeker)| seeker), selected, direction, watching)),
        }
    }

    fn seek(
        &mut self,
        seeker: Seeker,
        direction: Direction,
        sites: &[Address],
        watching: &mut Watching,
    ) -> Option<Seeker> {
        let Seeker { thread, at: from, .. } = seeker;
        let history = self.histories.get(thread)?;
        let (is_forward, last) = (direction == Direction::Forward, history.last());
        // A thread that was put on a breakpoint while another stopped has yet to hit it.
        let is_owed = is_forward && self.client.bystanders.remove(&thread) && from < last;
        if is_owed && self.cursor.pc(history, from).is_some_and(|pc| sites.contains(&pc)) {
            return Some(Seeker { outcome: Some(Outcome::Hit), ..seeker });
        } else if from == if is_forward { last } else { history.first() } {
            return Some(Seeker { outcome: Some(Outcome::Miss), ..seeker });
        }
        let found = self.cursor.search(history, from, direction, sites);
        let (at, outcome) = match self.search_watched(watching, thread, from, found.unwrap_or_else(|searched| searched))
        {
            Progress::Hit(instruction, index) => {
                (instruction + u64::from(!is_forward), Some(Outcome::Access(instruction, index)))
            }
            // A breakpoint at the end belongs to the present.
            Progress::Reached(at) => (at, (found == Ok(at) && at < last).then_some(Outcome::Hit)),
        };
        Some(Seeker { thread, at, outcome })
    }

    fn conclude(
        &mut self,
        search: &Search,
        nearest: Option<Seeker>,
        selected: ThreadId,
        direction: Direction,
        watching: &mut Watching,
    ) -> (ThreadId, StopReason) {
        let is_forward = direction == Direction::Forward;
        let stopped = nearest.map_or(selected, |nearest| nearest.thread);
        let time = nearest.map(|nearest| self.distance(search, &nearest, selected, Direction::Forward).0);
        for seeker in search.seekers.iter().filter(|seeker| search.is_ordered || seeker.thread == stopped) {
            let (here, is_hit) = (self.position(seeker.thread), seeker.outcome == Some(Outcome::Hit));
            let is_bystander = nearest.is_none() || seeker.thread != stopped;
            let position = match time.filter(|_| is_bystander).zip(self.histories.get(seeker.thread)) {
                // No thread passes a hit of its own, or moves the wrong way.
                Some((time, history)) if is_forward => history.position_at(time).clamp(here, seeker.at),
                Some((time, history)) => history.position_at(time).clamp(seeker.at + u64::from(is_hit), here),
                None => seeker.at,
            };
            if is_bystander && (position != here || is_forward && is_hit && position == seeker.at) {
                self.client.bystanders.insert(seeker.thread);
            } else if !is_bystander {
                self.client.bystanders.remove(&seeker.thread);
            }
            self.move_to(seeker.thread, position);
        }
        let reason = match nearest.and_then(|nearest| nearest.outcome) {
            Some(Outcome::Access(instruction, index)) => {
                self.stop_at_access(watching, stopped, (instruction, index), direction)
            }
            Some(_) => self.breakpoint_hit(stopped).unwrap_or(StopReason::Stepped),
            None if is_forward => StopReason::HistoryEnd,
            None => StopReason::HistoryBegin,
        };
        (if reason == StopReason::HistoryEnd { self.thread_for_present(stopped) } else { stopped }, reason)
    }

    /// One that is on the breakpoint where the process stopped, or else one that has not exited.
    fn thread_for_present(&self, selected: ThreadId) -> ThreadId {
        let Subject::Live(live) = &self.subject else { return selected };
        let mut choices = live.thread_on_breakpoint().into_iter().chain([selected]);
        choices.find(|thread| live.alive.contains(thread)).or(live.alive.first().copied()).unwrap_or(selected)
    }
}
