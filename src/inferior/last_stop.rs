//! The stop that a live process is at, through the client's calls of functions and its visits to the past.

use etmdb_core::{Address, Stop, StopReason, ThreadId};

/// Whether a stop is at a breakpoint on an instruction.
pub fn is_breakpoint(reason: StopReason) -> bool {
    matches!(reason, StopReason::SoftwareBreakpoint | StopReason::HardwareBreakpoint)
}

/// Why the process last stopped, and what the client has done since.
#[derive(Default)]
pub struct LastStop {
    /// The stop, until the client puts its thread elsewhere.
    stop: Option<Stop>,
    /// Whether the client has moved in the past since the process last ran.
    has_gone_back: bool,
    before_call: Option<BeforeCall>,
}

/// What to put back when a function that the client has called returns.
struct BeforeCall {
    stop: Stop,
    pc: Address,
    has_gone_back: bool,
}

impl LastStop {
    pub(super) fn note_stop(&mut self, stop: Stop) {
        self.stop = Some(stop);
    }

    /// Returns the thread that stopped, unless the client has since put it elsewhere.
    pub(super) fn thread(&self) -> Option<ThreadId> {
        self.stop.map(|stop| stop.thread)
    }

    /// Returns that thread, if it stopped at a breakpoint.
    pub(super) fn thread_on_breakpoint(&self) -> Option<ThreadId> {
        self.stop.filter(|stop| is_breakpoint(stop.reason)).map(|stop| stop.thread)
    }

    /// Notes that the client has moved in the past.
    pub fn note_visit_to_past(&mut self) {
        self.has_gone_back = true;
    }

    /// Returns whether the client has moved in the past, and forgets that.
    pub fn take_visit_to_past(&mut self) -> bool {
        std::mem::take(&mut self.has_gone_back)
    }

    /// Notes that the client has put a thread elsewhere, perhaps to call a function. `from` is its old pc.
    pub(super) fn note_jump(&mut self, thread: ThreadId, from: Option<Address>) {
        let has_gone_back = self.has_gone_back;
        self.before_call = self.stop.zip(from).map(|(stop, pc)| BeforeCall { stop, pc, has_gone_back });
        if self.thread() == Some(thread) {
            self.stop = None;
        }
    }

    /// Notes that the client has put a thread at `to`, after a function that it called has returned.
    pub(super) fn note_end_of_call(&mut self, thread: ThreadId, to: Address) {
        if let Some(before) = self.before_call.take()
            && (before.stop.thread, before.pc) == (thread, to)
        {
            self.stop = Some(before.stop);
            self.has_gone_back = before.has_gone_back;
        }
    }
}
