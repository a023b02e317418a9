//! What GDB's resumes and stops so far imply for the next.

use etmdb_core::StopReason;
use gdbstub_target::Resume;

use crate::inferior::is_breakpoint;

/// Where GDB is in its exchange of resumes and stops. One of its commands may be made of many.
#[derive(Default)]
pub struct Exchange {
    /// The reason of the last stop that it was told of.
    last_stop: Option<StopReason>,
    /// Whether it has been back to its prompt since it last moved in the past.
    was_at_prompt: bool,
    /// Whether its last live resume was of one thread alone, as a step over a breakpoint is.
    holds_other_threads: bool,
    /// What it has asked for, while the process makes a step of our own first.
    after_step: Option<Resume>,
}

impl Exchange {
    pub fn note_stop(&mut self, reason: StopReason) {
        self.last_stop = Some(reason);
    }

    pub fn note_prompt(&mut self) {
        self.was_at_prompt = true;
    }

    /// Notes that a move in the past begins, and returns whether it is the first of a command.
    pub fn note_move(&mut self) -> bool {
        std::mem::take(&mut self.was_at_prompt)
    }

    /// Notes that the live process is to run.
    pub fn note_live_resume(&mut self, others_continue: bool) {
        self.holds_other_threads = !others_continue;
    }

    /// Whether GDB's last live resume was of one thread alone.
    pub fn holds_other_threads(&self) -> bool {
        self.holds_other_threads
    }

    /// Keeps a resume until the process has made a step of our own.
    pub fn defer(&mut self, resume: Resume) {
        self.after_step = Some(resume);
    }

    /// Returns that resume, once.
    pub fn take_deferred(&mut self) -> Option<Resume> {
        self.after_step.take()
    }

    /// Whether GDB is going on with a command, from a stop at a breakpoint.
    pub fn goes_on_from_breakpoint(&self) -> bool {
        !self.was_at_prompt && self.last_stop.is_some_and(is_breakpoint)
    }

    /// Whether GDB is going on with a command, from any other stop.
    pub fn goes_on_from_other_stop(&self) -> bool {
        !self.was_at_prompt && !self.last_stop.is_some_and(is_breakpoint)
    }

    /// Whether the last stop was at a watchpoint.
    pub fn is_at_watchpoint(&self) -> bool {
        matches!(self.last_stop, Some(StopReason::Watchpoint(..)))
    }
}

/// Whether steps have taken one thread past what another did, which leaves the threads at different times.
#[derive(Default)]
pub struct Drift {
    now: bool,
    /// GDB's own steps within a command do not count.
    at_prompt: bool,
}

impl Drift {
    /// Notes the end of a move of one thread. `passes_others` is asked only if it can make a difference.
    pub fn note_lone_move(&mut self, passes_others: impl FnOnce() -> bool) {
        self.now = self.now || passes_others();
    }

    /// Notes that all the threads have moved together.
    pub fn note_joint_move(&mut self) {
        self.now = false;
    }

    pub fn note_prompt(&mut self) {
        self.at_prompt = self.now;
    }

    /// Returns, once, whether the threads were at different times at the last prompt.
    pub fn take(&mut self) -> bool {
        std::mem::take(&mut self.at_prompt)
    }
}
