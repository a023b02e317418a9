//! Lets `next` and its reverse go over an interrupt.
//!
//! GDB goes over a function only if its caller is the frame that is being stepped, and a handler's is a signal frame. So
//! a handler that a command has stepped into seems to have been called, until that command is over.

use etmdb_core::ThreadId;
use etmdb_history::{FrameId, FrameKind, Position};
use etmdb_replay::View;

/// What one of the client's commands has done so far.
#[derive(Default)]
pub struct HandlerAsCall {
    start: Option<(ThreadId, Position)>,
    was_step: bool,
    /// The handler that it has last stepped into.
    entered: Option<FrameId>,
}

impl HandlerAsCall {
    pub fn new(start: Option<(ThreadId, Position)>) -> Self {
        Self { start, ..Self::default() }
    }

    pub fn note_move(&mut self, is_step: bool) {
        self.was_step = is_step;
    }

    /// Whether the innermost frame at a place is such a handler.
    pub fn applies(&mut self, view: &mut View<'_>, place: (ThreadId, Position)) -> bool {
        let Some(handler) = self.new_handler(view, place) else { return false };
        if self.was_step {
            self.entered = Some(handler);
        }
        self.entered == Some(handler)
    }

    /// Returns the innermost frame, if it is an interrupt's handler that the command did not begin in.
    fn new_handler(&self, view: &mut View<'_>, (thread, position): (ThreadId, Position)) -> Option<FrameId> {
        let (_, start) = self.start.filter(|&(own, _)| own == thread)?;
        let (history, cursor) = (view.history(thread).ok()?, view.cursor());
        if cursor.innermost(history, position) != Some(FrameKind::Handler(None)) {
            return None;
        }
        let handler = cursor.stack(history, position)?.frames.first().filter(|frame| frame.is_vector)?.id;
        handler.filter(|_| cursor.stack(history, start).is_some_and(|at| at.frames.iter().all(|own| own.id != handler)))
    }
}
