//! Moving through the past, and deciding when a resume belongs to the live process instead.

use std::ops::Range;
use std::time::{Duration, Instant};

use gdbstub_target::aarch64::{v, x};
use gdbstub_target::{Action, Breakpoint, Result, Resume, Signal, Stop, StopReason, ThreadId};

use super::pending::signal_of;
use super::search::Search;
use super::watching::Watching;
use super::{Debugger, Subject};
use crate::history::{Direction, History, Position};
use crate::image::Address;
use crate::recover::values::Progress;

pub(super) enum Motion {
    Idle,
    /// GDB has asked for this while the last run is still being decoded.
    Queued(Resume),
    Live {
        is_interrupted: bool,
    },
    /// The process has stopped, and its trace is being decoded.
    Decoding {
        stop: Stop,
        is_interrupted: bool,
    },
    Replay(Replay),
    /// Decided, but GDB's first questions would take too long. Here the work can be interrupted.
    Recovering(Stop),
    /// Decided, and waiting to be reported.
    Done(Stop),
}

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
    pub(super) fn start(&mut self, resume: Resume) -> Result<()> {
        if !self.is_decoded_within(Duration::ZERO) {
            self.motion = Motion::Queued(resume);
            return Ok(());
        }
        (self.client.pagers, self.client.saving, self.client.after_step) = Default::default();
        if let Resume::Forward { .. } = resume
            && let Some(stop) = self.final_signal().or_else(|| self.take_exit())
        {
            self.motion = Motion::Done(stop);
            return Ok(());
        }
        let passes_breakpoint = match &resume {
            Resume::Forward { others_continue, .. } => !others_continue,
            _ => self.client.is_at_breakpoint && !self.client.was_at_prompt,
        };
        let is_alone = matches!(resume, Resume::Forward { others_continue: false, .. });
        self.refuse_signals(&resume);
        let one = || Some(Address(0)..Address(0));
        let (thread, direction, step) = match resume {
            Resume::ReverseStep(thread) => (thread, Direction::Backward, one()),
            Resume::ReverseContinue(thread) => (thread, Direction::Backward, None),
            Resume::Forward { actions, others_continue } if self.writable().is_ok() && !self.client.hold_next_step => {
                // GDB may still name a thread that it met in the past and that has exited since.
                let (actions, dead): (Vec<_>, Vec<_>) =
                    actions.into_iter().partition(|(id, _)| self.past(*id).is_none());
                let is_stuck =
                    dead.iter().any(|(_, action)| !others_continue || !matches!(action, Action::Continue(_)));
                self.client.bystanders.clear();
                self.client.watched_values.clear();
                (self.lead, self.client.has_drifted) = (None, false);
                self.client.holds_other_threads = !others_continue;
                let early = if is_stuck {
                    self.say("This thread has exited. Select another to step.");
                    Some(Stop { thread: self.current, reason: StopReason::Signal(Signal(0)) })
                } else if self.client.past_libraries.is_empty() {
                    // The state from which the next instruction runs is the one at the end of the vfork.
                    if !self.writable()?.is_in_vfork {
                        self.note_departure();
                    }
                    if self.step_off_last_hit(&actions, others_continue)? {
                        self.client.after_step = Some(Resume::Forward { actions, others_continue });
                        None
                    } else {
                        self.client.has_gone_back = false;
                        self.run_process(&actions, others_continue)?
                    }
                } else {
                    self.client.past_libraries.clear();
                    Some(Stop { thread: self.current, reason: StopReason::LibrariesChanged })
                };
                self.motion = early.map_or(Motion::Live { is_interrupted: false }, Motion::Done);
                return Ok(());
            }
            Resume::Forward { actions, others_continue } => match actions.into_iter().next() {
                Some((thread, Action::Step(_))) => (thread, Direction::Forward, one()),
                Some((thread, Action::RangeStep(range))) => {
                    (thread, Direction::Forward, Some(Address(range.start)..Address(range.end)))
                }
                Some((thread, Action::Continue(_))) if !others_continue => (thread, Direction::Forward, None),
                _ if self.positions.contains_key(&self.current) => (self.current, Direction::Forward, None),
                _ => (self.positions.keys().next().copied().unwrap_or(self.current), Direction::Forward, None),
            },
        };
        if let Subject::Live(live) = &mut self.subject {
            live.signal.note_forgotten();
        }
        if self.client.hold_next_step {
            self.motion = Motion::Recovering(self.hold(thread, passes_breakpoint));
            return Ok(());
        }
        (self.lead, self.client.has_gone_back) = (None, true);
        let mut sites: Vec<Address> = self.client.breakpoints.iter().filter_map(site).map(Address).collect();
        sites.sort_unstable();
        let watching = self.watching(thread);
        self.watch_for_finish(thread, direction, &sites);
        self.client.went_forward = direction == Direction::Forward;
        self.frames = None;
        let start = self.position(thread);
        let together = if step.is_none() && !is_alone { self.search_together(thread, &watching) } else { None };
        if together.is_some() && self.needs_all_libraries(thread) {
            self.motion = Motion::Done(Stop { thread, reason: StopReason::LibrariesChanged });
            return Ok(());
        } else if together.is_none() {
            self.client.bystanders.remove(&thread);
        }
        let replay =
            Replay { thread, direction, step, start, passes_breakpoint, sites, announced: None, together, watching };
        self.motion = Motion::Replay(replay);
        Ok(())
    }

    /// The signal at which the process stopped needs no word: it is kept for when the process runs.
    fn refuse_signals(&mut self, resume: &Resume) {
        if let (Subject::Live(live), Resume::Forward { actions, .. }) = (&self.subject, resume)
            && !self.positions.is_empty()
            && actions.iter().any(|(id, action)| signal_of(action).is_some_and(|s| live.signal.get() != Some((*id, s))))
        {
            self.say("Warning: the signal was not sent, because the past cannot be changed.");
        }
    }

    pub(super) fn advance(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        let stop = match std::mem::replace(&mut self.motion, Motion::Idle) {
            Motion::Idle => Stop { thread: self.current, reason: StopReason::Stepped },
            Motion::Done(stop) => stop,
            Motion::Queued(resume) => {
                self.is_decoded_within(timeout);
                return self.start(resume).map(|()| None);
            }
            Motion::Live { is_interrupted } => {
                let Some(stop) = self.take_stop(timeout)? else {
                    self.motion = Motion::Live { is_interrupted };
                    return Ok(None);
                };
                let sequel = self.client.after_step.take();
                if let Some(resume) = sequel.filter(|_| stop.reason == StopReason::Stepped && !is_interrupted) {
                    return self.start(resume).map(|()| None);
                }
                self.motion = Motion::Decoding { stop, is_interrupted };
                return self.advance(timeout);
            }
            Motion::Decoding { stop, is_interrupted } => {
                // The Ctrl-C that stopped the process counts too: at a second one, GDB only offers to disconnect.
                let is_end =
                    matches!(stop.reason, StopReason::Exited(_) | StopReason::Killed(_) | StopReason::Executed);
                let waits = is_end || !is_interrupted;
                if !self.is_decoded_within(if waits { timeout } else { Duration::ZERO }) {
                    if waits {
                        self.motion = Motion::Decoding { stop, is_interrupted };
                        return Ok(None);
                    }
                    self.say(
                        "The trace is still being decoded. Until it is done, moves and record commands wait, \
                         and the process cannot be changed.",
                    );
                }
                self.arrive(stop)
            }
            Motion::Replay(mut replay) => {
                let deadline = Instant::now() + timeout;
                let reason = loop {
                    if let Some(reason) = self.replay_some(&mut replay) {
                        break reason;
                    } else if Instant::now() >= deadline {
                        self.motion = Motion::Replay(replay);
                        return Ok(None);
                    }
                };
                self.motion = Motion::Recovering(self.finish(&replay, reason));
                return self.advance(timeout);
            }
            Motion::Recovering(stop) => {
                let deadline = Instant::now() + timeout;
                while !self.prepare(stop) {
                    if Instant::now() >= deadline {
                        self.motion = Motion::Recovering(stop);
                        return Ok(None);
                    }
                }
                stop
            }
        };
        self.current = stop.thread;
        self.client.is_at_breakpoint =
            matches!(stop.reason, StopReason::SoftwareBreakpoint | StopReason::HardwareBreakpoint);
        self.client.is_at_watchpoint = matches!(stop.reason, StopReason::Watchpoint(..));
        Ok(Some(stop))
    }

    pub(super) fn halt(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.motion, Motion::Idle) {
            Motion::Replay(replay) => self.motion = Motion::Done(self.finish(&replay, StopReason::Signal(Signal::INT))),
            // GDB must still hear of a hit, which it will not meet again.
            Motion::Recovering(Stop { thread, reason: StopReason::Stepped }) => {
                self.motion = Motion::Done(Stop { thread, reason: StopReason::Signal(Signal::INT) });
            }
            Motion::Recovering(stop) => self.motion = Motion::Done(stop),
            Motion::Queued(_) => {
                self.writable()?.signal.note_forgotten();
                self.motion = Motion::Done(Stop { thread: self.current, reason: StopReason::Signal(Signal::INT) });
            }
            Motion::Live { .. } => {
                self.motion = Motion::Live { is_interrupted: true };
                self.writable()?.process.interrupt()?;
            }
            Motion::Decoding { stop, .. } => self.motion = Motion::Decoding { stop, is_interrupted: true },
            other => self.motion = other,
        }
        Ok(())
    }

    /// What a move is busy with, in words.
    pub(super) fn work_under_way(&self) -> Option<String> {
        let replay = match &self.motion {
            Motion::Replay(replay) => replay,
            Motion::Recovering(_) => return Some("Working out values".into()),
            Motion::Queued(_) | Motion::Decoding { .. } => {
                return Some(format!("Decoding: {}%", self.histories.percent()));
            }
            Motion::Idle | Motion::Live { .. } | Motion::Done(_) => return None,
        };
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
        Some(format!("Searching: {}%", 100 * done / all.max(1)))
    }

    /// Works towards the values at a stop. Returns true when they are ready.
    fn prepare(&mut self, Stop { thread, reason }: Stop) -> bool {
        let Some(position) = self.past(thread).filter(|_| !self.is_32_bit() && reason != StopReason::LibrariesChanged)
        else {
            return true;
        };
        let (values, histories) = self.values();
        values.prepare(histories, thread, position)
    }

    /// The signal that ended a recorded process, if going forward can only meet it again.
    fn final_signal(&self) -> Option<Stop> {
        let Subject::File(file) = &self.subject else { return None };
        let is_at_end = self.positions.is_empty() && !self.client.hold_next_step;
        let is_listed = |stop: &Stop| file.threads.iter().any(|thread| thread.id == stop.thread);
        file.end.filter(|stop| is_at_end && is_listed(stop) && matches!(stop.reason, StopReason::Signal(_)))
    }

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

    /// Moves by one instruction, or by one slice when searching. Returns a reason if the thread is to stop.
    fn replay_some(&mut self, replay: &mut Replay) -> Option<StopReason> {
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

    fn breakpoint_at(&self, pc: Address) -> Option<StopReason> {
        let breakpoint = self.client.breakpoints.iter().find(|breakpoint| site(breakpoint) == Some(pc.0))?;
        Some(if let Breakpoint::Hardware { .. } = breakpoint {
            StopReason::HardwareBreakpoint
        } else {
            StopReason::SoftwareBreakpoint
        })
    }

    /// Tells the user what the move passed over.
    fn finish(&mut self, replay: &Replay, reason: StopReason) -> Stop {
        let thread = replay.thread;
        let here = self.position(thread);
        self.client.has_drifted =
            replay.together.is_none() && (self.client.has_drifted || self.passes_others(thread, replay.start, here));
        self.explain_gaps(thread, replay.start).inspect(|line| self.say(line));
        self.explain_suspects(&replay.watching, replay.step.is_some());
        let pc = |debugger: &mut Self, position| {
            debugger.histories.get(thread).and_then(|history| debugger.cursor.pc(history, position))
        };
        match reason {
            StopReason::HistoryBegin => drop(self.explain_start(thread).inspect(|line| self.say(line))),
            StopReason::HistoryEnd => {
                let ending = if let Subject::File(file) = &self.subject { file.ending() } else { None };
                self.explain_end(thread).into_iter().chain(ending).for_each(|line| self.say(line));
            }
            StopReason::SoftwareBreakpoint
                if self.client.finish_site.is_some() && pc(self, here) == self.client.finish_site =>
            {
                self.explain_result(thread).inspect(|line| self.say(line));
                return Stop { thread, reason };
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
    fn hold(&mut self, thread: ThreadId, passes_breakpoint: bool) -> Stop {
        let space = self.history(thread).and_then(|history| history.space_at(self.position(thread))).cloned();
        let space = space.filter(|_| self.past(thread).is_some()).unwrap_or_else(|| self.latest_code(thread));
        self.client.hold_next_step = self.needs_libraries_for(thread, &space);
        // A jump is not a hit, but GDB would take a step that ends on a breakpoint for one, and run its commands. The
        // breakpoint that GDB is stepping over, where the jump began, is not among those that we know.
        let here = self.position(thread);
        let pc = self.histories.get(thread).and_then(|history| self.cursor.pc(history, here));
        let is_at_breakpoint = pc.is_some_and(|pc| self.breakpoint_at(pc).is_some());
        let is_watchpoint = |breakpoint| site(breakpoint).is_none();
        if !self.client.has_script && !self.client.hold_next_step && self.client.breakpoints.iter().any(is_watchpoint) {
            self.say("Warning: watchpoints have their values from before the jump. Disable and enable them.");
        }
        let reason = match self.client.hold_next_step {
            true => StopReason::LibrariesChanged,
            false if is_at_breakpoint || passes_breakpoint && pc == self.client.jumped_from => {
                StopReason::Signal(Signal(0))
            }
            false => StopReason::Stepped,
        };
        Stop { thread, reason }
    }

    fn explain_result(&mut self, thread: ThreadId) -> Option<String> {
        let known = self.past_registers(thread)?;
        let names = [(x(0), "x0"), (x(1), "x1"), (v(0), "v0")]
            .into_iter()
            .filter(|&(register, _)| known.get(register).is_none());
        match names.map(|(_, name)| name).collect::<Vec<_>>()[..] {
            _ if self.is_32_bit() => {
                Some("Warning: return values are not known in the past. Ignore any \"Value returned\".".into())
            }
            [] => None,
            ref names => Some(format!(
                "Warning: ignore any \"Value returned\" that is in {}: it is not known.",
                names.join(" or ")
            )),
        }
    }

    /// GDB prints a return value after `finish` even if x0 is unavailable, and it prints zero. The script prevents that.
    /// Without it we can only warn, and `finish` shows only as a breakpoint on a return address from the very start.
    fn watch_for_finish(&mut self, thread: ThreadId, direction: Direction, sites: &[Address]) {
        if std::mem::take(&mut self.client.was_at_prompt) {
            let is_possible = direction == Direction::Forward && !self.client.has_script;
            let frames = self.frames(thread).filter(|_| is_possible);
            let site = frames
                .and_then(|frames| frames.return_addresses.iter().find(|address| sites.contains(address)).copied());
            self.client.finish_site = site;
        }
    }
}

/// The address of a breakpoint on an instruction.
pub(super) fn site(breakpoint: &Breakpoint) -> Option<u64> {
    match *breakpoint {
        Breakpoint::Software { address, .. } | Breakpoint::Hardware { address, .. } => Some(address),
        Breakpoint::Watchpoint { .. } => None,
    }
}
