//! Forks, as GDB sees them. A target is one process at a time, but GDB knows of two until it has let one go.
//!
//! GDB never says which it follows. After a fork it detaches from the other. After a vfork it does the same to follow
//! the parent, but to follow the child it just resumes it, and detaches from the parent at the child's exec or exit.

use std::os::unix::ffi::OsStrExt;

use etmdb_core::{Breakpoint, StopReason};

use crate::adapter::Adapter;
use crate::wire::hex;
use crate::{Error, Result};

/// Both what a client must offer in `qSupported`, and what it is then told.
pub const FEATURES: [&str; 3] = ["fork-events+", "vfork-events+", "exec-events+"];

#[derive(Default)]
pub struct Family {
    /// Whether GDB has been promised the events.
    pub has_events: bool,
    child: Option<Child>,
    /// The parents of vforks whose children were followed.
    parents: Vec<u32>,
    /// Whether the target is still in their memory.
    shares_memory: bool,
    /// The process that GDB has selected, if that is not the target.
    pub selected: Option<u32>,
}

/// One that GDB has been told of, and has neither followed nor let go.
struct Child {
    id: u32,
    is_vfork: bool,
    /// What GDB believes to be in its own copy of the memory.
    breakpoints: Vec<Breakpoint>,
}

impl Family {
    pub fn has(&self, process: u32) -> bool {
        self.child.as_ref().is_some_and(|child| child.id == process) || self.parents.contains(&process)
    }

    pub fn has_parents(&self) -> bool {
        !self.parents.is_empty()
    }

    pub fn select(&mut self, process: u32) {
        self.selected = self.has(process).then_some(process);
    }

    /// Returns whether the change is for memory that is not the target's, and so has been dealt with.
    pub fn takes_breakpoint(&mut self, breakpoint: Breakpoint, is_wanted: bool) -> bool {
        let Some(child) = self.child.as_mut().filter(|child| Some(child.id) == self.selected && !child.is_vfork) else {
            return self.selected.is_some_and(|process| self.parents.contains(&process)) && !self.shares_memory;
        };
        child.breakpoints.retain(|&other| other != breakpoint);
        child.breakpoints.extend(is_wanted.then_some(breakpoint));
        true
    }
}

impl Adapter<'_> {
    /// Takes note of a stop, and returns what to add to `gdbstub`'s reply for it.
    pub fn announce(&mut self, reason: StopReason) -> String {
        match reason {
            StopReason::Forked(id) | StopReason::Vforked(id) => {
                let is_vfork = reason == StopReason::Vforked(id);
                self.family.child = Some(Child { id, is_vfork, breakpoints: Vec::new() });
                format!("{}:p{id:x}.{id:x};", if is_vfork { "vfork" } else { "fork" })
            }
            StopReason::VforkDone => "vforkdone:;".into(),
            StopReason::Executed => {
                self.family.shares_memory = false;
                self.meet_process();
                format!("exec:{};", hex(self.target().executable().unwrap_or_default().as_os_str().as_bytes()))
            }
            StopReason::Exited(_) | StopReason::Killed(_) if self.family.has_parents() => {
                format!(";process:{:x}", self.target().process_id())
            }
            _ => String::new(),
        }
    }

    /// Detaches from a process or kills it. `None` if it is the target and there is no child to turn to.
    pub fn leave(&mut self, process: u32, kills: bool) -> Option<Result<()>> {
        if !self.family.has(process) {
            return (!kills && self.family.child.is_some()).then(|| self.follow_child());
        }
        self.family.child.take_if(|child| child.id == process);
        self.family.parents.retain(|&parent| parent != process);
        self.family.selected = None;
        Some(if kills { self.target().kill_relative(process) } else { self.target().detach_relative(process) })
    }

    /// To be called before a resume, with the process that it names, if any.
    pub fn choose_process(&mut self, process: Option<u32>) -> Result<()> {
        let own = self.target().process_id();
        self.family.selected = process.filter(|&process| self.family.has(process));
        match (&self.family.child, self.family.selected) {
            (Some(child), _) if child.is_vfork && process.is_none_or(|process| process == child.id) => {
                self.follow_child().map(|()| self.family.parents.push(own))
            }
            (Some(child), _) => Err(Error::Failed(format!(
                "etmdb debugs one process at a time, so nothing has moved: `detach-on-fork off` is not supported.\n\
                 Let process {own} or its child {} go with `detach inferiors N`, and use `set detach-on-fork on`.",
                child.id
            ))),
            (None, Some(parent)) => Err(Error::Failed(format!(
                "etmdb debugs one process at a time, and has followed the child of process {parent}.\n\
                 That process goes free at its child's exec or exit. Forget it with `detach inferiors N`."
            ))),
            (None, None) => Ok(()),
        }
    }

    fn follow_child(&mut self) -> Result<()> {
        let child = self.family.child.take().ok_or(Error::Unsupported)?;
        self.family.selected = None;
        self.target().follow_child(child.id)?;
        self.family.shares_memory = child.is_vfork;
        self.meet_process();
        child.breakpoints.into_iter().try_for_each(|breakpoint| self.target().insert_breakpoint(breakpoint))
    }
}
