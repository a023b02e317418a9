//! One thread under ptrace: how it was told to move, and the signals that it is owed.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use etmdb_core::{Signal, StopReason, ThreadId};
use nix::errno::Errno;
use nix::sys::ptrace;

use super::debug_registers::DebugRegisters;
use super::memory::Memory;
use super::registers;
use super::soft_step::SoftStep;
use super::sys::{
    Restart, {self},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Motion {
    /// It stays where it is while others run.
    Held,
    Continue,
    /// It steps once, and on while the pc is in the range.
    Step(Range<u64>),
}

pub struct Task {
    pub id: ThreadId,
    pub motion: Motion,
    /// Whether GDB lets it move in this run.
    pub is_resumed: bool,
    /// Whether `waitpid` has yet to report it.
    pub running: bool,
    /// Whether it is in a signal-delivery stop, the only kind from which ptrace can inject a signal.
    pub at_signal: bool,
    /// The signal that stopped it, where that is the program's and not a trap of ours.
    pub signal: Option<Signal>,
    /// Whether GDB has still to hear of `signal`.
    pub unreported: bool,
    /// Signals to deliver when it next runs.
    pub owed: VecDeque<Signal>,
    /// Owed signals that we had to send, and that must not be reported a second time when they arrive.
    pub raised: Vec<Signal>,
    /// A child that shares its memory, and that is stopped until it can safely be let go.
    pub vfork_child: Option<ThreadId>,
    /// A fork, an exec or the end of a vfork, of which GDB has still to hear.
    pub event: Option<StopReason>,
    /// Whether it is inside a vfork whose child was held for GDB.
    pub in_vfork: bool,
    /// Whether a step has ended in a fork. GDB takes it to be unfinished, and asks for it again.
    pub owes_step: bool,
    pub debug_registers: DebugRegisters,
    /// The step under way, unless it is the hardware's.
    pub soft_step: Option<SoftStep>,
    /// Whether such a step is complete, and the thread has not moved since.
    pub has_stepped: bool,
    /// How it was last set moving.
    pub how: Restart,
}

impl Task {
    pub fn new(id: ThreadId, motion: Motion) -> Self {
        Self {
            id,
            is_resumed: motion != Motion::Held,
            motion,
            running: true,
            at_signal: false,
            signal: None,
            unreported: false,
            owed: VecDeque::new(),
            raised: Vec::new(),
            vfork_child: None,
            event: None,
            in_vfork: false,
            owes_step: false,
            debug_registers: DebugRegisters::default(),
            soft_step: None,
            has_stepped: false,
            how: Restart::Continue,
        }
    }

    /// GDB expects no event from a thread that it has not resumed.
    pub fn has_news(&self) -> bool {
        self.is_resumed && self.event.is_some()
    }

    /// Prepares a step that starts afresh, as opposed to one that an event has interrupted.
    pub fn begin_step(&self, memory: &Memory) -> io::Result<()> {
        unless_dying(registers::arm_step(self.id, memory.is_32_bit))
    }

    /// Lets it move, with its signals and with these debug registers.
    pub fn run(&mut self, process: ThreadId, debug_registers: &DebugRegisters, memory: &mut Memory) -> io::Result<()> {
        unless_dying(self.debug_registers.update(self.id, debug_registers))?;
        let signal = self.pay_signals(process)?;
        let is_step = matches!(self.motion, Motion::Step(_));
        if is_step && memory.is_32_bit {
            unless_dying(SoftStep::begin(self.id, memory, signal.is_some()).map(|step| self.soft_step = step))?;
        }
        let by_hardware = if is_step { Restart::Step } else { Restart::Continue };
        (self.how, self.has_stepped) = (self.soft_step.as_ref().map_or(by_hardware, SoftStep::restart), false);
        self.restart(signal)
    }

    /// To be called at each stop outside a system call.
    pub fn end_soft_step(&mut self, memory: &mut Memory) {
        self.has_stepped |= self.soft_step.take().is_some_and(|step| step.end(self.id, memory));
    }

    /// Lets it go on with what it was doing.
    pub fn restart(&mut self, signal: Option<Signal>) -> io::Result<()> {
        unless_dying(sys::restart(self.id, self.how, signal))?;
        (self.running, self.at_signal, self.signal) = (true, false, None);
        Ok(())
    }

    /// Makes it stop before its next instruction. Any other stop that comes first takes the place of this one.
    pub fn interrupt(&self) -> io::Result<()> {
        unless_dying(ptrace::interrupt(sys::pid(self.id)))
    }

    pub fn detach(mut self, process: ThreadId) -> io::Result<()> {
        // GDB keeps these two from the program unless it is told otherwise.
        if let Some(signal) = self.signal.filter(|&s| self.unreported || (s != Signal::TRAP && s != Signal::INT)) {
            self.owed.push_front(signal);
        }
        let cleared = unless_dying(self.debug_registers.update(self.id, &DebugRegisters::default()));
        let signal = self.pay_signals(process)?;
        unless_dying(sys::restart(self.id, Restart::Detach, signal)).and(cleared)
    }

    /// Whether it has been killed since it stopped, as when another thread calls `exit`.
    pub fn is_dying(&self) -> bool {
        !sys::SignalInfo::of(self.id).is_ok_and(|info| info.code() != libc::SIGTRAP | libc::PTRACE_EVENT_EXIT << 8)
    }

    /// Returns the signal to inject, which keeps its `siginfo_t`, and sends any others.
    fn pay_signals(&mut self, process: ThreadId) -> io::Result<Option<Signal>> {
        let injected = if self.at_signal { self.owed.pop_front() } else { None };
        for signal in self.owed.drain(..) {
            unless_dying(sys::raise(process, self.id, signal))?;
            self.raised.push(signal);
        }
        Ok(injected)
    }
}

/// SIGKILL takes a thread out of its stop at any time. That is no error here: `waitpid` will report its end.
pub fn unless_dying(result: nix::Result<()>) -> io::Result<()> {
    match result {
        Err(Errno::ESRCH) => Ok(()),
        other => Ok(other?),
    }
}

/// That of any thread on the machine, while it lasts.
pub fn thread_name(thread: ThreadId) -> Option<String> {
    let name = std::fs::read(format!("/proc/{thread}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.trim_ascii_end()).into_owned())
}
