//! Chooses which of several threads' stops ends a run.

use etmdb_core::{Signal, Stop, StopReason, ThreadId};

/// The stop that is to end the present run. The first that is offered wins.
#[derive(Default)]
pub struct StopChoice {
    chosen: Option<Stop>,
    /// The last hit of a breakpoint that was reported.
    last_hit: Option<Stop>,
}

impl StopChoice {
    pub fn is_made(&self) -> bool {
        self.chosen.is_some()
    }

    /// Chooses this stop, unless another came first.
    pub fn offer(&mut self, thread: ThreadId, reason: StopReason) {
        // A hit that is not reported happens again. The kernel tells of the newest thread first, so a busy one would
        // keep the others from ever having theirs reported.
        if self.chosen.is_none() || is_hit(reason) && self.chosen == self.last_hit {
            self.chosen = Some(Stop { thread, reason });
        }
    }

    pub fn take(&mut self) -> Option<Stop> {
        self.chosen.take()
    }

    pub fn clear(&mut self) {
        self.chosen = None;
    }

    pub fn note_reported(&mut self, stop: Stop) {
        if is_hit(stop.reason) {
            self.last_hit = Some(stop);
        }
    }

    /// Drops a stop of the old program. Only an interrupt outlives an exec, and it moves to the one thread left.
    pub fn note_exec(&mut self, main: ThreadId) {
        match &mut self.chosen {
            Some(Stop { thread, reason: StopReason::Signal(Signal::INT) }) => *thread = main,
            _ => self.chosen = None,
        }
    }
}

fn is_hit(reason: StopReason) -> bool {
    matches!(reason, StopReason::SoftwareBreakpoint | StopReason::HardwareBreakpoint)
}
