//! The signal at which a live process stopped, until it is delivered or refused.
//!
//! A client holds such a signal and passes it on at the next resume. But it drops it on going backwards, or on getting
//! another stop instead of a run. Reporting it again puts it back in its hands, as does naming it to a new client.

use etmdb_core::{Action, Address, Signal, Stop, StopReason, ThreadId};

/// The signal that the process is about to take, if there is one.
#[derive(Default)]
pub struct PendingSignal(Option<Pending>);

struct Pending {
    thread: ThreadId,
    signal: Signal,
    /// Whether the client no longer holds it.
    is_forgotten: bool,
    /// The pc that it belongs to, while the client has the thread elsewhere, as it has for a call.
    home: Option<Address>,
}

impl PendingSignal {
    /// Takes the signal of a stop, unless it is one that debugging itself causes.
    pub(super) fn note(&mut self, Stop { thread, reason }: Stop) {
        if let StopReason::Signal(signal) = reason
            && ![Signal::INT, Signal::TRAP, Signal(0)].contains(&signal)
        {
            self.0 = Some(Pending { thread, signal, is_forgotten: false, home: None });
        }
    }

    /// Returns the signal and its thread, unless the client has that thread elsewhere.
    pub fn get(&self) -> Option<(ThreadId, Signal)> {
        self.0.as_ref().filter(|pending| pending.home.is_none()).map(|pending| (pending.thread, pending.signal))
    }

    /// Returns the same, and drops the signal in any case.
    pub(super) fn take(&mut self) -> Option<(ThreadId, Signal)> {
        std::mem::take(self).get()
    }

    /// Returns the signal if it is this thread's, for a new client to hold.
    pub fn announce(&mut self, thread: ThreadId) -> Option<Signal> {
        let pending = self.0.as_mut().filter(|pending| pending.thread == thread && pending.home.is_none())?;
        pending.is_forgotten = false;
        Some(pending.signal)
    }

    /// Adds the signal of a crash to a resume by a client that has been shown it and does not hold it.
    pub fn deliver_crash(&self, actions: &mut Vec<(ThreadId, Action)>, others_continue: bool) {
        let Some(Pending { thread, signal, is_forgotten: false, home: None }) = self.0 else { return };
        if !signal.is_crash() {
            return;
        }
        match actions.iter_mut().find(|(id, _)| *id == thread) {
            Some((_, Action::Continue(own) | Action::Step(own))) => *own = own.or(Some(signal)),
            Some((_, action)) => *action = Action::Step(Some(signal)),
            None if others_continue => actions.push((thread, Action::Continue(Some(signal)))),
            None => {}
        }
    }

    /// Notes that the client no longer holds the signal.
    pub fn note_forgotten(&mut self) {
        if let Some(pending) = &mut self.0 {
            pending.is_forgotten = true;
        }
    }

    /// Notes that the client has changed a thread's pc. The signal is dropped if the thread comes home in any other
    /// way than from a call: the client has skipped it.
    pub(super) fn note_jump(&mut self, thread: ThreadId, from: Address, to: Address, ends_call: bool) {
        let Some(pending) = self.0.as_mut().filter(|pending| pending.thread == thread && from != to) else { return };
        match pending.home {
            None => pending.home = Some(from),
            Some(home) if home == to && ends_call => pending.home = None,
            Some(home) if home == to || home == from => self.0 = None,
            Some(_) => {}
        }
    }

    /// Returns the stop to report instead of this resume, if there is one.
    pub(super) fn note_resume(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) -> Option<Stop> {
        let pending = self.0.as_mut()?;
        let action = actions.iter().find(|(thread, _)| *thread == pending.thread).map(|(_, action)| action);
        if action.and_then(signal_of).is_none() {
            if pending.home.is_some() || action.is_none() && !others_continue {
                return None;
            } else if pending.is_forgotten {
                pending.is_forgotten = false;
                return Some(Stop { thread: pending.thread, reason: StopReason::Signal(pending.signal) });
            }
        }
        self.0 = None;
        None
    }
}

/// Returns the signal that an action delivers.
pub fn signal_of(action: &Action) -> Option<Signal> {
    match *action {
        Action::Continue(signal) | Action::Step(signal) => signal,
        Action::RangeStep(_) => None,
    }
}
