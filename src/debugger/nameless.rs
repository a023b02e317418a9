//! Ends a `reverse-finish` or a `reverse-step` that comes back into a caller with no name.
//!
//! GDB wants to leave such a function. Even going backwards, it does so with a breakpoint on the return address, which
//! lies in the future. So it would run to the start of history.

use etmdb_core::{Signal, Stop, StopReason, ThreadId};
use etmdb_decode::Exit;
use etmdb_frames::arm;
use etmdb_history::Position;

use super::Debugger;

/// The most instructions that a linker's stub has.
const STUB_LENGTH: u64 = 8;

impl Debugger {
    /// Returns a stop at the call, if the reverse continue that GDB has just asked for is such a run.
    pub(super) fn stop_in_nameless_caller(&mut self, thread: ThreadId) -> Option<Stop> {
        if self.client.was_at_prompt || self.client.went_forward || self.client.is_at_breakpoint {
            return None;
        }
        let (here, history) = (self.past(thread)?, self.histories.get(thread)?);
        let run = self.cursor.runs_in(history, here..here + 1, |visit| Err(visit.run)).err()?;
        if !matches!(run.exit, Exit::Call | Exit::Jump) || history.space_at(here)?.function(run.start).is_some() {
            return None;
        }
        // In 32-bit code, GDB may have found no better return address than the placeholder in lr.
        let placeholder = self.is_32_bit().then_some(arm::PLACEHOLDER);
        let mut exits = self.frames(thread)?.return_addresses.first().copied().into_iter().chain(placeholder);
        if !exits.any(|exit| self.breakpoint_at(exit).is_some() && !self.client.finish.began_with(exit)) {
            return None;
        }
        if run.exit == Exit::Jump
            && let Some(call) = self.call_of_stub(thread, here)
        {
            self.move_to(thread, call);
        }
        Some(Stop { thread, reason: StopReason::Signal(Signal(0)) })
    }

    fn call_of_stub(&mut self, thread: ThreadId, here: Position) -> Option<Position> {
        self.cursor.call_of(self.histories.get(thread)?, here).filter(|&call| here - call <= STUB_LENGTH)
    }
}
