//! Builds a [`Resume`] from the packets that ask for one.

use etmdb_core::{Action, ThreadId};

use crate::Resume;

/// What the client has said so far about its next move.
#[derive(Default)]
pub struct ResumeBuilder {
    actions: Vec<(ThreadId, Action)>,
    /// Whether the threads that have no action stay stopped.
    is_scheduler_locked: bool,
    /// The thread that GDB last named to move alone, as it does to step one that is not selected off a breakpoint.
    named: Option<ThreadId>,
    /// The thread that was selected before such a step. GDB goes on to move it backwards without naming it again.
    waiting: Option<ThreadId>,
    /// The move that GDB has asked for and the server has yet to start.
    request: Option<Resume>,
}

impl ResumeBuilder {
    /// Starts the list of actions for a move forward.
    pub fn clear_actions(&mut self) {
        self.actions.clear();
        self.is_scheduler_locked = false;
    }

    pub fn add_action(&mut self, thread: ThreadId, action: Action) {
        self.actions.push((thread, action));
    }

    /// Keeps the threads that have no action stopped.
    pub fn lock_scheduler(&mut self) {
        self.is_scheduler_locked = true;
    }

    /// Notes the thread of an `Hc` packet. `None` stands for any or all.
    pub fn note_named_thread(&mut self, thread: Option<ThreadId>) {
        self.named = thread;
    }

    /// Notes that GDB is back at its prompt, so that no thread waits to be moved.
    pub fn note_prompt(&mut self) {
        self.waiting = None;
    }

    /// Requests a move forward, with the actions that have been added.
    pub fn request_forward(&mut self) {
        let actions = std::mem::take(&mut self.actions);
        self.request = Some(Resume::Forward { actions, others_continue: !self.is_scheduler_locked });
    }

    /// Requests a move backwards of the thread that GDB means, which neither `bs` nor `bc` names.
    pub fn request_reverse(&mut self, kind: fn(ThreadId) -> Resume, selected: ThreadId) {
        let waiting = self.waiting.unwrap_or(selected);
        let thread = self.named.unwrap_or(waiting);
        self.waiting = if waiting == thread { None } else { Some(waiting) };
        self.request = Some(kind(thread));
    }

    pub fn has_request(&self) -> bool {
        self.request.is_some()
    }

    pub fn take_request(&mut self) -> Option<Resume> {
        self.request.take()
    }
}
