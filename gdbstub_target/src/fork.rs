//! Forks, as GDB sees them. A target is one process at a time, but GDB knows of two until it has let one go.
//!
//! GDB never says which it follows. After a fork it detaches from the other. After a vfork it does the same to follow
//! the parent, but to follow the child it just resumes it, and detaches from the parent at the child's exec or exit.

use etmdb_core::Breakpoint;

use crate::{Error, Result};

/// The processes that GDB knows of besides the target: a child that is held, and the parents of vforks.
#[derive(Default)]
pub struct Relatives {
    child: Option<Child>,
    /// The parents of vforks whose children were followed.
    vfork_parents: Vec<u32>,
    /// Whether the target still runs in the memory of those parents.
    shares_memory: bool,
    /// The process that GDB has selected, if that is not the target.
    selected: Option<u32>,
}

/// A child that GDB has been told of, and has neither followed nor let go. It has one thread, of its own number.
pub struct Child {
    pub id: u32,
    pub is_vfork: bool,
    /// The breakpoints that GDB believes to be in the child's own copy of the memory.
    pub breakpoints: Vec<Breakpoint>,
}

impl Relatives {
    pub fn contains(&self, process: u32) -> bool {
        self.child.as_ref().is_some_and(|child| child.id == process) || self.vfork_parents.contains(&process)
    }

    pub fn has_child(&self) -> bool {
        self.child.is_some()
    }

    pub fn has_vfork_parents(&self) -> bool {
        !self.vfork_parents.is_empty()
    }

    /// Returns the process that GDB has selected, if that is not the target.
    pub fn selected(&self) -> Option<u32> {
        self.selected
    }

    /// Notes the process that GDB has selected. `None`, or any process that is no relative, stands for the target.
    pub fn select(&mut self, process: Option<u32>) {
        self.selected = process.filter(|&process| self.contains(process));
    }

    pub fn note_fork(&mut self, child: u32, is_vfork: bool) {
        self.child = Some(Child { id: child, is_vfork, breakpoints: Vec::new() });
    }

    /// Notes that the target has memory of its own from now on.
    pub fn note_exec(&mut self) {
        self.shares_memory = false;
    }

    /// Removes the child, which the target is about to become.
    pub fn take_child(&mut self) -> Option<Child> {
        let child = self.child.take()?;
        self.selected = None;
        Some(child)
    }

    /// Notes that the target has become this child.
    pub fn note_followed(&mut self, child: &Child) {
        self.shares_memory = child.is_vfork;
    }

    pub fn add_vfork_parent(&mut self, parent: u32) {
        self.vfork_parents.push(parent);
    }

    /// Forgets a process that GDB has killed or detached from.
    pub fn remove(&mut self, process: u32) {
        self.child.take_if(|child| child.id == process);
        self.vfork_parents.retain(|&parent| parent != process);
        self.selected = None;
    }

    /// Takes a change of breakpoints that is for other memory than the target's. Returns whether it was one.
    pub fn absorb_breakpoint(&mut self, breakpoint: Breakpoint, is_wanted: bool) -> bool {
        let Some(child) = self.child.as_mut().filter(|child| Some(child.id) == self.selected && !child.is_vfork) else {
            return self.selected.is_some_and(|process| self.vfork_parents.contains(&process)) && !self.shares_memory;
        };
        child.breakpoints.retain(|&other| other != breakpoint);
        if is_wanted {
            child.breakpoints.push(breakpoint);
        }
        true
    }

    /// Returns whether a resume of this process, or of all, follows the child of a vfork. `own` is the target's number.
    ///
    /// # Errors
    ///
    /// If the resume needs a second process to be debugged.
    pub fn resume_follows_child(&self, process: Option<u32>, own: u32) -> Result<bool> {
        match (&self.child, self.selected) {
            (Some(child), _) if child.is_vfork && process.is_none_or(|process| process == child.id) => Ok(true),
            (Some(child), _) => Err(Error::Failed(format!(
                "etmdb debugs one process at a time, so nothing has moved: `detach-on-fork off` is not supported.\n\
                 Let process {own} or its child {} go with `detach inferiors N`, and use `set detach-on-fork on`.",
                child.id
            ))),
            (None, Some(parent)) => Err(Error::Failed(format!(
                "etmdb debugs one process at a time, and has followed the child of process {parent}.\n\
                 That process goes free at its child's exec or exit. Forget it with `detach inferiors N`."
            ))),
            (None, None) => Ok(false),
        }
    }
}
