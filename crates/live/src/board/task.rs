//! One thread under ptrace: how it was told to move, and the signals that it is owed.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use etmdb_core::{Signal, StopReason, ThreadId};
use nix::errno::Errno;
use nix::sys::ptrace;

use super::calls::{Calls, EnteredCall};
use super::debug_registers::DebugRegisters;
use super::execution_state::ExecutionState;
use super::memory::Memory;
use super::registers;
use super::soft_step::SoftStep;
use super::status::Disposition;
use super::sys::{self, Restart};
use super::waits::EarlierWait;

/// How the debugger has told a thread to move.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Motion {
    /// It stays where it is while others run.
    Held,
    Continue,
    /// It steps once, and on while the pc is in the range.
    Step(Range<u64>),
}

/// Where a thread is, as far as ptrace goes.
#[derive(Clone, Copy)]
enum PtraceState {
    /// `waitpid` has yet to report it. It was set moving at this time.
    Running(Instant),
    /// It is in an event stop or a system-call stop, or in one that has not been looked at yet.
    Stopped,
    /// It is in a signal-delivery stop, the only kind from which ptrace can inject a signal.
    SignalDelivery(StopSignal),
    /// A step has brought it to a handler. That looks like a SIGTRAP, but no signal can be injected.
    HandlerEntry(StopSignal),
}

/// The program's own signal, if that is what has stopped a thread.
#[derive(Clone, Copy)]
enum StopSignal {
    /// The stop is a trap of ours, or what becomes of the signal has been settled.
    None,
    /// The debugger has still to hear of the signal. The thread does not move until it has.
    Unreported(Signal),
    /// The debugger has heard of the signal, and has yet to say whether the program gets it.
    Reported(Signal),
}

/// How far a step is that the hardware cannot take.
enum SoftStepState {
    None,
    UnderWay(SoftStep),
    /// The step is over, and the thread has not moved since.
    Complete,
}

/// One thread under ptrace.
pub struct Task {
    pub id: ThreadId,
    state: PtraceState,
    pub motion: Motion,
    /// Whether the debugger lets it move in this run. Inside a vfork, `motion` is still that of an earlier run.
    pub is_resumed: bool,
    /// Signals to deliver when it next runs.
    pub owed: VecDeque<Signal>,
    /// The owed signals that we had to send, and that must not be reported a second time when they arrive.
    raised: Vec<Signal>,
    /// A child that shares its memory, and that is stopped until it can safely be let go.
    pub vfork_child: Option<ThreadId>,
    /// A fork, an exec, the end of a vfork or a caught call, of which the debugger has still to hear.
    pub event: Option<StopReason>,
    /// Whether it is inside a vfork whose child was held for the debugger.
    pub in_vfork: bool,
    /// Whether a step has ended in a fork. The debugger takes it to be unfinished, and asks for it again.
    pub owes_step: bool,
    pub debug_registers: DebugRegisters,
    soft_step: SoftStepState,
    /// The ptrace request by which it was last set moving.
    last_restart: Restart,
    /// Its system calls, if they are being followed.
    pub calls: Option<Calls>,
    /// The signal whose handler it is being taken to, so that the start of that can be logged.
    pub delivering: Option<Signal>,
    /// The `siginfo_t` of its last stop for a signal.
    pub last_signal_info: Option<Vec<u8>>,
    /// The wait that the attach has ended, until it runs again.
    pub earlier_wait: Option<EarlierWait>,
    /// Whether it is kept from going on only by a pause.
    pub is_parked: bool,
    /// Whether it has been interrupted for a pause or a deadline, and has yet to stop for that.
    pub is_interrupted: bool,
}

impl Task {
    /// Describes a thread that has been seized, and whose first stop is still to come.
    pub fn new(id: ThreadId, motion: Motion) -> Self {
        Self {
            id,
            state: PtraceState::Running(Instant::now()),
            is_resumed: motion != Motion::Held,
            motion,
            owed: VecDeque::new(),
            raised: Vec::new(),
            vfork_child: None,
            event: None,
            in_vfork: false,
            owes_step: false,
            debug_registers: DebugRegisters::default(),
            soft_step: SoftStepState::None,
            last_restart: Restart::Continue,
            calls: None,
            delivering: None,
            last_signal_info: None,
            earlier_wait: None,
            is_parked: false,
            is_interrupted: false,
        }
    }

    /// Describes the one thread that an exec leaves. It goes on with the motion of `caller`, if that is known.
    pub fn after_exec(id: ThreadId, caller: Option<Self>) -> Self {
        let mut task = Self::new(id, Motion::Continue);
        if let Some(caller) = caller {
            task.motion = caller.motion;
            task.last_restart = caller.last_restart;
            if let SoftStepState::UnderWay(_) = caller.soft_step {
                task.soft_step = caller.soft_step;
            }
        }
        task
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, PtraceState::Running(_))
    }

    /// Returns the system call that it is in, if calls are being followed.
    pub fn call(&self) -> Option<&EnteredCall> {
        self.calls.as_ref()?.current.as_ref()
    }

    /// Returns for how long it has been running with no stop, unless it is stopped or in a system call.
    pub fn unbroken_run(&self) -> Option<Duration> {
        match self.state {
            PtraceState::Running(since) if self.call().is_none() => Some(since.elapsed()),
            _ => None,
        }
    }

    /// Whether it is in a call that may wait, and has nothing of ours that a detach must undo or deliver.
    pub fn can_be_left(&self) -> bool {
        self.is_running()
            && self.call().is_some_and(|call| call.may_wait)
            && self.motion == Motion::Continue
            && !self.is_interrupted
            && self.owed.is_empty()
            && self.debug_registers == DebugRegisters::default()
    }

    /// Whether it can run no instruction unseen, and its registers are known.
    pub fn stands_still(&self) -> bool {
        !self.is_running() || self.call().is_some_and(|call| call.registers.is_some())
    }

    /// Whether its calls are followed, and it is owed a signal that will end the process.
    pub fn is_doomed(&self) -> bool {
        self.calls.is_some() && self.owed.iter().any(|&signal| Disposition::of(self.id, signal) == Disposition::Fatal)
    }

    pub fn is_at_signal_delivery(&self) -> bool {
        matches!(self.state, PtraceState::SignalDelivery(_))
    }

    /// Whether a soft step is over, and the thread has not moved since.
    pub fn has_soft_stepped(&self) -> bool {
        matches!(self.soft_step, SoftStepState::Complete)
    }

    /// Whether it has an event to report now. The debugger expects none from a thread that it has not resumed.
    pub fn has_event_due(&self) -> bool {
        self.is_resumed && self.event.is_some()
    }

    /// Notes that `waitpid` has reported it.
    pub fn note_stopped(&mut self) {
        if self.is_running() {
            self.state = PtraceState::Stopped;
        }
    }

    /// Notes that the stop is for a signal, or for the notice of a handler's entry that looks like one.
    pub fn note_signal_stop(&mut self, is_handler_entry: bool) {
        self.state = if is_handler_entry {
            PtraceState::HandlerEntry(StopSignal::None)
        } else {
            PtraceState::SignalDelivery(StopSignal::None)
        };
    }

    /// Notes that the signal of this stop is the program's own, and is to be reported.
    pub fn note_program_signal(&mut self, signal: Signal) {
        self.set_stop_signal(StopSignal::Unreported(signal));
    }

    /// Notes that the debugger has been told of a stop of this thread.
    pub fn note_reported(&mut self, reason: StopReason) {
        if let Some(signal) = self.unreported_signal()
            && reason == StopReason::Signal(signal)
        {
            self.set_stop_signal(StopSignal::Reported(signal));
        }
    }

    /// Forgets the signal of this stop, once the debugger has said what becomes of it.
    pub fn settle_signal(&mut self) {
        self.set_stop_signal(StopSignal::None);
    }

    /// Returns the program's own signal that has stopped it, whether reported or not.
    pub fn program_signal(&self) -> Option<Signal> {
        match self.stop_signal() {
            StopSignal::Unreported(signal) | StopSignal::Reported(signal) => Some(signal),
            StopSignal::None => None,
        }
    }

    pub fn unreported_signal(&self) -> Option<Signal> {
        match self.stop_signal() {
            StopSignal::Unreported(signal) => Some(signal),
            StopSignal::None | StopSignal::Reported(_) => None,
        }
    }

    fn stop_signal(&self) -> StopSignal {
        match self.state {
            PtraceState::SignalDelivery(signal) | PtraceState::HandlerEntry(signal) => signal,
            PtraceState::Running(_) | PtraceState::Stopped => StopSignal::None,
        }
    }

    fn set_stop_signal(&mut self, new: StopSignal) {
        if let PtraceState::SignalDelivery(signal) | PtraceState::HandlerEntry(signal) = &mut self.state {
            *signal = new;
        }
    }

    /// Returns whether `signal` is an owed one that we sent. Each is recognised once.
    pub fn take_raised(&mut self, signal: Signal) -> bool {
        let Some(index) = self.raised.iter().position(|&other| other == signal) else { return false };
        self.raised.remove(index);
        true
    }

    /// Prepares a step that starts afresh, as opposed to one that an event has interrupted.
    pub fn begin_step(&self, memory: &Memory) -> io::Result<()> {
        unless_dying(registers::prepare_step(self.id, memory.state))
    }

    /// Lets it move, with its signals and with these debug registers.
    pub fn run(&mut self, process: ThreadId, debug_registers: &DebugRegisters, memory: &mut Memory) -> io::Result<()> {
        unless_dying(self.debug_registers.update(self.id, debug_registers))?;
        let signal = self.deliver_owed_signals(process)?;
        let is_step = matches!(self.motion, Motion::Step(_));
        let is_caught = |&signal: &Signal| Disposition::of(self.id, signal) == Disposition::Caught;
        self.delivering = signal.filter(|_| self.calls.is_some()).filter(is_caught);
        if let Some(wait) = self.earlier_wait.take()
            && signal.as_ref().is_some_and(is_caught)
        {
            wait.fail(self.id);
        }
        if is_step && self.calls.is_some() && self.delivering.is_none() {
            let step = SoftStep::through_call(self.id, memory);
            self.soft_step = step.map_or(SoftStepState::None, SoftStepState::UnderWay);
        } else if is_step && memory.state == ExecutionState::AArch32 {
            match SoftStep::begin(self.id, memory, signal.is_some()) {
                Ok(step) => self.soft_step = step.map_or(SoftStepState::None, SoftStepState::UnderWay),
                Err(errno) => unless_dying(Err(errno))?,
            }
        }
        if self.has_soft_stepped() {
            self.soft_step = SoftStepState::None;
        }
        self.last_restart = match &self.soft_step {
            SoftStepState::UnderWay(step) => step.restart(),
            // A step that delivers a signal ends before the handler's first instruction.
            _ if is_step || self.delivering.is_some() => Restart::Step,
            _ if self.calls.is_some() => Restart::SystemCall,
            _ => Restart::Continue,
        };
        self.restart(signal)
    }

    /// Takes a soft step past a system-call stop. It goes through the call, and is interrupted as it leaves.
    pub fn note_system_call_stop(&mut self) -> io::Result<()> {
        if let SoftStepState::UnderWay(SoftStep::SystemCall { has_entered, .. }) = &mut self.soft_step {
            if *has_entered {
                return self.interrupt();
            }
            *has_entered = true;
        }
        Ok(())
    }

    /// Ends any soft step that is under way. It must be called at each stop outside a system call.
    pub fn end_soft_step(&mut self, memory: &mut Memory) {
        self.soft_step = match std::mem::replace(&mut self.soft_step, SoftStepState::None) {
            SoftStepState::UnderWay(step) => {
                let is_complete = step.end(self.id, memory);
                if is_complete { SoftStepState::Complete } else { SoftStepState::None }
            }
            unchanged => unchanged,
        };
    }

    /// Lets it go on with what it was doing.
    pub fn restart(&mut self, signal: Option<Signal>) -> io::Result<()> {
        unless_dying(sys::restart(self.id, self.last_restart, signal))?;
        self.state = PtraceState::Running(Instant::now());
        self.is_parked = false;
        Ok(())
    }

    /// Makes it stop before its next instruction. Any other stop that comes first takes the place of this one.
    pub fn interrupt(&self) -> io::Result<()> {
        unless_dying(ptrace::interrupt(sys::pid(self.id)))
    }

    /// Lets it run free, with the signals that it is owed and with clear debug registers.
    pub fn detach(mut self, process: ThreadId) -> io::Result<()> {
        match self.stop_signal() {
            // A debugger keeps these two from the program unless it is told otherwise.
            StopSignal::None | StopSignal::Reported(Signal::TRAP | Signal::INT) => {}
            StopSignal::Unreported(signal) | StopSignal::Reported(signal) => self.owed.push_front(signal),
        }
        let cleared = unless_dying(self.debug_registers.update(self.id, &DebugRegisters::default()));
        let signal = self.deliver_owed_signals(process)?;
        unless_dying(sys::restart(self.id, Restart::Detach, signal)).and(cleared)
    }

    /// Whether it has been killed since it stopped, as when another thread calls `exit`.
    pub fn is_dying(&self) -> bool {
        !sys::SignalInfo::of(self.id).is_ok_and(|info| info.code() != libc::SIGTRAP | libc::PTRACE_EVENT_EXIT << 8)
    }

    /// Returns the signal to inject, which keeps its `siginfo_t`, and sends any others.
    fn deliver_owed_signals(&mut self, process: ThreadId) -> io::Result<Option<Signal>> {
        let injected = if self.is_at_signal_delivery() { self.owed.pop_front() } else { None };
        for signal in self.owed.drain(..) {
            unless_dying(sys::raise(process, self.id, signal))?;
            self.raised.push(signal);
        }
        Ok(injected)
    }
}

/// Ignores `ESRCH`. SIGKILL takes a thread out of its stop at any time. That is no error here: `waitpid` will report
/// its end.
pub fn unless_dying(result: nix::Result<()>) -> io::Result<()> {
    match result {
        Err(Errno::ESRCH) => Ok(()),
        other => Ok(other?),
    }
}

/// Returns the name of any thread on the machine, while that thread lasts.
pub fn thread_name(thread: ThreadId) -> Option<String> {
    let name = std::fs::read(format!("/proc/{thread}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.trim_ascii_end()).into_owned())
}
