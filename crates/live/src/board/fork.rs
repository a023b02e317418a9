//! The children that a traced process has forked.
//!
//! If the debugger has asked to hear of children, each is held at its first instruction until the debugger has chosen
//! whom to follow. Otherwise it goes free at once.

use std::io;

use etmdb_core::ThreadId;

use super::memory::Memory;
use super::sys::{self, Restart};
use super::task::{Task, unless_dying};

/// A child that is held. It has its parent's own affinity and, unless they share their memory, no breakpoints.
#[derive(Clone, Copy)]
pub struct HeldChild {
    pub id: ThreadId,
    /// The thread that forked it.
    pub parent: ThreadId,
    pub is_vfork: bool,
}

/// The children that wait for the debugger's choice.
#[derive(Default)]
pub struct HeldChildren(Vec<HeldChild>);

impl HeldChildren {
    pub fn add(&mut self, child: HeldChild) {
        self.0.push(child);
    }

    pub fn get(&self, id: ThreadId) -> Option<HeldChild> {
        self.0.iter().find(|child| child.id == id).copied()
    }

    /// Forgets a child, and leaves it stopped.
    pub fn remove(&mut self, id: ThreadId) {
        self.0.retain(|child| child.id != id);
    }

    /// Lets go of the children that `which` picks. `tasks` and `memory` are the parent's.
    ///
    /// The child of a vfork would run into the parent's breakpoints, so it is only handed to the thread that made it.
    pub fn release(
        &mut self,
        which: impl Fn(&HeldChild) -> bool,
        tasks: &mut [Task],
        memory: &Memory,
    ) -> io::Result<()> {
        let mut result = Ok(());
        for child in self.0.extract_if(.., |child| which(child)) {
            match tasks.iter_mut().find(|task| child.is_vfork && task.id == child.parent) {
                Some(task) => task.vfork_child = Some(child.id),
                None => result = result.and(detach_child(child.id, memory)),
            }
        }
        result
    }
}

/// Lets a child run, without the breakpoints of `parent`.
pub fn detach_child(child: ThreadId, parent: &Memory) -> io::Result<()> {
    remove_copied_breakpoints(child, parent);
    unless_dying(sys::restart(child, Restart::Detach, None))
}

/// Takes the breakpoints out of a child's copy of the memory.
pub fn remove_copied_breakpoints(child: ThreadId, parent: &Memory) {
    if let Ok(copy) = Memory::open(child) {
        parent.lift_breakpoints(&copy);
        // After a bare CLONE_VM, that was no copy.
        parent.plant_breakpoints();
    }
}
