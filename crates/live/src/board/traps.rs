//! Tells our own traps from the program's signals.

use etmdb_core::{Signal, StopReason, ThreadId};
use etmdb_decode::isa::Isa;

use super::execution_state::ExecutionState;
use super::memory::Memory;
use super::registers;
use super::sys::SignalInfo;
use super::task::{Motion, Task};

/// Returns the meaning of the signal that has stopped `task`, if it is a trap that we caused.
pub fn own_trap(task: &Task, info: &SignalInfo, memory: &Memory) -> Option<StopReason> {
    let pc = || registers::pc(task.id, memory.state).ok();
    match info.code() {
        _ if info.signal() != Signal::TRAP => None,
        libc::TRAP_TRACE => Some(StopReason::Stepped),
        libc::TRAP_BRKPT if task.has_soft_stepped() => Some(StopReason::Stepped),
        libc::TRAP_BRKPT if memory.has_breakpoint(pc()?) => Some(StopReason::SoftwareBreakpoint),
        // It has run into another thread's step, and just carries on.
        libc::TRAP_BRKPT => {
            (task.motion == Motion::Continue && memory.had_step_trap(pc()?)).then_some(StopReason::Stepped)
        }
        libc::TRAP_HWBKPT => task.debug_registers.hit(pc()?, info.address()),
        _ => {
            let is_stepping = matches!(task.motion, Motion::Step(_)) || task.delivering.is_some();
            (is_stepping && (is_system_call_step(info) || is_handler_entry(info))).then_some(StopReason::Stepped)
        }
    }
}

/// Whether a trap has happened that the kernel has yet to deliver to `thread`.
pub fn has_queued_trap(thread: ThreadId) -> bool {
    SignalInfo::queued(thread)
        .any(|info| info.signal() == Signal::TRAP && (info.code() > 0 || is_system_call_step(&info)))
}

/// Whether `task` is in a range step that has further to go.
pub fn range_step_goes_on(task: &Task, memory: &Memory) -> bool {
    let Motion::Step(range) = &task.motion else { return false };
    let pc = registers::pc(task.id, memory.state).ok();
    let Some(pc) = pc.filter(|pc| range.contains(&pc.0)) else { return false };
    // A step clears the exclusive monitor, so a loop on a load-exclusive would never end. The debugger knows how to get
    // past one in A64, and a soft step does in A32 and T32.
    match memory.state {
        ExecutionState::AArch64 => !Isa::A64.is_load_exclusive(memory.read_number(pc, 4).unwrap_or(0)),
        ExecutionState::AArch32 => true,
    }
}

/// Whether this is the signal from nobody with which a step over a system call ends.
fn is_system_call_step(info: &SignalInfo) -> bool {
    info.code() == libc::SI_USER && info.sender() == 0
}

/// Whether this is the notice, not a real signal, with which a step that delivers a signal ends at the handler's first
/// instruction.
pub fn is_handler_entry(info: &SignalInfo) -> bool {
    info.signal() == Signal::TRAP && info.code() == libc::SIGTRAP
}
