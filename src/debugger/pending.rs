//! The signal at which a live process stopped, until it is delivered or refused.
//!
//! GDB holds such a signal and passes it on at the next resume. But it drops it on going backwards, or on getting
//! another stop instead of a run. Reporting it again puts it back in GDB's hands, as does naming it to a new connection.

use etmdb_core::{Action, Address, Signal, Stop, StopReason, ThreadId};

#[derive(Default)]
pub(super) struct PendingSignal(Option<Pending>);

struct Pending {
    thread: ThreadId,
    signal: Signal,
    is_forgotten: bool,
    /// The pc that it belongs to, while GDB has the thread elsewhere, as it has for a call.
    home: Option<Address>,
}

impl PendingSignal {
    pub fn note(&mut self, Stop { thread, reason }: Stop) {
        if let StopReason::Signal(signal) = reason
            && ![Signal::INT, Signal::TRAP, Signal(0)].contains(&signal)
        {
            self.0 = Some(Pending { thread, signal, is_forgotten: false, home: None });
        }
    }

    pub fn get(&self) -> Option<(ThreadId, Signal)> {
        self.0.as_ref().filter(|pending| pending.home.is_none()).map(|pending| (pending.thread, pending.signal))
    }

    pub fn take(&mut self) -> Option<(ThreadId, Signal)> {
        std::mem::take(self).get()
    }

    /// Returns the signal if it is this thread's, for a new client to hold.
    pub fn announce(&mut self, thread: ThreadId) -> Option<Signal> {
        let pending = self.0.as_mut().filter(|pending| pending.thread == thread && pending.home.is_none())?;
        pending.is_forgotten = false;
        Some(pending.signal)
    }

    /// Adds the signal of a crash to a resume by LLDB, which has been shown it and does not hold it.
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

    pub fn note_forgotten(&mut self) {
        self.0.iter_mut().for_each(|pending| pending.is_forgotten = true);
    }

    /// It is dropped if the thread comes home in any other way than from a call: GDB has skipped it.
    pub fn note_jump(&mut self, thread: ThreadId, from: Address, to: Address, ends_call: bool) {
        let Some(pending) = self.0.as_mut().filter(|pending| pending.thread == thread && from != to) else { return };
        match pending.home {
            None => pending.home = Some(from),
            Some(home) if home == to && ends_call => pending.home = None,
            Some(home) if home == to || home == from => self.0 = None,
            Some(_) => {}
        }
    }

    /// Returns the stop to report instead of this resume, if there is one.
    pub fn note_resume(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) -> Option<Stop> {
        let pending = self.0.as_mut()?;
        let action = actions.iter().find(|(thread, _)| *thread == pending.thread).map(|(_, action)| action);
        if action.and_then(signal_of).is_none() {
            if pending.home.is_some() || action.is_none() && !others_continue {
                return None;
            } else if std::mem::take(&mut pending.is_forgotten) {
                return Some(Stop { thread: pending.thread, reason: StopReason::Signal(pending.signal) });
            }
        }
        self.0 = None;
        None
    }
}

pub(super) fn signal_of(action: &Action) -> Option<Signal> {
    match *action {
        Action::Continue(signal) | Action::Step(signal) => signal,
        Action::RangeStep(_) => None,
    }
}
