//! How the process ended, and what kind of mistake that shows.

use bytes::Buf;
use etmdb_capture::{Capture, Class};
use etmdb_core::{Address, Registers, Signal, StopReason, ThreadId};
use etmdb_decode::Exit;
use etmdb_decode::isa::{Isa, P0Options};
use etmdb_history::Cursor;
use etmdb_values::origin::InstructionProbe;

use super::model::{FatalSignal, Fault};
use crate::report::{SignalName, Summary};

impl Fault {
    /// Returns whether the last instruction went where there is no code.
    pub fn is_jump(self) -> bool {
        self != Self::BadAccess
    }
}

/// Returns the signal that this thread took, or that killed its process.
pub fn signal(capture: &Capture, thread: ThreadId) -> Option<FatalSignal> {
    let stop = capture.end?;
    let (signal, address) = match stop.reason {
        StopReason::Signal(signal) if stop.thread == thread => (signal, fault_address(capture, signal)),
        StopReason::Killed(signal) => (signal, None),
        _ => return None,
    };
    Some(FatalSignal { name: SignalName(signal).to_string(), number: signal.0, address })
}

pub fn exit_status(capture: &Capture) -> Option<u8> {
    if let StopReason::Exited(status) = capture.end?.reason { Some(status) } else { None }
}

/// Returns `si_code`, and the first word of the union in `siginfo_t`.
fn signal_details(capture: &Capture) -> Option<(i32, u64)> {
    let core = capture.core.as_ref()?;
    let info = core.signal_info.as_ref()?;
    let (offset, size) = match core.class {
        Class::Arm => (12, 4),
        Class::AArch64 => (16, 8),
    };
    Some((info.get(8..)?.try_get_i32_le().ok()?, info.get(offset..)?.try_get_uint_le(size).ok()?))
}

/// Returns whether a signal's code says that the kernel raised it for an instruction.
fn is_fault(code: i32) -> bool {
    (1..libc::SI_KERNEL).contains(&code)
}

fn fault_address(capture: &Capture, signal: Signal) -> Option<Address> {
    let (code, address) = signal_details(capture)?;
    let has_address = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE].contains(&signal.0) && is_fault(code);
    has_address.then_some(Address(address))
}

/// Returns the mistake at the end of a thread's history, if the trace shows one for certain.
pub fn fault(summary: &Summary<'_>, cursor: &mut Cursor, thread: ThreadId) -> Option<Fault> {
    let fault = apparent_fault(summary, cursor, thread)?;
    // A signal that killed the process names no thread, and any thread may have been stopped before an access.
    let mut others = summary.histories.iter().map(|(other, _)| other).filter(|&other| other != thread);
    (fault.is_jump() || others.all(|other| apparent_fault(summary, cursor, other).is_none())).then_some(fault)
}

/// Returns the mistake that the end of a thread's history suggests, whatever the other threads were doing.
fn apparent_fault(summary: &Summary<'_>, cursor: &mut Cursor, thread: ThreadId) -> Option<Fault> {
    let history = summary.histories.get(thread).filter(|history| history.instructions() > 0)?;
    let end = history.end();
    let pc = history.end_pc()?;
    let signal = signal(summary.capture, thread);
    let was_sent = signal_details(summary.capture).map(|(code, _)| !is_fault(code));
    let is_memory_fault = signal.as_ref().is_some_and(|signal| [libc::SIGSEGV, libc::SIGBUS].contains(&signal.number))
        && was_sent != Some(true);
    let has_gap = !history.lost_after().is_empty() || history.gaps_between(end - 1, end).next().is_some();
    if has_gap || summary.capture.end.is_some() && !is_memory_fault {
        return None;
    }
    let last = cursor.instruction(history, end - 1)?;
    let opcode = last.isa.fetch(&last.space, last.address)?;
    let branch = last.isa.classify(&last.space, opcode, last.address, P0Options::default());
    // A dump may lack any code at all, so there an unmapped pc proves nothing.
    let is_unmapped = last.space.mapping(pc).is_none() && summary.capture.source_threads.is_none();
    let is_wild =
        is_unmapped || pc.0 % last.isa.alignment() != 0 || signal.is_some_and(|signal| signal.address == Some(pc));
    match branch.filter(|branch| is_wild && branch.target.is_none()).map(|branch| branch.exit) {
        Some(Exit::Return) => Some(Fault::WildReturn),
        Some(_) => Some(Fault::WildJump),
        None => {
            // A core may lack the signal's details. One that `raise` sent arrives just after its system call.
            let probe = |address| {
                if last.isa != Isa::A64 {
                    return None;
                }
                Some(InstructionProbe::new(last.space.word(address)?, address, &Registers::default()))
            };
            let is_access = || {
                probe(pc).is_some_and(|probe| probe.base().is_some())
                    && probe(last.address).is_some_and(|probe| !probe.is_system_call())
            };
            (is_memory_fault && !is_wild && (was_sent.is_some() || is_access())).then_some(Fault::BadAccess)
        }
    }
}
