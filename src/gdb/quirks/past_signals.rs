//! GDB holds a signal at which it stops, and has the thread take it at the next resume. One from the past has been
//! taken already, and must never reach the live process.

use std::collections::BTreeMap;

use etmdb_core::{Action, Signal, Stop, StopReason, ThreadId};
use gdbstub_target::Resume;

/// The signals from the past that GDB holds.
#[derive(Default)]
pub struct PastSignals(BTreeMap<ThreadId, Signal>);

impl PastSignals {
    /// Notes a stop that GDB is told of, and whether that is at a signal in the past.
    pub fn note_stop(&mut self, Stop { thread, reason }: Stop, is_at_past_signal: bool) {
        match reason {
            StopReason::Signal(signal) if is_at_past_signal => self.0.insert(thread, signal),
            _ => self.0.remove(&thread),
        };
    }

    /// Takes those signals out of a resume.
    pub fn remove_from(&mut self, resume: &mut Resume) {
        let Resume::Forward { actions, .. } = resume else { return };
        for (thread, action) in actions {
            let held = self.0.remove(thread);
            if let Action::Continue(signal) | Action::Step(signal) = action {
                signal.take_if(|signal| Some(*signal) == held);
            }
        }
    }
}
