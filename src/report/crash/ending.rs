//! How the process ended, and what kind of mistake that shows.

use bytes::Buf;
use etmdb_capture::Capture;
use etmdb_core::{Address, Registers, Signal, StopReason, ThreadId};
use etmdb_decode::Exit;
use etmdb_decode::isa::{Isa, P0Options};
use etmdb_values::origin::Probe;

use super::Subject;
use super::model::{FatalSignal, Fault};
use crate::report::SignalName;

impl Fault {
    pub fn is_jump(self) -> bool {
        self != Self::BadAccess
    }
}

/// The signal that this thread took, or that killed its process.
pub fn signal(capture: &Capture, thread: ThreadId) -> Option<FatalSignal> {
    let (signal, address) = match capture.end? {
        stop if stop.thread != thread && matches!(stop.reason, StopReason::Signal(_)) => return None,
        stop => match stop.reason {
            StopReason::Signal(signal) => (signal, fault_address(capture, signal)),
            StopReason::Killed(signal) => (signal, None),
            _ => return None,
        },
    };
    Some(FatalSignal { name: SignalName(signal).to_string(), number: signal.0, address })
}

pub fn exit_status(capture: &Capture) -> Option<u8> {
    if let StopReason::Exited(status) = capture.end?.reason { Some(status) } else { None }
}

/// `si_code`, and the first word of the union in `siginfo_t`.
fn signal_details(capture: &Capture) -> Option<(i32, u64)> {
    let core = capture.core.as_ref()?;
    let (info, (offset, size)) = (core.signal_info.as_ref()?, if core.is_32_bit { (12, 4) } else { (16, 8) });
    Some((info.get(8..)?.try_get_i32_le().ok()?, info.get(offset..)?.try_get_uint_le(size).ok()?))
}

/// Whether the kernel raised it for an instruction, as its code then says.
fn is_fault(code: i32) -> bool {
    (1..libc::SI_KERNEL).contains(&code)
}

fn fault_address(capture: &Capture, signal: Signal) -> Option<Address> {
    let (code, address) = signal_details(capture)?;
    let has_address = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE].contains(&signal.0) && is_fault(code);
    has_address.then_some(Address(address))
}

impl Subject<'_> {
    pub(super) fn fault(&mut self, thread: ThreadId) -> Option<Fault> {
        let fault = self.apparent_fault(thread)?;
        // A signal that killed the process names no thread, and any thread may have been stopped before an access.
        let mut others = self.histories.iter().map(|(other, _)| other).filter(|&other| other != thread);
        (fault.is_jump() || others.all(|other| self.apparent_fault(other).is_none())).then_some(fault)
    }

    fn apparent_fault(&mut self, thread: ThreadId) -> Option<Fault> {
        let history = self.history(thread)?;
        let (end, pc, signal) = (history.end(), history.end_pc()?, signal(self.capture, thread));
        let was_sent = signal_details(self.capture).map(|(code, _)| !is_fault(code));
        let is_memory_fault =
            signal.as_ref().is_some_and(|signal| [libc::SIGSEGV, libc::SIGBUS].contains(&signal.number))
                && was_sent != Some(true);
        let has_gap = !history.lost_after().is_empty() || history.gaps_between(end - 1, end).next().is_some();
        if has_gap || self.capture.end.is_some() && !is_memory_fault {
            return None;
        }
        let last = self.cursor.instruction(history, end - 1)?;
        let opcode = last.isa.fetch(&last.space, last.address)?;
        let branch = last.isa.classify(&last.space, opcode, last.address, P0Options::default());
        // A dump may lack any code at all, so there an unmapped pc proves nothing.
        let is_unmapped = last.space.mapping(pc).is_none() && self.capture.source_threads.is_none();
        let is_wild =
            is_unmapped || pc.0 % last.isa.alignment() != 0 || signal.is_some_and(|signal| signal.address == Some(pc));
        match branch.filter(|branch| is_wild && branch.target.is_none()).map(|branch| branch.exit) {
            Some(Exit::Return) => Some(Fault::WildReturn),
            Some(_) => Some(Fault::WildJump),
            None => {
                // A core may lack the signal's details. One that `raise` sent arrives just after its system call.
                let probe = |address| {
                    last.space
                        .word(address)
                        .filter(|_| last.isa == Isa::A64)
                        .map(|opcode| Probe::new(opcode, address, &Registers::default()))
                };
                let is_access = || {
                    probe(pc).is_some_and(|probe| probe.base().is_some())
                        && probe(last.address).is_some_and(|probe| !probe.is_system_call())
                };
                (is_memory_fault && !is_wild && (was_sent.is_some() || is_access())).then_some(Fault::BadAccess)
            }
        }
    }
}
