//! Handles what `waitpid` reports of a process's threads.
//!
//! Each report ends in one of three ways: the thread runs on, it offers a stop to the [`StopChoice`], or it keeps an
//! event. Which stop the debugger then hears of is for `tracee` to decide.

use std::io;
use std::time::{Duration, Instant};

use etmdb_core::{CaughtCalls, Signal, StopReason, ThreadId};
use nix::sys::ptrace;

use super::calls::{CallStop, Calls};
use super::debug_registers::DebugRegisters;
use super::execution_state::ExecutionState;
use super::fork::{self, HeldChild};
use super::memory::Memory;
use super::observer::{Observer, TraceeEvent};
use super::pause::{Pause, Standstill};
use super::registers::{self, AArch64Registers};
use super::relatives::Relatives;
use super::stop_choice::StopChoice;
use super::sys::{self, Restart, SignalInfo, WaitStatus};
use super::task::{Motion, Task, unless_dying};
use super::traps;

/// What is kept from one report to the next.
pub struct WaitState {
    /// New threads and children whose first stop came before their parent's report of them.
    early_stops: Vec<ThreadId>,
    /// How threads that are born during this run move.
    newborn_motion: Motion,
    /// Whether every thread is being brought to a stop.
    stopping: bool,
    pub pause: Pause,
    /// Whether the system calls of 64-bit threads are followed.
    pub follows_calls: bool,
    /// The system calls at which the debugger wants stops.
    pub caught_calls: CaughtCalls,
    /// How many stops at system calls there have been.
    pub call_stops: u64,
    end: Option<StopReason>,
}

impl Default for WaitState {
    fn default() -> Self {
        Self {
            early_stops: Vec::new(),
            newborn_motion: Motion::Held,
            stopping: false,
            pause: Pause::None,
            follows_calls: false,
            caught_calls: CaughtCalls::None,
            call_stops: 0,
            end: None,
        }
    }
}

impl WaitState {
    /// Notes that a run begins, in which new threads are to move in this way.
    pub fn begin_run(&mut self, newborn_motion: Motion) {
        self.newborn_motion = newborn_motion;
    }

    /// Returns what follows the calls of a new thread, if anything is to.
    pub fn new_calls(&self, memory: &Memory) -> Option<Calls> {
        (self.follows_calls && memory.state == ExecutionState::AArch64).then(Calls::default)
    }

    /// Returns how the process ended, if it has.
    pub fn end(&self) -> Option<StopReason> {
        self.end
    }
}

/// The parts of a tracee that a report can change. An `index` is that of the stopped thread in `tasks`.
pub struct Waiter<'a> {
    pub id: ThreadId,
    pub memory: &'a mut Memory,
    pub passed_signals: &'a [Signal],
    pub tasks: &'a mut Vec<Task>,
    pub debug_registers: &'a mut DebugRegisters,
    pub stop: &'a mut StopChoice,
    pub relatives: &'a mut Relatives,
    pub state: &'a mut WaitState,
    pub observer: &'a mut dyn Observer,
}

impl Waiter<'_> {
    /// Handles one report if there is one already, and returns whether there was.
    pub fn poll(&mut self) -> io::Result<bool> {
        if self.state.end.is_some() {
            return Ok(false);
        }
        let Some((thread, status)) = sys::wait(None, false)? else { return Ok(false) };
        self.handle(thread, status)?;
        Ok(true)
    }

    /// Handles reports until the process has ended.
    pub fn wait_for_end(&mut self) -> io::Result<()> {
        while self.state.end.is_none() {
            self.wait_for_one()?;
        }
        Ok(())
    }

    /// Leaves every thread between two instructions, with no trap of ours still to come.
    pub fn stop_all(&mut self) -> io::Result<()> {
        self.state.stopping = true;
        for task in self.tasks.iter().filter(|task| task.is_running()) {
            task.interrupt()?;
        }
        self.end_pause()?;
        self.wait_for_all()?;
        self.finish_vforks()?;
        self.state.stopping = false;
        Ok(())
    }

    /// Does what is due at this time: takes a pause further, and ends the restarted waits whose time is up.
    pub fn keep_time(&mut self) -> io::Result<Standstill> {
        let mut next_look = match self.state.pause.advance(self.tasks)? {
            Standstill::Pending(next_look) => next_look,
            Standstill::GivenUp => self.end_pause().map(|()| None)?,
            reached => return Ok(reached),
        };
        for task in self.tasks.iter_mut().filter(|task| task.is_running() && !task.is_interrupted) {
            let Some(deadline) = task.calls.as_ref().and_then(Calls::deadline) else { continue };
            match deadline.saturating_duration_since(Instant::now()) {
                Duration::ZERO => {
                    task.interrupt()?;
                    task.is_interrupted = true;
                }
                left => next_look = Some(next_look.map_or(left, |other| other.min(left))),
            }
        }
        Ok(Standstill::Pending(next_look))
    }

    /// Lets the threads go on that a pause has parked.
    pub fn end_pause(&mut self) -> io::Result<()> {
        if self.state.pause.is_wanted() {
            self.state.pause = Pause::None;
        }
        for index in 0..self.tasks.len() {
            match std::mem::take(&mut self.tasks[index].is_parked) {
                true if self.tasks[index].call().is_some() => self.leave_system_call(index)?,
                true => self.carry_on(index)?,
                false => {}
            }
        }
        Ok(())
    }

    fn wait_for_one(&mut self) -> io::Result<()> {
        match sys::wait(None, true)? {
            Some((thread, status)) => self.handle(thread, status),
            None => Ok(()),
        }
    }

    fn wait_for_all(&mut self) -> io::Result<()> {
        while self.tasks.iter().any(Task::is_running) {
            self.wait_for_one()?;
        }
        Ok(())
    }

    fn handle(&mut self, thread: ThreadId, status: WaitStatus) -> io::Result<()> {
        let index = self.tasks.iter().position(|task| task.id == thread);
        if let Some(index) = index {
            self.tasks[index].note_stopped();
            if !is_in_system_call(status) {
                self.tasks[index].end_soft_step(self.memory);
                self.tasks[index].is_interrupted = false;
            }
        }
        match (status, index) {
            (WaitStatus::Exited(status), _) => self.ended(thread, StopReason::Exited(status))?,
            (WaitStatus::Killed(signal), _) => self.ended(thread, StopReason::Killed(signal))?,
            // The main thread's end is reported only after every other's, so this is all that we may hear of it.
            (WaitStatus::Event(libc::PTRACE_EVENT_EXIT), _) => {
                let is_final = index.and_then(|index| self.tasks[index].call()).is_some_and(|call| call.is_final);
                self.tasks.retain(|task| task.id != thread);
                // Any request waits until the thread is off its CPU, and so until its trace is in the sink.
                let _ = ptrace::getevent(sys::pid(thread));
                let x7 =
                    is_final.then(|| AArch64Registers::read(thread).ok()).flatten().map(|registers| registers.x[7]);
                let event = TraceeEvent::ThreadExiting { thread, is_last: self.tasks.is_empty(), x7 };
                self.observer.notify(event, self.memory);
                unless_dying(sys::restart(thread, Restart::Continue, None))?;
            }
            (WaitStatus::Event(libc::PTRACE_EVENT_EXEC), _) => self.executed()?,
            (_, None) => self.state.early_stops.push(thread),
            (WaitStatus::Event(libc::PTRACE_EVENT_STOP), Some(index)) => self.paused(index)?,
            (WaitStatus::Event(libc::PTRACE_EVENT_VFORK_DONE), Some(index)) => self.vfork_done(index)?,
            (WaitStatus::Event(event), Some(index)) => self.spawned(index, event)?,
            (WaitStatus::SystemCall, Some(index)) => self.at_system_call(index)?,
            (WaitStatus::Signal(signal), Some(index)) => self.signalled(index, signal)?,
        }
        Ok(())
    }

    /// Handles the end of a thread. That of the main thread is the end of the process.
    fn ended(&mut self, thread: ThreadId, reason: StopReason) -> io::Result<()> {
        self.state.early_stops.retain(|&other| other != thread);
        self.tasks.retain(|task| task.id != thread && thread != self.id);
        if thread != self.id {
            return Ok(());
        }
        self.state.end = Some(reason);
        self.release_on_leaving()
    }

    /// Lets go of the relatives that the end of the program leaves behind.
    fn release_on_leaving(&mut self) -> io::Result<()> {
        self.relatives.release_orphans(self.tasks, self.memory).and(self.relatives.release_parent(self.memory))
    }

    /// Takes a thread on from an event inside a system call. The debugger must not be shown it there, because the
    /// call's return would undo writes to registers.
    fn leave_system_call(&mut self, index: usize) -> io::Result<()> {
        let task = &mut self.tasks[index];
        if self.state.stopping {
            task.interrupt()?;
        }
        task.restart(None)
    }

    fn at_system_call(&mut self, index: usize) -> io::Result<()> {
        let is_alone = self.tasks.len() == 1;
        let task = &mut self.tasks[index];
        task.note_system_call_stop()?;
        let Some(calls) = &mut task.calls else { return self.leave_system_call(index) };
        self.state.call_stops += 1;
        let stop = CallStop {
            process: self.id,
            thread: task.id,
            memory: self.memory,
            is_alone,
            is_interrupted: task.is_interrupted,
            caught: &self.state.caught_calls,
        };
        match calls.note_stop(&stop) {
            Ok(Some(event)) => self.observer.notify(event, self.memory),
            other => unless_dying(other.map(drop))?,
        }
        // A fork or an exec is reported in place of its call's return.
        if let Some(event) = calls.take_catch()
            && task.event.is_none()
        {
            return self.stop_after_call(index, event);
        }
        match task.call() {
            Some(call) if call.is_final && !self.state.stopping => {
                self.state.pause.request_final();
                task.is_parked = true;
                return Ok(());
            }
            Some(_) => {}
            // It is parked only outside the call, where its registers are its own.
            None => {
                task.is_interrupted = self.state.pause.is_wanted();
                if task.is_interrupted {
                    task.interrupt()?;
                }
            }
        }
        self.leave_system_call(index)
    }

    /// Runs on after a stop that is of no interest to the debugger, unless everything is being stopped.
    fn carry_on(&mut self, index: usize) -> io::Result<()> {
        let task = &mut self.tasks[index];
        if self.state.stopping || task.motion == Motion::Held {
            return Ok(());
        } else if self.state.pause.is_wanted() {
            task.is_parked = true;
            return Ok(());
        }
        task.run(self.id, self.debug_registers, self.memory)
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
        if traps::range_step_goes_on(task, self.memory) {
            task.begin_step(self.memory)?;
        } else if task.motion != Motion::Continue {
            self.stop.offer(task.id, StopReason::Stepped);
            return Ok(());
        }
        self.carry_on(index)
    }

    /// Handles a signal, which may be a trap of ours.
    fn signalled(&mut self, index: usize, signal: Signal) -> io::Result<()> {
        let task = &mut self.tasks[index];
        let Ok(info) = SignalInfo::of(task.id) else { return task.restart(None) };
        task.note_signal_stop(traps::is_handler_entry(&info));

        let trap = traps::own_trap(task, &info, self.memory);
        let earlier_info = task.last_signal_info.replace(info.0.into());
        if let Some(signal) = task.delivering.take()
            && traps::is_handler_entry(&info)
            && let (Some(calls), Ok(registers)) = (&mut task.calls, registers::read(task.id, self.memory.state))
        {
            calls.note_handler();
            let event = TraceeEvent::HandlerEntered { thread: task.id, signal, info: earlier_info, registers };
            self.observer.notify(event, self.memory);
        }
        let reason = match trap {
            Some(StopReason::Stepped) => return self.stepped(index),
            Some(reason) => reason,
            None => {
                let was_raised = task.take_raised(signal);
                // A step would end in the handler, so then the debugger has to know even of a signal that it passes.
                if was_raised || task.motion == Motion::Continue && self.passed_signals.contains(&signal) {
                    task.owed.push_front(signal);
                    self.observer.notify(TraceeEvent::SignalArrives(task.id), self.memory);
                    if task.is_doomed() && !self.state.stopping {
                        self.state.pause.request_final();
                    }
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
impl Waiter<'_> {
    /// Handles a clone, a fork or a vfork by the thread at index `parent`.
    fn spawned(&mut self, parent: usize, event: i32) -> io::Result<()> {
        let Ok(child) = ptrace::getevent(sys::pid(self.tasks[parent].id)) else {
            return self.leave_system_call(parent);
        };
        let child = ThreadId(child as u32);
        let first_stop = match self.state.early_stops.iter().position(|&other| other == child) {
            Some(index) => {
                Some((self.state.early_stops.swap_remove(index), WaitStatus::Event(libc::PTRACE_EVENT_STOP)))
            }
            // An error means that it was killed at birth, and that we have already seen its end.
            None => sys::wait(Some(child), true).unwrap_or(None),
        };
        let Some((_, status)) = first_stop else { return self.leave_system_call(parent) };
        if std::fs::exists(format!("/proc/{}/task/{child}", self.id)).unwrap_or(false) {
            let is_second = self.tasks.len() == 1;
            let Task { id, calls, .. } = &mut self.tasks[parent];
            if let Some(event) = calls.as_mut().and_then(|calls| calls.note_birth(*id, child, self.memory)) {
                self.observer.notify(event, self.memory);
            }
            self.observer.notify(
                TraceeEvent::ThreadBorn { parent: self.tasks[parent].id, thread: child, is_second },
                self.memory,
            );
            self.observer.notify(TraceeEvent::ThreadRuns(child), self.memory);
            let mut task = Task::new(child, self.state.newborn_motion.clone());
            task.calls = self.state.new_calls(self.memory);
            self.tasks.push(task);
            self.handle(child, status)?;
            return self.leave_system_call(parent);
        }
        self.observer.notify(TraceeEvent::ChildBorn { parent: self.tasks[parent].id, child }, self.memory);
        let is_vfork = event == libc::PTRACE_EVENT_VFORK;
        if self.relatives.are_reported() && event != libc::PTRACE_EVENT_CLONE {
            self.hold(parent, HeldChild { id: child, parent: self.tasks[parent].id, is_vfork })
        } else if is_vfork && self.memory.has_breakpoints() {
            self.tasks[parent].vfork_child = Some(child);
            Ok(())
        } else {
            fork::detach_child(child, self.memory)?;
            self.leave_system_call(parent)
        }
    }

    /// Keeps a new child stopped, and has its parent report it.
    fn hold(&mut self, parent: usize, child: HeldChild) -> io::Result<()> {
        self.relatives.hold(child);
        let task = &mut self.tasks[parent];
        task.owes_step = matches!(task.motion, Motion::Step(_));
        if child.is_vfork {
            task.event = Some(StopReason::Vforked(child.id.0));
            task.in_vfork = true;
            return Ok(());
        }
        fork::remove_copied_breakpoints(child.id, self.memory);
        self.stop_after_call(parent, StopReason::Forked(child.id.0))
    }

    /// Lets the children of vforks go, and waits until they have left our memory by an exec or an exit. The breakpoints
    /// must be out for that long, so the other threads stay stopped.
    fn finish_vforks(&mut self) -> io::Result<()> {
        if self.tasks.iter().all(|task| task.vfork_child.is_none()) {
            return Ok(());
        }
        self.memory.lift_breakpoints(self.memory);
        for task in self.tasks.iter_mut() {
            if let Some(child) = task.vfork_child.take() {
                unless_dying(sys::restart(child, Restart::Detach, None))?;
                task.restart(None)?;
            }
        }
        self.wait_for_all()?;
        self.memory.plant_breakpoints();
        Ok(())
    }

    fn vfork_done(&mut self, index: usize) -> io::Result<()> {
        let was_held = std::mem::take(&mut self.tasks[index].in_vfork);
        if was_held && self.relatives.are_reported() {
            return self.stop_after_call(index, StopReason::VforkDone);
        }
        self.leave_system_call(index)
    }

    /// Handles an exec. An exec ends every other thread, gives its caller the main thread's number, and clears the
    /// debug registers.
    fn executed(&mut self) -> io::Result<()> {
        let caller = ptrace::getevent(sys::pid(self.id)).map_or(self.id, |former| ThreadId(former as u32));
        let old = self.tasks.drain(..).find(|task| task.id == caller);
        self.release_on_leaving()?;
        *self.tasks = vec![Task::after_exec(self.id, old)];
        *self.debug_registers = DebugRegisters::default();
        *self.memory = Memory::open(self.id)?;
        self.tasks[0].calls = self.state.new_calls(self.memory);
        self.state.pause = Pause::None;
        self.stop.note_exec(self.id);
        self.observer.notify(TraceeEvent::Executed { caller, main: self.id }, self.memory);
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

/// Whether a thread with this status is inside a system call that it will go on with.
fn is_in_system_call(status: WaitStatus) -> bool {
    match status {
        WaitStatus::Event(event) => ![libc::PTRACE_EVENT_STOP, libc::PTRACE_EVENT_EXIT].contains(&event),
        other => other == WaitStatus::SystemCall,
    }
}
