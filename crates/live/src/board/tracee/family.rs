//! New threads, children and programs.
//!
//! If GDB has asked to hear of children, each is held at its first instruction until GDB has chosen whom to follow.
//! Otherwise it goes free at once.

use std::io;

use etmdb_core::{Signal, StopReason, ThreadId};
use nix::sys::ptrace;
use nix::sys::signal::{SIGKILL, kill};

use super::{Event, Observer, Tracee};
use crate::board::debug_registers::DebugRegisters;
use crate::board::memory::Memory;
use crate::board::sys::{
    Restart, Status, {self},
};
use crate::board::task::{Motion, Task, unless_dying};

/// A child that is held. It has its parent's own affinity and, unless they share their memory, no breakpoints.
#[derive(Clone, Copy)]
pub(super) struct Child {
    id: ThreadId,
    parent: ThreadId,
    is_vfork: bool,
}

impl Tracee {
    /// Turning the reports off lets go of every child that is held.
    pub fn report_children(&mut self, wanted: bool, observer: &mut dyn Observer) -> io::Result<()> {
        self.reports_children = wanted;
        if wanted {
            return Ok(());
        }
        self.owes_interrupt = false;
        for task in &mut self.tasks {
            (task.event, task.owes_step) = (task.event.filter(|&event| event == StopReason::Executed), false);
        }
        self.release_children(|_| true).and(self.stop_all(observer))
    }

    /// Whether the thread is inside a vfork, whose result it does not have yet.
    pub fn is_in_vfork(&self, thread: ThreadId) -> bool {
        self.tasks.iter().any(|task| task.id == thread && task.in_vfork)
            || self.vfork_parent.as_ref().is_some_and(|parent| parent.is_in_vfork(thread))
    }

    /// Lets a child go, or kills it. The parent of a vfork has to wait for the end of their shared memory anyway.
    pub fn release_relative(&mut self, process: ThreadId, kills: bool) -> io::Result<()> {
        let mut parents = std::iter::successors(self.vfork_parent.as_deref(), |parent| parent.vfork_parent.as_deref());
        if kills {
            if !self.children.iter().any(|child| child.id == process) && !parents.any(|parent| parent.id == process) {
                return Err(io::Error::other(format!("process {process} has already been let go")));
            }
            unless_dying(kill(sys::pid(process), SIGKILL))?;
        }
        self.release_children(|child| child.id == process)
    }

    /// Turns to a child that is held, and lets this process go.
    pub fn follow(&mut self, process: ThreadId, observer: &mut dyn Observer) -> io::Result<()> {
        let index = self.children.iter().position(|child| child.id == process);
        let index = index.ok_or_else(|| io::Error::other(format!("process {process} has already been let go")))?;
        let mut new = Self::new(process, &[process], Memory::open(process)?);
        let child = self.children.remove(index);
        new.tasks[0].running = false;
        new.tasks[0].owes_step = self.tasks.iter().any(|task| task.id == child.parent && task.owes_step);
        (new.passed_signals, new.reports_children) = (self.passed_signals.clone(), self.reports_children);

        let mut parent = std::mem::replace(self, new);
        if !child.is_vfork {
            return parent.detach(observer);
        }
        // Its other threads would run into the child's breakpoints.
        let result = parent.report_children(false, observer);
        parent.memory.lift_breakpoints(&parent.memory);
        self.vfork_parent = Some(Box::new(parent));
        result
    }

    /// To be called when this process stops using the memory that it may share, or stops being debugged.
    pub(super) fn release_parent(&mut self) -> io::Result<()> {
        let Some(mut parent) = self.vfork_parent.take() else { return Ok(()) };
        self.memory.lift_breakpoints(&self.memory);
        parent.let_go()
    }

    /// Nobody will tell GDB of a child whose parent thread has gone.
    pub(super) fn release_orphans(&mut self) -> io::Result<()> {
        let threads: Vec<_> = self.threads().collect();
        self.release_children(|child| !threads.contains(&child.parent))
    }

    fn release_children(&mut self, mut which: impl FnMut(&Child) -> bool) -> io::Result<()> {
        let mut result = Ok(());
        for child in self.children.extract_if(.., |child| which(child)).collect::<Vec<_>>() {
            match self.tasks.iter_mut().find(|task| child.is_vfork && task.id == child.parent) {
                Some(task) => task.vfork_child = Some(child.id),
                None => result = result.and(self.free(child.id)),
            }
        }
        result
    }

    fn free(&self, child: ThreadId) -> io::Result<()> {
        self.clean(child);
        unless_dying(sys::restart(child, Restart::Detach, None))
    }

    /// Takes the breakpoints out of a child's copy of the memory.
    fn clean(&self, child: ThreadId) {
        if let Ok(copy) = Memory::open(child) {
            self.memory.lift_breakpoints(&copy);
            // After a bare CLONE_VM, that was no copy.
            self.memory.plant_breakpoints();
        }
    }

    pub(super) fn spawned(&mut self, parent: usize, event: i32, observer: &mut dyn Observer) -> io::Result<()> {
        let Ok(child) = ptrace::getevent(sys::pid(self.tasks[parent].id)) else {
            return self.leave_system_call(parent);
        };
        let child = ThreadId(child as u32);
        let first_stop = match self.early.iter().position(|&other| other == child) {
            Some(index) => Some((self.early.swap_remove(index), Status::Event(libc::PTRACE_EVENT_STOP))),
            // An error means that it was killed at birth, and that we have already seen its end.
            None => sys::wait(Some(child), true).unwrap_or(None),
        };
        let Some((_, status)) = first_stop else { return self.leave_system_call(parent) };
        if std::fs::exists(format!("/proc/{}/task/{child}", self.id)).unwrap_or(false) {
            let is_second = self.tasks.len() == 1;
            observer
                .notify(Event::ThreadBorn { parent: self.tasks[parent].id, thread: child, is_second }, &self.memory);
            observer.notify(Event::ThreadRuns(child), &self.memory);
            self.tasks.push(Task::new(child, self.newborn_motion.clone()));
            self.handle(child, status, observer)?;
            return self.leave_system_call(parent);
        }
        observer.notify(Event::ChildBorn { parent: self.tasks[parent].id, child }, &self.memory);
        let is_vfork = event == libc::PTRACE_EVENT_VFORK;
        if self.reports_children && event != libc::PTRACE_EVENT_CLONE {
            self.hold(parent, Child { id: child, parent: self.tasks[parent].id, is_vfork })
        } else if is_vfork && self.memory.has_breakpoints() {
            self.tasks[parent].vfork_child = Some(child);
            Ok(())
        } else {
            self.free(child)?;
            self.leave_system_call(parent)
        }
    }

    fn hold(&mut self, parent: usize, child: Child) -> io::Result<()> {
        self.children.push(child);
        let task = &mut self.tasks[parent];
        task.owes_step = matches!(task.motion, Motion::Step(_));
        if child.is_vfork {
            (task.event, task.in_vfork) = (Some(StopReason::Vforked(child.id.0)), true);
            return Ok(());
        }
        self.clean(child.id);
        self.stop_after_call(parent, StopReason::Forked(child.id.0))
    }

    /// The child of a vfork runs in our memory until it calls exec or exits. The breakpoints must be out for that
    /// long, so the other threads stay stopped.
    pub(super) fn finish_vforks(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        if self.tasks.iter().all(|task| task.vfork_child.is_none()) {
            return Ok(());
        }
        self.memory.lift_breakpoints(&self.memory);
        for task in &mut self.tasks {
            if let Some(child) = task.vfork_child.take() {
                unless_dying(sys::restart(child, Restart::Detach, None))?;
                task.restart(None)?;
            }
        }
        self.wait_for_all(observer)?;
        self.memory.plant_breakpoints();
        Ok(())
    }

    pub(super) fn vfork_done(&mut self, index: usize) -> io::Result<()> {
        if std::mem::take(&mut self.tasks[index].in_vfork) && self.reports_children {
            return self.stop_after_call(index, StopReason::VforkDone);
        }
        self.leave_system_call(index)
    }

    /// An exec ends every other thread, gives its caller the main thread's number, and clears the debug registers.
    pub(super) fn executed(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        let caller = ptrace::getevent(sys::pid(self.id)).map_or(self.id, |former| ThreadId(former as u32));
        let new = Task::new(self.id, Motion::Continue);
        let old = self.tasks.drain(..).find(|task| task.id == caller);
        self.release_orphans().and(self.release_parent())?;
        self.tasks = vec![match old {
            Some(Task { motion, soft_step, how, .. }) => Task { motion, soft_step, how, ..new },
            None => new,
        }];
        self.debug_registers = DebugRegisters::default();
        self.memory = Memory::open(self.id)?;
        self.first = self.first.filter(|stop| stop.reason == StopReason::Signal(Signal::INT));
        self.first.iter_mut().for_each(|stop| stop.thread = self.id);
        observer.notify(Event::Executed { caller, main: self.id }, &self.memory);
        self.stop_after_call(0, StopReason::Executed)
    }

    fn stop_after_call(&mut self, index: usize, event: StopReason) -> io::Result<()> {
        let task = &mut self.tasks[index];
        task.event = Some(event);
        task.interrupt()?;
        task.restart(None)
    }
}
