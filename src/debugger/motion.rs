//! A move from GDB's request to its stop, and whether it belongs to the live process or to the past.

use std::time::{Duration, Instant};

use etmdb_core::{Action, Address, Signal, Stop, StopReason};
use etmdb_history::Direction;
use gdbstub_target::{Result, Resume};

use super::pending::signal_of;
use super::replay::{Replay, is_breakpoint};
use super::{Debugger, Subject};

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

impl Debugger {
    pub(super) fn start(&mut self, resume: Resume) -> Result<()> {
        if !self.is_decoded_within(Duration::ZERO) {
            self.motion = Motion::Queued(resume);
            return Ok(());
        }
        (self.client.pagers, self.client.saving, self.client.after_step) = Default::default();
        if let Some(stop) = self.missed_store() {
            self.motion = Motion::Done(stop);
            return Ok(());
        }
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
                self.note_watchpoints();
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
        if direction == Direction::Backward
            && step.is_none()
            && let Some(stop) = self.stop_in_nameless_caller(thread)
        {
            self.motion = Motion::Recovering(stop);
            return Ok(());
        }
        self.motion = self.begin_replay(thread, direction, step, is_alone, passes_breakpoint);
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
                // The step may be the thread's last.
                let has_stepped = matches!(stop.reason, StopReason::Stepped | StopReason::NoneResumed);
                if let Some(resume) = sequel.filter(|_| has_stepped && !is_interrupted) {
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
                if stop.reason != StopReason::LibrariesChanged {
                    let mut lines = self.explain_frames(stop.thread);
                    if !self.is_passing(stop) {
                        lines.extend(self.announce_stand_ins(stop.thread));
                    }
                    for line in lines {
                        self.say(line);
                    }
                }
                stop
            }
        };
        self.current = stop.thread;
        self.client.is_at_breakpoint = is_breakpoint(stop.reason);
        self.client.is_at_watchpoint = matches!(stop.reason, StopReason::Watchpoint(..));
        self.note_store(stop);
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
                self.writable()?.process.interrupt().map_err(super::refused)?;
            }
            Motion::Decoding { stop, .. } => self.motion = Motion::Decoding { stop, is_interrupted: true },
            other => self.motion = other,
        }
        Ok(())
    }

    /// What a move is busy with, in words.
    pub(super) fn work_under_way(&self) -> Option<String> {
        match &self.motion {
            Motion::Replay(replay) => Some(format!("Searching: {}%", self.percent_searched(replay)?)),
            Motion::Recovering(_) => Some("Working out values".into()),
            Motion::Queued(_) | Motion::Decoding { .. } => Some(format!("Decoding: {}%", self.histories.percent())),
            Motion::Idle | Motion::Live { .. } | Motion::Done(_) => None,
        }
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
}
