//! The other processes that are kept stopped while one is debugged: its new children, and the parent of its vfork.

use std::io;

use etmdb_core::ThreadId;
use nix::sys::signal::{SIGKILL, kill};

use super::fork::{HeldChild, HeldChildren};
use super::memory::Memory;
use super::sys;
use super::task::{Task, unless_dying};

/// The relatives that one process holds. In each method, `tasks` and `memory` are those of that process.
#[derive(Default)]
pub struct Relatives {
    /// Whether the debugger hears of forks, and their children are held.
    are_reported: bool,
    children: HeldChildren,
    /// The process whose memory this one is using. It is held for that long.
    vfork_parent: Option<Box<HeldParent>>,
}

/// The parent of a vfork whose child is being debugged. Every thread of it is stopped.
pub struct HeldParent {
    pub id: ThreadId,
    pub tasks: Vec<Task>,
    pub memory: Memory,
    pub relatives: Relatives,
}

impl Relatives {
    /// Whether the debugger hears of forks.
    pub fn are_reported(&self) -> bool {
        self.are_reported
    }

    /// Sets whether the debugger hears of forks.
    pub fn report(&mut self, wanted: bool) {
        self.are_reported = wanted;
    }

    /// Keeps a new child until the debugger has chosen whom to follow.
    pub fn hold(&mut self, child: HeldChild) {
        self.children.add(child);
    }

    /// Keeps the parent of a vfork until [`Self::release_parent`].
    pub fn hold_parent(&mut self, parent: HeldParent) {
        self.vfork_parent = Some(Box::new(parent));
    }

    /// Returns a child, if it is still held.
    pub fn child(&self, id: ThreadId) -> io::Result<HeldChild> {
        self.children.get(id).ok_or_else(|| already_released(id))
    }

    /// Forgets a child that is to be debugged, and leaves it stopped.
    pub fn forget_child(&mut self, id: ThreadId) {
        self.children.remove(id);
    }

    /// Whether a thread of a held parent is inside a vfork.
    pub fn is_in_vfork(&self, thread: ThreadId) -> bool {
        self.parents().any(|parent| parent.tasks.iter().any(|task| task.id == thread && task.in_vfork))
    }

    /// Kills a child or a parent that is held.
    pub fn kill(&self, process: ThreadId) -> io::Result<()> {
        if self.children.get(process).is_none() && !self.parents().any(|parent| parent.id == process) {
            return Err(already_released(process));
        }
        unless_dying(kill(sys::pid(process), SIGKILL))
    }

    /// Lets go of the children that `which` picks.
    pub fn release_children(
        &mut self,
        which: impl Fn(&HeldChild) -> bool,
        tasks: &mut [Task],
        memory: &Memory,
    ) -> io::Result<()> {
        self.children.release(which, tasks, memory)
    }

    /// Lets go of the children whose parent thread has gone, since nobody will tell the debugger of them.
    pub fn release_orphans(&mut self, tasks: &mut [Task], memory: &Memory) -> io::Result<()> {
        let threads: Vec<_> = tasks.iter().map(|task| task.id).collect();
        self.children.release(|child| !threads.contains(&child.parent), tasks, memory)
    }

    /// Lets the parent of a vfork go. It is called when this process stops using the memory that it may share, or stops
    /// being debugged.
    pub fn release_parent(&mut self, memory: &Memory) -> io::Result<()> {
        let Some(mut parent) = self.vfork_parent.take() else { return Ok(()) };
        memory.lift_breakpoints(memory);
        detach_stopped(parent.id, &mut parent.tasks, &parent.memory, &mut parent.relatives)
    }

    /// Returns the parent of a vfork, then its own, and so on.
    fn parents(&self) -> impl Iterator<Item = &HeldParent> {
        std::iter::successors(self.vfork_parent.as_deref(), |parent| parent.relatives.vfork_parent.as_deref())
    }
}

/// Takes a process's breakpoints out, and lets its threads and its held parent go. Every thread must be stopped.
pub fn detach_stopped(
    id: ThreadId,
    tasks: &mut Vec<Task>,
    memory: &Memory,
    relatives: &mut Relatives,
) -> io::Result<()> {
    memory.lift_breakpoints(memory);
    let mut result = relatives.release_parent(memory);
    for task in tasks.drain(..) {
        result = result.and(task.detach(id));
    }
    result
}

fn already_released(process: ThreadId) -> io::Error {
    io::Error::other(format!("process {process} has already been let go"))
}
