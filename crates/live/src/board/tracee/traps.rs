//! Tells our own traps and interrupts from the program's signals, and decides which of them end a run.

use std::io;

use etmdb_core::{Signal, Stop, StopReason};

use super::{Event, Observer, Tracee};
use crate::board::registers;
use crate::board::sys::SignalInfo;
use crate::board::task::Motion;

impl Tracee {
    /// An interrupt of ours, perhaps from an earlier run, or a job-control stop, which a debugged process ignores.
    pub(super) fn paused(&mut self, index: usize) -> io::Result<()> {
        let task = &mut self.tasks[index];
        // An interrupt overtakes a trap that has already happened. Left queued, that would arrive when its breakpoint
        // was gone, or kill the process after a detach. No instruction runs before the kernel delivers it.
        let is_trap =
            |info: SignalInfo| info.signal() == Signal::TRAP && (info.code() > 0 || is_system_call_step(&info));
        if SignalInfo::queued(task.id).any(is_trap) {
            task.restart(None)
        } else if task.has_stepped {
            self.stepped(index)
        } else {
            self.carry_on(index)
        }
    }

    fn stepped(&mut self, index: usize) -> io::Result<()> {
        if self.steps_on(index) {
            self.tasks[index].begin_step(&self.memory)?;
        } else if self.tasks[index].motion != Motion::Continue {
            self.first.get_or_insert(Stop { thread: self.tasks[index].id, reason: StopReason::Stepped });
            return Ok(());
        }
        self.carry_on(index)
    }

    pub(super) fn signalled(&mut self, index: usize, signal: Signal, observer: &mut dyn Observer) -> io::Result<()> {
        let task = &mut self.tasks[index];
        let Ok(info) = SignalInfo::of(task.id) else { return task.restart(None) };
        task.at_signal = !is_handler_entry(&info);

        let reason = match self.own_trap(index, &info) {
            Some(StopReason::Stepped) => return self.stepped(index),
            Some(reason) => reason,
            None => {
                let task = &mut self.tasks[index];
                let raised = task.raised.iter().position(|&other| other == signal).map(|at| task.raised.remove(at));
                // A step would end in the handler, so GDB has to know.
                if raised.is_some() || task.motion == Motion::Continue && self.passed_signals.contains(&signal) {
                    task.owed.push_front(signal);
                    observer.notify(Event::SignalArrives(task.id), &self.memory);
                    return self.carry_on(index);
                }
                (task.signal, task.unreported) = (Some(signal), true);
                StopReason::Signal(signal)
            }
        };
        // A hit that is not reported happens again. The kernel tells of the newest thread first, so a busy one would
        // keep the others from ever having theirs reported.
        let is_hit = matches!(reason, StopReason::SoftwareBreakpoint | StopReason::HardwareBreakpoint);
        if is_hit && self.first == self.last_hit {
            self.first = None;
        }
        self.first.get_or_insert(Stop { thread: self.tasks[index].id, reason });
        Ok(())
    }

    /// Tells the traps that we caused from the program's own signals.
    fn own_trap(&self, index: usize, info: &SignalInfo) -> Option<StopReason> {
        let task = &self.tasks[index];
        let pc = || registers::pc(task.id, self.memory.is_32_bit).ok();
        match info.code() {
            _ if info.signal() != Signal::TRAP => None,
            libc::TRAP_TRACE => Some(StopReason::Stepped),
            libc::TRAP_BRKPT if task.has_stepped => Some(StopReason::Stepped),
            libc::TRAP_BRKPT if self.memory.has_breakpoint(pc()?) => Some(StopReason::SoftwareBreakpoint),
            // It has run into another thread's step, and just carries on.
            libc::TRAP_BRKPT => {
                (task.motion == Motion::Continue && self.memory.had_step_trap(pc()?)).then_some(StopReason::Stepped)
            }
            libc::TRAP_HWBKPT => task.debug_registers.hit(pc()?, info.address()),
            _ => (matches!(task.motion, Motion::Step(_)) && (is_system_call_step(info) || is_handler_entry(info)))
                .then_some(StopReason::Stepped),
        }
    }

    /// Whether a range step has further to go.
    fn steps_on(&self, index: usize) -> bool {
        let task = &self.tasks[index];
        let Motion::Step(range) = &task.motion else { return false };
        let pc = registers::pc(task.id, self.memory.is_32_bit).ok();
        let Some(pc) = pc.filter(|pc| range.contains(&pc.0)) else { return false };
        // A step clears the exclusive monitor, so a loop on a load-exclusive would never end. GDB knows how to get
        // past one in A64, and a soft step does in A32 and T32.
        self.memory.is_32_bit || self.memory.read_number(pc, 4).unwrap_or(0) & 0x3fc0_0000 != 0x0840_0000
    }
}

/// A step over a system call ends with a signal from nobody.
fn is_system_call_step(info: &SignalInfo) -> bool {
    info.code() == libc::SI_USER && info.sender() == 0
}

/// A step that delivers a signal ends at the handler's first instruction, with a notice that is not a signal.
fn is_handler_entry(info: &SignalInfo) -> bool {
    info.signal() == Signal::TRAP && info.code() == libc::SIGTRAP
}
