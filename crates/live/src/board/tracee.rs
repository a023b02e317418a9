//! All-stop control of a process's threads.
//!
//! The first thread with something to report stops the rest, which may have events of their own by then. A signal
//! among those waits for the next resume. A trap of ours is dropped: on Arm, breakpoints and watchpoints trap
//! before the instruction, so the thread traps again if the debugger still wants it to, and the debugger sees a step
//! from the new pc. A fork or an exec cannot happen again, so it is reported before anything else.

use std::io;

use etmdb_core::{Action, Address, Breakpoint, Signal, Stop, StopReason, ThreadId};
use nix::sys::ptrace;
use nix::sys::signal::{SIGKILL, kill};

use super::debug_registers::DebugRegisters;
use super::error::BoardError;
use super::execution_state::ExecutionState;
use super::fork::{self, HeldChild, HeldChildren};
use super::memory::Memory;
use super::observer::{Observer, TraceeEvent};
use super::stop_choice::StopChoice;
use super::sys::{self, Restart, SignalInfo, WaitStatus};
use super::task::{Motion, Task, unless_dying};
use super::traps;
use crate::Result;

/// A process that this thread has seized with ptrace.
pub struct Tracee {
    pub id: ThreadId,
    pub memory: Memory,
    /// The signals that are delivered without a stop.
    pub passed_signals: Vec<Signal>,
    /// The threads, the main one first. Those that have begun to exit are left out.
    tasks: Vec<Task>,
    /// New threads and children whose first stop came before their parent's report of them.
    early_stops: Vec<ThreadId>,
    /// What the debug registers of every thread should hold.
    debug_registers: DebugRegisters,
    /// How threads that are born during this run move.
    newborn_motion: Motion,
    /// Whether every thread is being brought to a stop.
    stopping: bool,
    stop: StopChoice,
    /// How the process ended.
    end: Option<StopReason>,
    /// Whether an interrupt has had to wait for the report of an event.
    owes_interrupt: bool,
    /// Whether the debugger hears of forks, and their children are held.
    reports_children: bool,
    children: HeldChildren,
    /// The process whose memory this one is using. It is held for that long.
    vfork_parent: Option<Box<Tracee>>,
}

impl Tracee {
    /// Takes over threads that have been seized and are running. The main thread comes first.
    pub fn new(id: ThreadId, threads: &[ThreadId], memory: Memory) -> Self {
        Self {
            id,
            memory,
            passed_signals: Vec::new(),
            tasks: threads.iter().map(|&thread| Task::new(thread, Motion::Held)).collect(),
            early_stops: Vec::new(),
            debug_registers: DebugRegisters::default(),
            newborn_motion: Motion::Held,
            stopping: false,
            stop: StopChoice::default(),
            end: None,
            owes_interrupt: false,
            reports_children: false,
            children: HeldChildren::default(),
            vfork_parent: None,
        }
    }

    pub fn threads(&self) -> impl Iterator<Item = ThreadId> {
        self.tasks.iter().map(|task| task.id)
    }

    /// Returns a thread through which `/proc` shows the process. The main one will not do once it has exited.
    pub fn live_thread(&self) -> ThreadId {
        self.threads().next().unwrap_or(self.id)
    }

    pub fn signal_info(&self, thread: ThreadId) -> Result<SignalInfo> {
        if !self.tasks.iter().any(|task| task.id == thread && task.is_at_signal_delivery()) {
            return Err(BoardError::NotAtSignal(thread).into());
        }
        let info = SignalInfo::of(thread).map_err(io::Error::from)?;
        Ok(match self.memory.state {
            ExecutionState::AArch64 => info,
            ExecutionState::AArch32 => info.narrowed(),
        })
    }

    pub fn insert_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        if let Breakpoint::Software { address, length } = breakpoint {
            return self.memory.insert_breakpoint(Address(address), length);
        }
        let task = self.tasks.first_mut().ok_or(BoardError::Ended)?;
        let wanted = self.debug_registers.with(breakpoint, task.id, self.memory.state)?;
        // One thread shows whether the kernel accepts it. The others get it when they run.
        task.debug_registers.update(task.id, &wanted).map_err(io::Error::from)?;
        self.debug_registers = wanted;
        Ok(())
    }

    pub fn remove_breakpoint(&mut self, breakpoint: Breakpoint) {
        match breakpoint {
            Breakpoint::Software { address, .. } => self.memory.remove_breakpoint(Address(address)),
            _ => self.debug_registers = self.debug_registers.without(breakpoint),
        }
    }

    /// Sets the threads moving as `actions` say, unless one of them already has something to report.
    pub fn resume(
        &mut self,
        actions: &[(ThreadId, Action)],
        others_continue: bool,
        observer: &mut dyn Observer,
    ) -> io::Result<()> {
        self.stop.clear();
        self.memory.forget_step_traps();
        let ends_vfork = self.tasks.iter().any(|task| task.vfork_child.is_some());
        self.newborn_motion = if others_continue { Motion::Continue } else { Motion::Held };
        for task in &mut self.tasks {
            let (motion, signal) = match actions.iter().find(|(id, _)| *id == task.id).map(|(_, action)| action) {
                Some(Action::Continue(signal)) => (Motion::Continue, *signal),
                Some(Action::Step(signal)) => (Motion::Step(0..0), *signal),
                Some(Action::RangeStep(range)) => (Motion::Step(range.clone()), None),
                None => (self.newborn_motion.clone(), None),
            };
            if let Some(signal) = signal {
                task.owed.push_back(signal);
                observer.notify(TraceeEvent::SignalArrives(task.id), &self.memory);
            }
            task.is_resumed = motion != Motion::Held;
            // It must leave the call as it entered it, or a step's trap would be taken for the program's own.
            if task.in_vfork {
                continue;
            }
            task.motion = motion;
            if task.motion == Motion::Held {
                continue;
            }
            let step_is_done = task.event.is_none() && task.owes_step;
            if step_is_done {
                task.owes_step = false;
            }
            if task.motion != Motion::Continue {
                if step_is_done {
                    self.stop.offer(task.id, StopReason::Stepped);
                } else {
                    task.begin_step(&self.memory)?;
                }
            }
            match task.unreported_signal() {
                Some(signal) => self.stop.offer(task.id, StopReason::Signal(signal)),
                None => task.settle_signal(),
            }
        }
        if ends_vfork || self.tasks.iter().any(Task::has_event_due) {
            return Ok(());
        }
        if self.owes_interrupt {
            self.owes_interrupt = false;
            self.interrupt();
        }
        if self.stop.is_made() { Ok(()) } else { self.run_all(observer) }
    }

    /// Makes the run end as if a SIGINT had come, unless it is ending already.
    pub fn interrupt(&mut self) {
        if let Some(task) = self.tasks.iter().find(|task| task.is_resumed) {
            self.stop.offer(task.id, StopReason::Signal(Signal::INT));
        }
    }

    /// Handles one event of the running process, and returns whether there was one.
    pub fn poll(&mut self, observer: &mut dyn Observer) -> io::Result<bool> {
        if self.end.is_some() {
            return Ok(false);
        }
        let Some((thread, status)) = sys::wait(None, false)? else { return Ok(false) };
        self.handle(thread, status, observer)?;
        Ok(true)
    }

    /// If the run is over, stops every thread and says why.
    pub fn conclude(&mut self, observer: &mut dyn Observer) -> io::Result<Option<Stop>> {
        let is_due = |task: &Task| task.vfork_child.is_some() || task.has_event_due();
        if self.stop.is_made() || self.tasks.iter().any(is_due) || self.all_held() {
            self.stop_all(observer)?;
            self.tasks.retain(|task| !task.is_dying());
            self.release_orphans()?;
            if let Some(stop) = self.take_event() {
                return Ok(Some(stop));
            }
            if let Some(stop) = self.stop.take()
                && let Some(task) = self.tasks.iter_mut().find(|task| task.id == stop.thread)
            {
                task.note_reported(stop.reason);
                self.stop.note_reported(stop);
                return Ok(Some(stop));
            }
            if self.all_held() {
                // The only thread that the debugger resumed has exited, so nothing else would ever end the run.
                return Ok(Some(Stop { thread: self.live_thread(), reason: StopReason::NoneResumed }));
            }
            let mut moving = self.tasks.iter().filter(|task| task.motion != Motion::Held);
            if let Some((thread, signal)) = moving.find_map(|task| Some((task.id, task.unreported_signal()?))) {
                self.stop.offer(thread, StopReason::Signal(signal));
                return self.conclude(observer);
            }
            self.run_all(observer)?;
        }
        Ok(self.end.map(|reason| Stop { thread: self.id, reason }))
    }

    /// Takes the fork, exec or end of a vfork that is to be reported next, in place of any other stop.
    fn take_event(&mut self) -> Option<Stop> {
        // The debugger waits for the end of a vfork before it will hear of anything else.
        let due = self.tasks.iter_mut().filter(|task| task.has_event_due());
        let task = due.min_by_key(|task| task.event != Some(StopReason::VforkDone))?;
        let stop = Stop { thread: task.id, reason: task.event.take()? };
        if let Some(Stop { thread, reason: StopReason::Signal(Signal::INT) }) = self.stop.take() {
            // The debugger runs on from an event by itself. A real SIGINT waits like any signal.
            let is_real = self.tasks.iter().any(|task| task.id == thread && task.program_signal() == Some(Signal::INT));
            self.owes_interrupt |= self.reports_children && !is_real;
        }
        Some(stop)
    }

    /// Leaves every thread between two instructions, with no trap of ours still to come.
    pub fn stop_all(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        self.stopping = true;
        for task in self.tasks.iter().filter(|task| task.is_running()) {
            task.interrupt()?;
        }
        self.wait_for_all(observer)?;
        self.finish_vforks(observer)?;
        self.stopping = false;
        Ok(())
    }

    pub fn detach(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        // Whatever fails, the program must get its own code back.
        self.report_children(false, observer).and(self.detach_stopped())
    }

    /// Takes the breakpoints out and lets the threads go. Every thread must be stopped.
    fn detach_stopped(&mut self) -> io::Result<()> {
        self.memory.lift_breakpoints(&self.memory);
        let mut result = self.release_parent();
        for task in self.tasks.drain(..) {
            result = result.and(task.detach(self.id));
        }
        result
    }

    pub fn kill(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        if self.end.is_none() {
            unless_dying(kill(sys::pid(self.id), SIGKILL))?;
        }
        while self.end.is_none() {
            self.wait_for_one(observer)?;
        }
        Ok(())
    }

    fn all_held(&self) -> bool {
        !self.tasks.is_empty() && self.tasks.iter().all(|task| !task.is_resumed)
    }

    fn run_all(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        for task in self.tasks.iter_mut().filter(|task| task.is_resumed) {
            observer.notify(TraceeEvent::ThreadRuns(task.id), &self.memory);
            task.run(self.id, &self.debug_registers, &mut self.memory)?;
        }
        Ok(())
    }
}

/// The handlers of what `waitpid` reports. An `index` is that of the stopped thread in `tasks`.
impl Tracee {
    fn wait_for_one(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        match sys::wait(None, true)? {
            Some((thread, status)) => self.handle(thread, status, observer),
            None => Ok(()),
        }
    }

    fn wait_for_all(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        while self.tasks.iter().any(Task::is_running) {
            self.wait_for_one(observer)?;
        }
        Ok(())
    }

    fn handle(&mut self, thread: ThreadId, status: WaitStatus, observer: &mut dyn Observer) -> io::Result<()> {
        let index = self.tasks.iter().position(|task| task.id == thread);
        if let Some(index) = index {
            self.tasks[index].note_stopped();
            if !is_in_system_call(status) {
                self.tasks[index].end_soft_step(&mut self.memory);
            }
        }
        match (status, index) {
            (WaitStatus::Exited(status), _) => self.ended(thread, StopReason::Exited(status))?,
            (WaitStatus::Killed(signal), _) => self.ended(thread, StopReason::Killed(signal))?,
            // The main thread's end is reported only after every other's, so this is all that we may hear of it.
            (WaitStatus::Event(libc::PTRACE_EVENT_EXIT), _) => {
                self.tasks.retain(|task| task.id != thread);
                // Any request waits until the thread is off its CPU, and so until its trace is in the sink.
                let _ = ptrace::getevent(sys::pid(thread));
                observer.notify(TraceeEvent::ThreadExiting { thread, is_last: self.tasks.is_empty() }, &self.memory);
                unless_dying(sys::restart(thread, Restart::Continue, None))?;
            }
            (WaitStatus::Event(libc::PTRACE_EVENT_EXEC), _) => self.executed(observer)?,
            (_, None) => self.early_stops.push(thread),
            (WaitStatus::Event(libc::PTRACE_EVENT_STOP), Some(index)) => self.paused(index)?,
            (WaitStatus::Event(libc::PTRACE_EVENT_VFORK_DONE), Some(index)) => self.vfork_done(index)?,
            (WaitStatus::Event(event), Some(index)) => self.spawned(index, event, observer)?,
            (WaitStatus::SystemCall, Some(index)) => self.at_system_call(index)?,
            (WaitStatus::Signal(signal), Some(index)) => self.signalled(index, signal, observer)?,
        }
        Ok(())
    }

    /// Handles the end of a thread. That of the main thread is the end of the process.
    fn ended(&mut self, thread: ThreadId, reason: StopReason) -> io::Result<()> {
        self.early_stops.retain(|&other| other != thread);
        self.tasks.retain(|task| task.id != thread && thread != self.id);
        if thread != self.id {
            return Ok(());
        }
        self.end = Some(reason);
        self.release_orphans().and(self.release_parent())
    }

    /// Takes a thread on from an event inside a system call. The debugger must not be shown it there, because the
    /// call's return would undo writes to registers.
    fn leave_system_call(&mut self, index: usize) -> io::Result<()> {
        let task = &mut self.tasks[index];
        if self.stopping {
            task.interrupt()?;
        }
        task.restart(None)
    }

    fn at_system_call(&mut self, index: usize) -> io::Result<()> {
        self.tasks[index].note_system_call_stop()?;
        self.leave_system_call(index)
    }

    /// Runs on after a stop that is of no interest to the debugger, unless everything is being stopped.
    fn carry_on(&mut self, index: usize) -> io::Result<()> {
        let task = &mut self.tasks[index];
        if self.stopping || task.motion == Motion::Held {
            return Ok(());
        }
        task.run(self.id, &self.debug_registers, &mut self.memory)
    }

    /// Handles an interrupt of ours, perhaps from an earlier run, or a job-control stop, which a debugged process
    /// ignores.
    fn paused(&mut self, index: usize) -> io::Result<()> {
        let task = &mut self.tasks[index];
        // An interrupt overtakes a trap that has already happened. Left queued, that would arrive when its breakpoint
        // was gone, or kill the process after a detach. No instruction runs before the kernel delivers it.
        if traps::has_queued_trap(task.id) {
            task.restart(None)
        } else if task.has_soft_stepped() {
            self.stepped(index)
        } else {
            self.carry_on(index)
        }
    }

    /// Handles the end of a single step.
    fn stepped(&mut self, index: usize) -> io::Result<()> {
        let task = &self.tasks[index];
        if traps::range_step_goes_on(task, &self.memory) {
            task.begin_step(&self.memory)?;
        } else if task.motion != Motion::Continue {
            self.stop.offer(task.id, StopReason::Stepped);
            return Ok(());
        }
        self.carry_on(index)
    }

    /// Handles a signal, which may be a trap of ours.
    fn signalled(&mut self, index: usize, signal: Signal, observer: &mut dyn Observer) -> io::Result<()> {
        let task = &mut self.tasks[index];
        let Ok(info) = SignalInfo::of(task.id) else { return task.restart(None) };
        task.note_signal_stop(traps::is_handler_entry(&info));

        let reason = match traps::own_trap(task, &info, &self.memory) {
            Some(StopReason::Stepped) => return self.stepped(index),
            Some(reason) => reason,
            None => {
                let was_raised = task.take_raised(signal);
                // A step would end in the handler, so then the debugger has to know even of a signal that it passes.
                if was_raised || task.motion == Motion::Continue && self.passed_signals.contains(&signal) {
                    task.owed.push_front(signal);
                    observer.notify(TraceeEvent::SignalArrives(task.id), &self.memory);
                    return self.carry_on(index);
                }
                task.note_program_signal(signal);
                StopReason::Signal(signal)
            }
        };
        self.stop.offer(task.id, reason);
        Ok(())
    }
}

/// New threads, forks and execs.
impl Tracee {
    /// Sets whether the debugger hears of forks. Turning the reports off lets go of every child that is held.
    pub fn report_children(&mut self, wanted: bool, observer: &mut dyn Observer) -> io::Result<()> {
        self.reports_children = wanted;
        if wanted {
            return Ok(());
        }
        self.owes_interrupt = false;
        for task in &mut self.tasks {
            if task.event != Some(StopReason::Executed) {
                task.event = None;
            }
            task.owes_step = false;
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
            if self.children.get(process).is_none() && !parents.any(|parent| parent.id == process) {
                return Err(already_released(process));
            }
            unless_dying(kill(sys::pid(process), SIGKILL))?;
        }
        self.release_children(|child| child.id == process)
    }

    /// Turns to a child that is held, and lets this process go.
    pub fn follow(&mut self, process: ThreadId, observer: &mut dyn Observer) -> io::Result<()> {
        let child = self.children.get(process).ok_or_else(|| already_released(process))?;
        let mut new = Self::new(process, &[process], Memory::open(process)?);
        self.children.remove(process);
        new.tasks[0].note_stopped();
        new.tasks[0].owes_step = self.tasks.iter().any(|task| task.id == child.parent && task.owes_step);
        new.passed_signals = self.passed_signals.clone();
        new.reports_children = self.reports_children;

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

    /// Lets the parent of a vfork go. It is called when this process stops using the memory that it may share, or stops
    /// being debugged.
    fn release_parent(&mut self) -> io::Result<()> {
        let Some(mut parent) = self.vfork_parent.take() else { return Ok(()) };
        self.memory.lift_breakpoints(&self.memory);
        parent.detach_stopped()
    }

    /// Lets go of the children whose parent thread has gone, since nobody will tell the debugger of them.
    fn release_orphans(&mut self) -> io::Result<()> {
        let threads: Vec<_> = self.threads().collect();
        self.release_children(|child| !threads.contains(&child.parent))
    }

    fn release_children(&mut self, which: impl Fn(&HeldChild) -> bool) -> io::Result<()> {
        self.children.release(which, &mut self.tasks, &self.memory)
    }

    /// Handles a clone, a fork or a vfork by the thread at index `parent`.
    fn spawned(&mut self, parent: usize, event: i32, observer: &mut dyn Observer) -> io::Result<()> {
        let Ok(child) = ptrace::getevent(sys::pid(self.tasks[parent].id)) else {
            return self.leave_system_call(parent);
        };
        let child = ThreadId(child as u32);
        let first_stop = match self.early_stops.iter().position(|&other| other == child) {
            Some(index) => Some((self.early_stops.swap_remove(index), WaitStatus::Event(libc::PTRACE_EVENT_STOP))),
            // An error means that it was killed at birth, and that we have already seen its end.
            None => sys::wait(Some(child), true).unwrap_or(None),
        };
        let Some((_, status)) = first_stop else { return self.leave_system_call(parent) };
        if std::fs::exists(format!("/proc/{}/task/{child}", self.id)).unwrap_or(false) {
            let is_second = self.tasks.len() == 1;
            observer.notify(
                TraceeEvent::ThreadBorn { parent: self.tasks[parent].id, thread: child, is_second },
                &self.memory,
            );
            observer.notify(TraceeEvent::ThreadRuns(child), &self.memory);
            self.tasks.push(Task::new(child, self.newborn_motion.clone()));
            self.handle(child, status, observer)?;
            return self.leave_system_call(parent);
        }
        observer.notify(TraceeEvent::ChildBorn { parent: self.tasks[parent].id, child }, &self.memory);
        let is_vfork = event == libc::PTRACE_EVENT_VFORK;
        if self.reports_children && event != libc::PTRACE_EVENT_CLONE {
            self.hold(parent, HeldChild { id: child, parent: self.tasks[parent].id, is_vfork })
        } else if is_vfork && self.memory.has_breakpoints() {
            self.tasks[parent].vfork_child = Some(child);
            Ok(())
        } else {
            fork::detach_child(child, &self.memory)?;
            self.leave_system_call(parent)
        }
    }

    /// Keeps a new child stopped, and has its parent report it.
    fn hold(&mut self, parent: usize, child: HeldChild) -> io::Result<()> {
        self.children.add(child);
        let task = &mut self.tasks[parent];
        task.owes_step = matches!(task.motion, Motion::Step(_));
        if child.is_vfork {
            task.event = Some(StopReason::Vforked(child.id.0));
            task.in_vfork = true;
            return Ok(());
        }
        fork::remove_copied_breakpoints(child.id, &self.memory);
        self.stop_after_call(parent, StopReason::Forked(child.id.0))
    }

    /// Lets the children of vforks go, and waits until they have left our memory by an exec or an exit. The breakpoints
    /// must be out for that long, so the other threads stay stopped.
    fn finish_vforks(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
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

    fn vfork_done(&mut self, index: usize) -> io::Result<()> {
        let was_held = std::mem::take(&mut self.tasks[index].in_vfork);
        if was_held && self.reports_children {
            return self.stop_after_call(index, StopReason::VforkDone);
        }
        self.leave_system_call(index)
    }

    /// Handles an exec. An exec ends every other thread, gives its caller the main thread's number, and clears the
    /// debug registers.
    fn executed(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        let caller = ptrace::getevent(sys::pid(self.id)).map_or(self.id, |former| ThreadId(former as u32));
        let old = self.tasks.drain(..).find(|task| task.id == caller);
        self.release_orphans().and(self.release_parent())?;
        self.tasks = vec![Task::after_exec(self.id, old)];
        self.debug_registers = DebugRegisters::default();
        self.memory = Memory::open(self.id)?;
        self.stop.note_exec(self.id);
        observer.notify(TraceeEvent::Executed { caller, main: self.id }, &self.memory);
        self.stop_after_call(0, StopReason::Executed)
    }

    /// Lets a thread finish its system call, and stop with `event` before its next instruction.
    fn stop_after_call(&mut self, index: usize, event: StopReason) -> io::Result<()> {
        let task = &mut self.tasks[index];
        task.event = Some(event);
        task.interrupt()?;
        task.restart(None)
    }
}

fn already_released(process: ThreadId) -> io::Error {
    io::Error::other(format!("process {process} has already been let go"))
}

/// Whether a thread with this status is inside a system call that it will go on with.
fn is_in_system_call(status: WaitStatus) -> bool {
    match status {
        WaitStatus::Event(event) => ![libc::PTRACE_EVENT_STOP, libc::PTRACE_EVENT_EXIT].contains(&event),
        other => other == WaitStatus::SystemCall,
    }
}
