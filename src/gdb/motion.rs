//! A resume from GDB's request to its stop, and whether it belongs to the live process or to the past.

use std::time::{Duration, Instant};

use etmdb_core::{Action, Address, Signal, Stop, StopReason, ThreadId};
use etmdb_history::Direction;
use etmdb_replay::{Extent, Move, MoveEvent, site};
use gdbstub_target::{ClientKind, Result, Resume};

use super::client::Client;
use super::error::refused;
use super::explain::{self, end_of_history, plain_stop};
use super::lifetime;
use super::session::Session;
use crate::inferior::{is_breakpoint, signal_of};

/// How far the resume under way has come.
#[derive(Default)]
pub enum Motion {
    #[default]
    Idle,
    /// GDB has asked for this while the last run is still being decoded.
    Queued(Resume),
    /// The process is running.
    Live { is_interrupted: bool },
    /// The process has stopped, and its trace is being decoded.
    Decoding { stop: Stop, is_interrupted: bool },
    /// A move through the past is under way.
    Replay(Box<Replay>),
    /// A function that GDB has called in the past is running.
    Calling,
    /// The stop is decided, but GDB's first questions would take too long. Here the work can be interrupted.
    Recovering(Stop),
    /// The stop is waiting to be reported.
    Done(Stop),
}

impl Motion {
    /// Starts what GDB has asked for.
    pub fn start(session: &mut Session, client: &mut Client, resume: Resume) -> Result<Self> {
        if !session.is_decoded_within(Duration::ZERO) {
            return Ok(Self::Queued(resume));
        }
        if let Some(stop) = client.begin_resume(session).or_else(|| end_of_process(session, client, &resume)) {
            return Ok(Self::Done(stop));
        }
        let passes_breakpoint = match &resume {
            Resume::Forward { others_continue, .. } => !others_continue,
            _ => client.exchange().goes_on_from_breakpoint(),
        };
        refuse_signals(session, &resume);
        let (thread, direction, extent) = match resume {
            Resume::ReverseStep(thread) => (thread, Direction::Backward, ONE_STEP),
            Resume::ReverseContinue(thread) => (thread, Direction::Backward, Extent::ContinueAll),
            Resume::Forward { actions, others_continue } if session.writable().is_ok() && !client.is_held() => {
                let early = run_live(session, client, actions, others_continue)?;
                return Ok(early.map_or(Self::Live { is_interrupted: false }, Self::Done));
            }
            Resume::Forward { actions, others_continue } => {
                let (thread, extent) = forward_move(session, actions, others_continue);
                (thread, Direction::Forward, extent)
            }
        };
        session.note_signal_forgotten();
        if client.is_held() {
            return Ok(Self::Recovering(client.held_stop(session, thread, passes_breakpoint)));
        }
        if (direction, &extent) == (Direction::Backward, &Extent::ContinueAll) && client.stop_runaway(session, thread) {
            return Ok(Self::Recovering(plain_stop(thread)));
        }
        let replay = Replay { movement: client.begin_move(session, thread, direction, extent), passes_breakpoint };
        // GDB must know a library before it meets it, to put its pending breakpoints there.
        if replay.movement.searches_all_threads() && client.libraries().suit_all_history(session, thread) {
            return Ok(Self::Done(Stop { thread, reason: StopReason::LibrariesChanged }));
        }
        Ok(Self::Replay(Box::new(replay)))
    }

    /// Works or waits for about `timeout` at most. Returns the stop, if it is time to report one.
    pub fn advance(&mut self, session: &mut Session, client: &mut Client, timeout: Duration) -> Result<Option<Stop>> {
        let stop = match std::mem::take(self) {
            Self::Idle => Stop { thread: session.current(), reason: StopReason::Stepped },
            Self::Done(stop) => stop,
            Self::Queued(resume) => {
                session.is_decoded_within(timeout);
                *self = Self::start(session, client, resume)?;
                return Ok(None);
            }
            Self::Live { is_interrupted } => {
                let Some(stop) = session.take_stop(timeout)? else {
                    *self = Self::Live { is_interrupted };
                    return Ok(None);
                };
                // A step of our own may be the thread's last.
                let has_stepped = matches!(stop.reason, StopReason::Stepped | StopReason::NoneResumed);
                if let Some(resume) = client.take_deferred()
                    && has_stepped
                    && !is_interrupted
                {
                    *self = Self::start(session, client, resume)?;
                    return Ok(None);
                }
                *self = Self::Decoding { stop, is_interrupted };
                return self.advance(session, client, timeout);
            }
            Self::Decoding { stop, is_interrupted } => {
                // The Ctrl-C that stopped the process counts too: at a second one, GDB only offers to disconnect.
                let is_end =
                    matches!(stop.reason, StopReason::Exited(_) | StopReason::Killed(_) | StopReason::Executed);
                let waits = is_end || !is_interrupted;
                if !session.is_decoded_within(if waits { timeout } else { Duration::ZERO }) {
                    if waits {
                        *self = Self::Decoding { stop, is_interrupted };
                        return Ok(None);
                    }
                    session.console().say(
                        "The trace is still being decoded. Until it is done, moves and record commands wait, \
                         and the process cannot be changed.",
                    );
                }
                lifetime::arrive(session, client, stop)
            }
            Self::Replay(mut replay) => {
                let Some(reason) = replay.advance(session, client, Instant::now() + timeout) else {
                    *self = Self::Replay(replay);
                    return Ok(None);
                };
                *self = Self::Recovering(replay.finish(session, client, reason));
                return self.advance(session, client, timeout);
            }
            // Nothing that is kept of GDB's moves has a part in a call.
            Self::Calling => {
                let stop = client.calls().advance(session, Instant::now() + timeout);
                if stop.is_none() {
                    *self = Self::Calling;
                }
                return Ok(stop);
            }
            Self::Recovering(stop) => {
                if !recover(session, client, stop, Instant::now() + timeout) {
                    *self = Self::Recovering(stop);
                    return Ok(None);
                }
                stop
            }
        };
        session.select(stop.thread);
        client.note_stop(session, stop);
        Ok(Some(stop))
    }

    /// Makes the resume under way stop soon.
    pub fn interrupt(&mut self, session: &mut Session, client: &mut Client) -> Result<()> {
        const INTERRUPTED: StopReason = StopReason::Signal(Signal::INT);
        match std::mem::take(self) {
            Self::Replay(replay) => *self = Self::Done(replay.finish(session, client, INTERRUPTED)),
            Self::Calling => {
                let stop = client.calls().give_up(session, "it was interrupted");
                *self = Self::Done(Stop { reason: INTERRUPTED, ..stop });
            }
            Self::Recovering(Stop { thread, reason: StopReason::Stepped }) => {
                *self = Self::Done(Stop { thread, reason: INTERRUPTED });
            }
            // GDB must still hear of a hit, which it will not meet again.
            Self::Recovering(stop) => *self = Self::Done(stop),
            Self::Queued(_) => {
                session.writable()?.signal().note_forgotten();
                *self = Self::Done(Stop { thread: session.current(), reason: INTERRUPTED });
            }
            Self::Live { .. } => {
                *self = Self::Live { is_interrupted: true };
                session.writable()?.interrupt().map_err(refused)?;
            }
            Self::Decoding { stop, .. } => *self = Self::Decoding { stop, is_interrupted: true },
            other @ (Self::Idle | Self::Done(_)) => *self = other,
        }
        Ok(())
    }

    /// Returns what the resume is busy with, in words.
    pub fn work_under_way(&self, session: &mut Session) -> Option<String> {
        match self {
            Self::Replay(replay) => Some(format!("Searching: {}%", replay.movement.percent_searched(&session.view())?)),
            Self::Recovering(_) => Some("Working out values".into()),
            Self::Queued(_) | Self::Decoding { .. } => {
                Some(format!("Decoding: {}%", session.replayer().percent_decoded()))
            }
            Self::Idle | Self::Live { .. } | Self::Calling | Self::Done(_) => None,
        }
    }
}

const ONE_STEP: Extent = Extent::Step(Address(0)..Address(0));

/// Returns the end of the process, if GDB is owed that in place of this resume.
fn end_of_process(session: &mut Session, client: &Client, resume: &Resume) -> Option<Stop> {
    if !matches!(resume, Resume::Forward { .. }) || !session.is_at_end() || client.is_held() {
        return None;
    }
    // Going forward can only meet again the signal that ended a recorded process.
    if let Some(recorded) = session.inferior().recorded()
        && let Some(end @ Stop { thread, reason: StopReason::Signal(_) }) = recorded.end()
        && recorded.threads().iter().any(|listed| listed.id == thread)
    {
        return Some(end);
    }
    session.take_exit()
}

/// Warns of a signal that is sent in the past. The one at which the process stopped is kept for when it runs.
fn refuse_signals(session: &mut Session, resume: &Resume) {
    if !session.is_at_end()
        && session.inferior().live().is_some()
        && let Resume::Forward { actions, .. } = resume
    {
        let pending = session.pending_signal();
        if actions.iter().any(|(id, action)| signal_of(action).is_some_and(|signal| pending != Some((*id, signal)))) {
            session.console().say("Warning: the signal was not sent, because the past cannot be changed.");
        }
    }
}

/// Returns which thread a forward resume in the past moves, and how far.
fn forward_move(session: &Session, actions: Vec<(ThreadId, Action)>, others_continue: bool) -> (ThreadId, Extent) {
    let continues = if others_continue { Extent::ContinueAll } else { Extent::ContinueAlone };
    let (in_past, current) = (session.replayer().places().in_past(), session.current());
    match actions.into_iter().next() {
        Some((thread, Action::Step(_))) => (thread, ONE_STEP),
        Some((thread, Action::RangeStep(range))) => (thread, Extent::Step(Address(range.start)..Address(range.end))),
        Some((thread, Action::Continue(_))) if !others_continue => (thread, continues),
        _ if in_past.contains_key(&current) => (current, continues),
        _ => (in_past.keys().next().copied().unwrap_or(current), continues),
    }
}

/// Resumes the live process. Returns a stop if there is one to report before it can run.
fn run_live(
    session: &mut Session,
    client: &mut Client,
    actions: Vec<(ThreadId, Action)>,
    others_continue: bool,
) -> Result<Option<Stop>> {
    // GDB may still name a thread that it met in the past and that has exited since.
    let (mut actions, dead): (Vec<_>, Vec<_>) = actions.into_iter().partition(|(id, _)| session.past(*id).is_none());
    session.forget_moves();
    client.note_live_resume(session, others_continue);
    if dead.iter().any(|(_, action)| !others_continue || !matches!(action, Action::Continue(_))) {
        session.console().say("This thread has exited. Select another to step.");
        return Ok(Some(plain_stop(session.current())));
    }
    if client.libraries().return_to_present() {
        return Ok(Some(Stop { thread: session.current(), reason: StopReason::LibrariesChanged }));
    }
    session.before_run();
    if step_off_last_hit(session, &actions, others_continue)? {
        client.defer(Resume::Forward { actions, others_continue });
        return Ok(None);
    }
    session.writable()?.last_stop().take_visit_to_past();
    if !session.edit_breakpoints().plant() {
        session.writable()?.signal().note_forgotten();
        return Ok(Some(plain_stop(session.current())));
    }
    let live = session.writable()?;
    if client.profile().kind == ClientKind::Lldb {
        live.signal().deliver_crash(&mut actions, others_continue);
    }
    live.resume(&actions, others_continue).map_err(refused)
}

/// Starts to step a thread off a breakpoint whose hit it would report again, and returns whether there is one. The
/// resume must then follow. After a visit to the past, GDB does this only for the selected thread.
fn step_off_last_hit(session: &mut Session, actions: &[(ThreadId, Action)], others_continue: bool) -> Result<bool> {
    let hit = session.writable()?.hit_to_step_off(actions, others_continue).map_err(refused)?;
    let Some((thread, pc)) = hit else { return Ok(false) };
    if session.replayer().breakpoints().hit_at(pc).is_none() {
        return Ok(false);
    }
    session.edit_breakpoints().plant_if(|breakpoint| site(breakpoint) != Some(pc));
    session.writable()?.process_mut().resume(&[(thread, Action::Step(None))], false).map_err(refused)?;
    Ok(true)
}

/// Works towards the values at a stop in the past, until the deadline. When they are ready, says what the user must
/// know of them, and returns true.
fn recover(session: &mut Session, client: &mut Client, stop: Stop, deadline: Instant) -> bool {
    if stop.reason == StopReason::LibrariesChanged {
        return true;
    }
    let view = &mut session.view();
    while !view.prepare(stop.thread) {
        if Instant::now() >= deadline {
            return false;
        }
    }
    let lines = client.explain_stop(view, stop);
    session.console().say_all(lines);
    true
}

/// A move through the past, as GDB has asked for it.
pub struct Replay {
    movement: Move,
    /// Whether GDB may be stepping over a breakpoint, which it does with the other threads held.
    passes_breakpoint: bool,
}

impl Replay {
    /// Moves until the deadline. Returns a reason if the thread is to stop.
    fn advance(&mut self, session: &mut Session, client: &mut Client, deadline: Instant) -> Option<StopReason> {
        loop {
            let event = session.view().advance(&mut self.movement);
            let thread = self.movement.thread();
            match event {
                MoveEvent::Stopped(reason) => return Some(reason),
                MoveEvent::Accessed(access) => return Some(client.stop_at_access(session, thread, access)),
                MoveEvent::EntersCode(space) => {
                    // GDB must know a library before it meets it, to put its pending breakpoints there.
                    if client.libraries().suit(session, thread, &space) {
                        return Some(StopReason::LibrariesChanged);
                    }
                }
                MoveEvent::Moving if Instant::now() >= deadline => return None,
                MoveEvent::Moving => {}
            }
        }
    }

    /// Tells the user what the move passed over, and returns the stop to report.
    fn finish(&self, session: &mut Session, client: &mut Client, reason: StopReason) -> Stop {
        let Self { movement, passes_breakpoint } = self;
        let thread = movement.thread();
        let stop = Stop { thread, reason };
        client.end_move(session, movement);
        let lines = match reason {
            StopReason::HistoryBegin => [explain::history_start(session, thread), None],
            StopReason::HistoryEnd => [explain::history_end(session, thread), explain::ending(session.inferior())],
            _ if is_breakpoint(reason) && movement.direction() == Direction::Forward && client.profile().is_gdb() => {
                let Some(line) = client.unknown_result(session, thread) else { return stop };
                session.console().say(line);
                return plain_stop(thread);
            }
            _ => return stop,
        };
        session.console().say_all(lines.into_iter().flatten());
        end_of_history(session.console(), stop, movement.is_step() && *passes_breakpoint)
    }
}
