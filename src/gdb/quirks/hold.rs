//! GDB and its front ends show a new place only after a stop. So after a jump, the script has GDB make a step, which
//! the server answers without moving.

use etmdb_core::{Address, Stop, StopReason, ThreadId};

use crate::gdb::explain::plain_stop;
use crate::gdb::libraries::Libraries;
use crate::gdb::session::Session;

/// Whether the next step is to report a stop without moving.
#[derive(Default)]
pub struct Hold {
    is_on: bool,
    /// The pc before the last jump.
    jumped_from: Option<Address>,
}

impl Hold {
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn turn_on(&mut self) {
        self.is_on = true;
    }

    pub fn note_jump(&mut self, from: Option<Address>) {
        self.jumped_from = from;
    }

    /// Returns the stop that answers the step. If GDB must first read the library list, the hold stays on.
    pub fn stop(
        &mut self,
        session: &mut Session,
        libraries: &mut Libraries,
        thread: ThreadId,
        passes_breakpoint: bool,
    ) -> Stop {
        let view = session.view();
        let past_code = view.past(thread).and_then(|here| view.history(thread).ok()?.space_at(here)).cloned();
        let space = past_code.unwrap_or_else(|| session.latest_code(thread));
        self.is_on = libraries.suit(session, thread, &space);
        if self.is_on {
            return Stop { thread, reason: StopReason::LibrariesChanged };
        }
        // A jump is not a hit, but GDB would take a step that ends on a breakpoint for one, and run its commands. The
        // breakpoint that GDB is stepping over, where the jump began, is not among those that we know.
        let pc = session.view().pc(thread);
        let is_at_breakpoint = pc.is_some_and(|pc| session.replayer().breakpoints().hit_at(pc).is_some());
        if is_at_breakpoint || passes_breakpoint && pc == self.jumped_from {
            return plain_stop(thread);
        }
        Stop { thread, reason: StopReason::Stepped }
    }
}
