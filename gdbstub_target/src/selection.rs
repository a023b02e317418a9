//! Works out which thread the user has selected, which GDB never says.
//!
//! A stop selects its thread. After that GDB names a thread only to read from it, or to ask whether it is alive.
//! `thread N` and `thread apply N` both ask that and look alike, though only the first leaves N selected.

use std::collections::BTreeSet;

use crate::ThreadId;

/// What the server can tell of the thread that a `monitor` command is meant for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    /// The threads that may be selected. There is at least one.
    pub candidates: BTreeSet<ThreadId>,
    /// The thread that the client last read from, or that last stopped. A script can make that the selected one.
    pub last_read: ThreadId,
}

impl From<ThreadId> for Selection {
    fn from(thread: ThreadId) -> Self {
        Self { candidates: [thread].into(), last_read: thread }
    }
}

/// Follows the packets since the last stop.
pub struct SelectionTracker {
    candidates: BTreeSet<ThreadId>,
    /// The threads whose registers GDB has cached.
    cached: BTreeSet<ThreadId>,
    /// How often GDB has listed the threads. It does so once for the stop itself.
    listings: usize,
    switch: Switch,
}

/// GDB's last switch of thread, for as long as it has done nothing in that thread.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Switch {
    None,
    /// `thread N` would have read a frame by now, so a command that comes next is that of a `thread apply`.
    To(ThreadId),
    /// Several came in a row, so `thread apply` was running a command that sends no packets, and may have ended.
    Silent,
}

impl SelectionTracker {
    /// Starts at a stop of this thread.
    pub fn new(thread: ThreadId) -> Self {
        Self { candidates: [thread].into(), cached: BTreeSet::new(), listings: 0, switch: Switch::None }
    }

    /// Notes that GDB has listed the threads.
    pub fn note_listing(&mut self) {
        self.listings += 1;
        self.switch = Switch::None;
    }

    /// Notes that GDB has asked whether a thread is alive, as it does before it switches to one.
    pub fn note_switch(&mut self, thread: ThreadId) {
        self.candidates.insert(thread);
        self.switch = if self.switch == Switch::None { Switch::To(thread) } else { Switch::Silent };
    }

    /// Notes a read from a thread. `info threads` reads from all, but any other read may follow a switch by Python.
    pub fn note_read(&mut self, thread: ThreadId) {
        if self.listings < 2 {
            self.candidates.insert(thread);
        }
        self.switch = Switch::None;
    }

    /// Notes a read of all registers. GDB repeats one only after a flush of its cache, and starts with its own thread.
    pub fn note_registers(&mut self, thread: ThreadId) {
        self.note_read(thread);
        if !self.cached.insert(thread) {
            self.cached = [thread].into();
            self.candidates = [thread].into();
        }
    }

    /// Returns the threads that a command which has just arrived may be meant for.
    pub fn take_candidates(&mut self) -> BTreeSet<ThreadId> {
        match std::mem::replace(&mut self.switch, Switch::None) {
            Switch::To(thread) => [thread].into(),
            Switch::None | Switch::Silent => self.candidates.clone(),
        }
    }
}
