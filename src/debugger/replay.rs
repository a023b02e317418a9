//! One move through the past: where it stops, and what GDB is told there.

use std::ops::Range;

use etmdb_core::{Address, Breakpoint, Signal, Stop, StopReason, ThreadId};
use etmdb_history::{Direction, History, Position};
use etmdb_values::Progress;

use super::motion::Motion;
use super::search::Search;
use super::watching::Watching;
use super::{Debugger, Subject};

pub(super) struct Replay {
    thread: ThreadId,
    direction: Direction,
    /// Go on while the pc is in this range. `None` goes on to a breakpoint.
    step: Option<Range<Address>>,
    start: Position,
    /// Whether GDB may be stepping over a breakpoint, which it does with the other threads held.
    passes_breakpoint: bool,
    /// The addresses of the breakpoints, sorted.
    sites: Vec<Address>,
    /// The version of the code whose libraries GDB is known to have.
    announced: Option<u64>,
    /// For a continue that moves the other threads too.
    together: Option<Search>,
    watching: Watching,
}

impl Debugger {
    /// `is_alone` says that GDB is holding the other threads.
    pub(super) fn begin_replay(
        &mut self,
        thread: ThreadId,
        direction: Direction,
        step: Option<Range<Address>>,
        is_alone: bool,
        passes_breakpoint: bool,
    ) -> Motion {
        (self.lead, self.client.has_gone_back) = (None, true);
        let mut sites: Vec<Address> = self.client.breakpoints.iter().filter_map(site).map(Address).collect();
        sites.sort_unstable();
        let watching = self.watching(thread);
        if std::mem::take(&mut self.client.was_at_prompt) {
            self.begin_command(thread, &sites);
        }
        if step.as_ref().is_some_and(|range| !range.is_empty()) {
            self.client.finish.note_range_step();
        }
        self.client.went_forward = direction == Direction::Forward;
        self.frames = None;
        let start = self.position(thread);
        let together = if step.is_none() && !is_alone { self.search_together(thread, &watching) } else { None };
        if together.is_some() && self.needs_all_libraries(thread) {
            return Motion::Done(Stop { thread, reason: StopReason::LibrariesChanged });
        } else if together.is_none() {
            self.client.bystanders.remove(&thread);
        }
        let replay =
            Replay { thread, direction, step, start, passes_breakpoint, sites, announced: None, together, watching };
        Motion::Replay(replay)
    }

    pub(super) fn percent_searched(&self, replay: &Replay) -> Option<u64> {
        let stretches: Vec<_> = match &replay.together {
            Some(search) => search.reached().map(|(thread, at)| (thread, self.position(thread), at)).collect(),
            None => vec![(replay.thread, replay.start, self.position(replay.thread))],
        };
        let (mut done, mut all) = (0, 0);
        for (thread, from, at) in stretches {
            let history = self.histories.get(thread)?;
            let end = if replay.direction == Direction::Forward { history.last() } else { history.first() };
            (done, all) = (done + at.0.abs_diff(from.0), all + end.0.abs_diff(from.0));
        }
        Some(100 * done / all.max(1))
    }

    /// Moves by one instruction, or by one slice when searching. Returns a reason if the thread is to stop.
    pub(super) fn replay_some(&mut self, replay: &mut Replay) -> Option<StopReason> {
        let (thread, direction) = (replay.thread, replay.direction);
        if let Some(search) = &mut replay.together {
            let before = self.positions.clone();
            let (stopped, reason) = self.search_some(search, thread, direction, &replay.sites, &mut replay.watching)?;
            if stopped != thread {
                let end = self.history(stopped).map_or(Position::FIRST, History::last);
                (replay.thread, replay.start) = (stopped, before.get(&stopped).copied().unwrap_or(end));
            }
            return Some(reason);
        }
        let from = self.position(thread);
        let (limit, next) = match (direction, self.history(thread)) {
            (Direction::Forward, Some(history)) if from < history.last() => (history.last(), from + 1),
            (Direction::Backward, Some(history)) if from > history.first() => (history.first(), from - 1),
            (Direction::Forward, _) => return Some(StopReason::HistoryEnd),
            (Direction::Backward, _) => return Some(StopReason::HistoryBegin),
        };
        // GDB must know a library before it meets it, to put its pending breakpoints there.
        if let Some(space) = self.histories.get(thread)?.space_at(next).cloned()
            && replay.announced.replace(space.version()) != Some(space.version())
            && self.needs_libraries_for(thread, &space)
        {
            return Some(StopReason::LibrariesChanged);
        }

        let history = self.histories.get(thread)?;
        let to = match replay.step {
            Some(_) => next,
            None => self.cursor.search(history, from, direction, &replay.sites).unwrap_or_else(|searched| searched),
        };
        match self.search_watched(&mut replay.watching, thread, from, to) {
            Progress::Hit(instruction, index) => {
                return Some(self.stop_at_access(&mut replay.watching, thread, (instruction, index), direction));
            }
            Progress::Reached(position) if position != to => {
                self.move_to(thread, position);
                return None;
            }
            Progress::Reached(_) => {}
        }
        let history = self.histories.get(thread)?;
        // Looking up the pc would decode the slices that a search has just skipped.
        let is_candidate = replay.step.is_some() || history.may_execute(to, &replay.sites);
        let pc = is_candidate.then(|| self.cursor.pc(history, to)).flatten();
        self.move_to(thread, to);
        if direction == Direction::Forward && to == limit {
            // Even after a step: otherwise GDB would carry a `next` on into the live process without a stop.
            return Some(StopReason::HistoryEnd);
        }
        let pc = pc?;
        self.breakpoint_at(pc).or(replay
            .step
            .as_ref()
            .filter(|range| !range.contains(&pc))
            .map(|_| StopReason::Stepped))
    }

    pub(super) fn breakpoint_hit(&mut self, thread: ThreadId) -> Option<StopReason> {
        let pc = self.cursor.pc(self.histories.get(thread)?, self.positions.get(&thread).copied()?)?;
        self.breakpoint_at(pc)
    }

    pub(super) fn breakpoint_at(&self, pc: Address) -> Option<StopReason> {
        let breakpoint = self.client.breakpoints.iter().find(|breakpoint| site(breakpoint) == Some(pc.0))?;
        Some(if let Breakpoint::Hardware { .. } = breakpoint {
            StopReason::HardwareBreakpoint
        } else {
            StopReason::SoftwareBreakpoint
        })
    }

    /// Tells the user what the move passed over.
    pub(super) fn finish(&mut self, replay: &Replay, reason: StopReason) -> Stop {
        let thread = replay.thread;
        let here = self.position(thread);
        self.client.has_drifted =
            replay.together.is_none() && (self.client.has_drifted || self.passes_others(thread, replay.start, here));
        self.explain_gaps(thread, replay.start).inspect(|line| self.say(line));
        self.explain_suspects(&replay.watching, replay.step.is_some());
        match reason {
            StopReason::HistoryBegin => drop(self.explain_start(thread).inspect(|line| self.say(line))),
            StopReason::HistoryEnd => {
                let ending = if let Subject::File(file) = &self.subject { file.ending() } else { None };
                self.explain_end(thread).into_iter().chain(ending).for_each(|line| self.say(line));
            }
            _ if is_breakpoint(reason) && replay.direction == Direction::Forward => {
                let Some(line) = self.unknown_result(thread) else { return Stop { thread, reason } };
                self.say(line);
                return Stop { thread, reason: StopReason::Signal(Signal(0)) };
            }
            _ => return Stop { thread, reason },
        }
        self.end_of_history(thread, reason, replay.step.is_some() && replay.passes_breakpoint)
    }

    /// Before GDB 15, the end of history in the middle of a step over a breakpoint makes the next resume hang.
    pub(super) fn end_of_history(&mut self, thread: ThreadId, reason: StopReason, passes_breakpoint: bool) -> Stop {
        if passes_breakpoint {
            self.say("\nNo more reverse-execution history.");
        }
        Stop { thread, reason: if passes_breakpoint { StopReason::Signal(Signal(0)) } else { reason } }
    }

    /// Answers a step without moving, so that GDB and its front ends show the place that a command has jumped to.
    pub(super) fn hold(&mut self, thread: ThreadId, passes_breakpoint: bool) -> Stop {
        let space = self.history(thread).and_then(|history| history.space_at(self.position(thread))).cloned();
        let space = space.filter(|_| self.past(thread).is_some()).unwrap_or_else(|| self.latest_code(thread));
        self.client.hold_next_step = self.needs_libraries_for(thread, &space);
        // A jump is not a hit, but GDB would take a step that ends on a breakpoint for one, and run its commands. The
        // breakpoint that GDB is stepping over, where the jump began, is not among those that we know.
        let here = self.position(thread);
        let pc = self.histories.get(thread).and_then(|history| self.cursor.pc(history, here));
        let is_at_breakpoint = pc.is_some_and(|pc| self.breakpoint_at(pc).is_some());
        let reason = match self.client.hold_next_step {
            true => StopReason::LibrariesChanged,
            false if is_at_breakpoint || passes_breakpoint && pc == self.client.jumped_from => {
                StopReason::Signal(Signal(0))
            }
            false => StopReason::Stepped,
        };
        Stop { thread, reason }
    }
}

/// The address of a breakpoint on an instruction.
pub(super) fn site(breakpoint: &Breakpoint) -> Option<u64> {
    match *breakpoint {
        Breakpoint::Software { address, .. } | Breakpoint::Hardware { address, .. } => Some(address),
        Breakpoint::Watchpoint { .. } => None,
    }
}

pub(super) fn is_breakpoint(reason: StopReason) -> bool {
    matches!(reason, StopReason::SoftwareBreakpoint | StopReason::HardwareBreakpoint)
}
