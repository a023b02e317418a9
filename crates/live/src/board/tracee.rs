//! All-stop control of a process's threads.
//!
//! The first thread with something to report stops the rest, which may have events of their own by then. A signal
//! among those waits for the next resume. A trap of ours is dropped: on Arm, breakpoints and watchpoints trap
//! before the instruction, so the thread traps again if GDB still wants it to, and GDB sees a step from the new pc.
//! A fork or an exec cannot happen again, so it is reported before anything else.

mod family;
mod traps;

use std::io;

use etmdb_core::{Action, Address, Breakpoint, Signal, Stop, StopReason, ThreadId};
use nix::sys::ptrace;
use serde::{Deserialize, Serialize};

use self::family::Child;
use super::debug_registers::DebugRegisters;
use super::error::BoardError;
use super::memory::{Memory, ReadMemory};
use super::soft_step::SoftStep;
use super::sys::{
    Restart, SignalInfo, Status, {self},
};
use super::task::{Motion, Task, unless_dying};
use crate::Result;

/// What happens to a running process without a stop for GDB. The thread concerned is stopped meanwhile.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Event {
    /// `thread` has yet to run, and `parent` is stopped too.
    ThreadBorn {
        parent: ThreadId,
        thread: ThreadId,
        is_second: bool,
    },
    ThreadRuns(ThreadId),
    /// The thread is about to be given a signal, and so may run a handler.
    SignalArrives(ThreadId),
    /// The last thread's exit is the last chance to see the memory in which they ran.
    ThreadExiting {
        thread: ThreadId,
        is_last: bool,
    },
    /// A child process has yet to run.
    ChildBorn {
        parent: ThreadId,
        child: ThreadId,
    },
    /// `caller` has become the main thread, and the memory is that of the new program.
    Executed {
        caller: ThreadId,
        main: ThreadId,
    },
}

pub trait Observer {
    fn notify(&mut self, event: Event, memory: &dyn ReadMemory);
}

pub struct Tracee {
    pub id: ThreadId,
    pub memory: Memory,
    pub passed_signals: Vec<Signal>,
    /// The main thread first. Threads that have begun to exit are left out.
    tasks: Vec<Task>,
    /// New threads and children whose first stop came before their parent's report of them.
    early: Vec<ThreadId>,
    debug_registers: DebugRegisters,
    /// How threads that are born during this run move.
    newborn_motion: Motion,
    stopping: bool,
    /// The event that ends this run.
    first: Option<Stop>,
    /// The last hit of a breakpoint that was reported.
    last_hit: Option<Stop>,
    /// How the process ended.
    end: Option<StopReason>,
    /// Whether an interrupt has had to wait for the report of an event.
    owes_interrupt: bool,
    reports_children: bool,
    children: Vec<Child>,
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
            early: Vec::new(),
            debug_registers: DebugRegisters::default(),
            newborn_motion: Motion::Held,
            stopping: false,
            first: None,
            last_hit: None,
            end: None,
            owes_interrupt: false,
            reports_children: false,
            children: Vec::new(),
            vfork_parent: None,
        }
    }

    pub fn threads(&self) -> impl Iterator<Item = ThreadId> {
        self.tasks.iter().map(|task| task.id)
    }

    /// A thread through which `/proc` shows the process. The main one will not do once it has exited.
    pub fn live_thread(&self) -> ThreadId {
        self.threads().next().unwrap_or(self.id)
    }

    pub fn signal_info(&self, thread: ThreadId) -> Result<SignalInfo> {
        if !self.tasks.iter().any(|task| task.id == thread && task.at_signal) {
            return Err(BoardError::NotAtSignal(thread).into());
        }
        let info = SignalInfo::of(thread).map_err(io::Error::from)?;
        Ok(if self.memory.is_32_bit { info.narrowed() } else { info })
    }

    pub fn insert_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        if let Breakpoint::Software { address, length } = breakpoint {
            return self.memory.insert_breakpoint(Address(address), length);
        }
        let task = self.tasks.first_mut().ok_or(BoardError::Ended)?;
        let wanted = self.debug_registers.with(breakpoint, task.id, self.memory.is_32_bit)?;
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

    pub fn resume(
        &mut self,
        actions: &[(ThreadId, Action)],
        others_continue: bool,
        observer: &mut dyn Observer,
    ) -> io::Result<()> {
        self.first = None;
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
            task.owed.extend(signal);
            if signal.is_some() {
                observer.notify(Event::SignalArrives(task.id), &self.memory);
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
            if task.event.is_none() && std::mem::take(&mut task.owes_step) && task.motion != Motion::Continue {
                self.first.get_or_insert(Stop { thread: task.id, reason: StopReason::Stepped });
            } else if task.motion != Motion::Continue {
                task.begin_step(&self.memory)?;
            }
            match task.signal {
                Some(signal) if task.unreported => {
                    self.first.get_or_insert(Stop { thread: task.id, reason: StopReason::Signal(signal) });
                }
                // GDB has now said what becomes of it.
                _ => task.signal = None,
            }
        }
        if ends_vfork || self.tasks.iter().any(Task::has_news) {
            return Ok(());
        }
        if std::mem::take(&mut self.owes_interrupt) {
            self.interrupt();
        }
        if self.first.is_none() { self.run_all(observer) } else { Ok(()) }
    }

    pub fn interrupt(&mut self) {
        let moving = self.tasks.iter().find(|task| task.is_resumed);
        self.first =
            self.first.or(moving.map(|task| Stop { thread: task.id, reason: StopReason::Signal(Signal::INT) }));
    }

    /// Handles one event of the running process, and returns whether there was one.
    pub fn poll(&mut self, observer: &mut dyn Observer) -> io::Result<bool> {
        if self.end.is_some() {
            return Ok(false);
        }
        let Some((thread, status)) = sys::wait(None, false)? else { return Ok(false) };
        self.handle(thread, status, observer).map(|()| true)
    }

    /// If the run is over, stops every thread and says why.
    pub fn conclude(&mut self, observer: &mut dyn Observer) -> io::Result<Option<Stop>> {
        let is_due = |task: &Task| task.vfork_child.is_some() || task.has_news();
        if self.first.is_some() || self.tasks.iter().any(is_due) || self.all_held() {
            self.stop_all(observer)?;
            self.tasks.retain(|task| !task.is_dying());
            self.release_orphans()?;
            if let Some(stop) = self.take_event() {
                return Ok(Some(stop));
            }
            if let Some(stop) = self.first.take()
                && let Some(task) = self.tasks.iter_mut().find(|task| task.id == stop.thread)
            {
                task.unreported &= task.signal.map(StopReason::Signal) != Some(stop.reason);
                if matches!(stop.reason, StopReason::SoftwareBreakpoint | StopReason::HardwareBreakpoint) {
                    self.last_hit = Some(stop);
                }
                return Ok(Some(stop));
            }
            if self.all_held() {
                // The only thread that GDB resumed has exited, so nothing else would ever end the run.
                return Ok(Some(Stop { thread: self.live_thread(), reason: StopReason::NoneResumed }));
            }
            let waiting = self.tasks.iter().find(|task| task.unreported && task.motion != Motion::Held);
            self.first = waiting.and_then(|t| Some(Stop { thread: t.id, reason: StopReason::Signal(t.signal?) }));
            if self.first.is_some() {
                return self.conclude(observer);
            }
            self.run_all(observer)?;
        }
        Ok(self.end.map(|reason| Stop { thread: self.id, reason }))
    }

    fn take_event(&mut self) -> Option<Stop> {
        // GDB waits for the end of a vfork before it will hear of anything else.
        let news = self.tasks.iter_mut().filter(|task| task.has_news());
        let task = news.min_by_key(|task| task.event != Some(StopReason::VforkDone))?;
        let stop = Stop { thread: task.id, reason: task.event.take()? };
        if let Some(Stop { thread, reason: StopReason::Signal(Signal::INT) }) = self.first.take() {
            // GDB runs on from an event by itself. A real SIGINT waits like any signal.
            let is_real = self.tasks.iter().any(|task| task.id == thread && task.signal == Some(Signal::INT));
            self.owes_interrupt |= self.reports_children && !is_real;
        }
        Some(stop)
    }

    /// Leaves every thread between two instructions, with no trap of ours still to come.
    pub fn stop_all(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        self.stopping = true;
        self.tasks.iter().filter(|task| task.running).try_for_each(Task::interrupt)?;
        self.wait_for_all(observer)?;
        self.finish_vforks(observer)?;
        self.stopping = false;
        Ok(())
    }

    pub fn detach(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        // Whatever fails, the program must get its own code back.
        self.report_children(false, observer).and(self.let_go())
    }

    /// Every thread must be stopped.
    fn let_go(&mut self) -> io::Result<()> {
        self.memory.lift_breakpoints(&self.memory);
        let mut result = self.release_parent();
        for task in self.tasks.drain(..) {
            result = result.and(task.detach(self.id));
        }
        result
    }

    pub fn kill(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        if self.end.is_none() {
            unless_dying(nix::sys::signal::kill(sys::pid(self.id), nix::sys::signal::SIGKILL))?;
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
            observer.notify(Event::ThreadRuns(task.id), &self.memory);
            task.run(self.id, &self.debug_registers, &mut self.memory)?;
        }
        Ok(())
    }

    fn wait_for_one(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        sys::wait(None, true)?.map_or(Ok(()), |(thread, status)| self.handle(thread, status, observer))
    }

    fn wait_for_all(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        while self.tasks.iter().any(|task| task.running) {
            self.wait_for_one(observer)?;
        }
        Ok(())
    }

    fn handle(&mut self, thread: ThreadId, status: Status, observer: &mut dyn Observer) -> io::Result<()> {
        let index = self.tasks.iter().position(|task| task.id == thread);
        if let Some(index) = index {
            self.tasks[index].running = false;
            if !is_in_system_call(status) {
                self.tasks[index].end_soft_step(&mut self.memory);
            }
        }
        match (status, index) {
            (Status::Exited(status), _) => self.ended(thread, StopReason::Exited(status))?,
            (Status::Killed(signal), _) => self.ended(thread, StopReason::Killed(signal))?,
            // The main thread's end is reported only after every other's, so this is all that we may hear of it.
            (Status::Event(libc::PTRACE_EVENT_EXIT), _) => {
                self.tasks.retain(|task| task.id != thread);
                // Any request waits until the thread is off its CPU, and so until its trace is in the sink.
                let _ = ptrace::getevent(sys::pid(thread));
                observer.notify(Event::ThreadExiting { thread, is_last: self.tasks.is_empty() }, &self.memory);
                unless_dying(sys::restart(thread, Restart::Continue, None))?;
            }
            (Status::Event(libc::PTRACE_EVENT_EXEC), _) => self.executed(observer)?,
            (_, None) => self.early.push(thread),
            (Status::Event(libc::PTRACE_EVENT_STOP), Some(index)) => self.paused(index)?,
            (Status::Event(libc::PTRACE_EVENT_VFORK_DONE), Some(index)) => self.vfork_done(index)?,
            (Status::Event(event), Some(index)) => self.spawned(index, event, observer)?,
            (Status::SystemCall, Some(index)) => self.at_system_call(index)?,
            (Status::Signal(signal), Some(index)) => self.signalled(index, signal, observer)?,
        }
        Ok(())
    }

    fn ended(&mut self, thread: ThreadId, reason: StopReason) -> io::Result<()> {
        self.early.retain(|&other| other != thread);
        self.tasks.retain(|task| task.id != thread && thread != self.id);
        if thread != self.id {
            return Ok(());
        }
        self.end = Some(reason);
        self.release_orphans().and(self.release_parent())
    }

    /// GDB must not be shown a thread at an event inside a system call, whose return would undo writes to registers.
    fn leave_system_call(&mut self, index: usize) -> io::Result<()> {
        let task = &mut self.tasks[index];
        if self.stopping {
            task.interrupt()?;
        }
        task.restart(None)
    }

    /// A step goes through the call, and is then interrupted before the next instruction.
    fn at_system_call(&mut self, index: usize) -> io::Result<()> {
        let task = &mut self.tasks[index];
        if let Some(SoftStep::SystemCall { has_entered, .. }) = &mut task.soft_step
            && std::mem::replace(has_entered, true)
        {
            task.interrupt()?;
        }
        self.leave_system_call(index)
    }

    /// Runs on after a stop that is of no interest to GDB, unless everything is being stopped.
    fn carry_on(&mut self, index: usize) -> io::Result<()> {
        let task = &mut self.tasks[index];
        if self.stopping || task.motion == Motion::Held {
            return Ok(());
        }
        task.run(self.id, &self.debug_registers, &mut self.memory)
    }
}

fn is_in_system_call(status: Status) -> bool {
    match status {
        Status::Event(event) => ![libc::PTRACE_EVENT_STOP, libc::PTRACE_EVENT_EXIT].contains(&event),
        other => other == Status::SystemCall,
    }
}
