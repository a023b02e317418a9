//! Follows the system calls of one 64-bit thread, from the stops at their two ends.

use std::ops::Range;
use std::time::Instant;

use etmdb_capture::system_calls::{Call, Needs, ProcessMemory, number};
use etmdb_core::{Address, CaughtCalls, Registers, StopReason, ThreadId, aarch64};
use nix::sys::ptrace;

use super::memory::{Memory, ReadMemory};
use super::observer::TraceeEvent;
use super::registers::{self, AArch64Registers};
use super::status::status_number;
use super::sys::{self, Regset};
use super::waits::{Deadline, EINTR, Wait};
use crate::kernel_log::{CallEntry, CallReturn, ClockWords, read_clocks};

/// The results with which Linux asks itself for a restart, from `ERESTART_RESTARTBLOCK` to `ERESTARTSYS`.
const RESTARTS: Range<u64> = -516_i64 as u64..-511_i64 as u64;
/// The one among them that becomes `EINTR` if a handler runs.
const ERESTARTNOHAND: u64 = -514_i64 as u64;
/// The most bytes of a call's outputs that are copied into its event. For more, the thread waits.
const MOST_COPIED: u64 = 16 << 10;

/// The calls that soon return, and that change what a snapshot is made of.
const RESHAPING: [u64; 13] = {
    use number::*;
    [MMAP, MUNMAP, MREMAP, MPROTECT, PKEY_MPROTECT, MADVISE, BRK, SHMAT, SHMDT, CLONE, CLONE3, RT_SIGRETURN, EXIT]
};

/// A call that a thread has entered.
pub struct EnteredCall {
    number: u64,
    arguments: [u64; 6],
    needs: Needs,
    /// The address after its SVC.
    pc: u64,
    start: Instant,
    clocks: ClockWords,
    /// Whether the kernel has been told to skip it, so that the thread will make it again after a pause or a stop.
    is_put_off: bool,
    /// Whether it is of a kind that can take long.
    pub may_wait: bool,
    /// The thread's registers, if a snapshot may be taken while it is in the call.
    pub registers: Option<Registers>,
    /// Whether it ends the program if it succeeds.
    pub is_final: bool,
}

/// A wait that we have restarted.
struct RestartedWait {
    /// The address after its SVC.
    pc: u64,
    deadline: Deadline,
}

/// The calls of one thread.
#[derive(Default)]
pub struct Calls {
    pub current: Option<EnteredCall>,
    restarted: Option<RestartedWait>,
    /// The number of the caught call that has yet to return, and the address after its SVC.
    caught: Option<(u64, u64)>,
    /// The stop that the debugger is owed for a caught call, once the thread is outside the kernel.
    catch: Option<StopReason>,
}

/// A thread at one end of a call.
pub struct CallStop<'a> {
    pub process: ThreadId,
    pub thread: ThreadId,
    pub memory: &'a Memory,
    /// Whether the process has no other thread.
    pub is_alone: bool,
    /// Whether it has been interrupted for a pause, which a call that it enters would take for a signal.
    pub is_interrupted: bool,
    pub caught: &'a CaughtCalls,
}

impl Calls {
    /// Notes a stop at either end of a call, and returns its event. A call that began unseen has none.
    pub fn note_stop(&mut self, stop: &CallStop<'_>) -> nix::Result<Option<TraceeEvent>> {
        let registers = AArch64Registers::read(stop.thread)?;
        // For the time of the stop, Linux puts zero in x7 on the way in, and one on the way out.
        if registers.x[7] == 0 {
            return self.enter(stop, &registers).map(Some);
        }
        let Some(call) = self.current.take() else { return Ok(None) };
        let result = self.settle_result(stop, &call, registers)?;
        if result != Call::RESTARTED
            && let Some((number, _)) = self.caught.take()
            && stop.caught.contains(number)
        {
            self.catch = Some(StopReason::CallReturned(number));
        }
        Ok(Some(TraceeEvent::CallReturned(stop.thread, call.returning(result, stop.memory))))
    }

    /// Returns the stop for a caught call that has just returned, or has been put off so that its entry can be shown.
    pub fn take_catch(&mut self) -> Option<StopReason> {
        if self.current.is_none() { self.catch.take() } else { None }
    }

    /// Returns the event for a `clone` that has made a thread, which may run before the call returns.
    pub fn note_birth(&mut self, parent: ThreadId, child: ThreadId, memory: &Memory) -> Option<TraceeEvent> {
        Some(TraceeEvent::CallReturned(parent, self.current.as_ref()?.returning(child.0.into(), memory)))
    }

    /// Notes that a signal handler has started, and so has ended any wait.
    pub fn note_handler(&mut self) {
        self.restarted = None;
        self.caught = None;
    }

    /// Returns when the thread must be interrupted, because it is in a wait whose time will be up.
    pub fn deadline(&self) -> Option<Instant> {
        self.restarted.as_ref().filter(|_| self.current.is_some()).map(|wait| wait.deadline.time)
    }

    fn enter(&mut self, stop: &CallStop<'_>, registers: &AArch64Registers) -> nix::Result<TraceeEvent> {
        let (number, arguments, pc) = (registers.call_number(), registers.arguments(), registers.pc);
        self.restarted.take_if(|wait| wait.pc != pc);
        self.caught.take_if(|(_, own)| *own != pc);
        let is_newly_caught = self.caught.is_none() && stop.caught.contains(number);
        let ends_program = matches!(number, number::EXIT_GROUP | number::EXECVE | number::EXECVEAT)
            || number == number::EXIT && stop.is_alone;
        let may_wait = !ends_program && !RESHAPING.contains(&number);
        // A filter of the program's might kill it for the call that stands in for a skipped one.
        let is_put_off = (is_newly_caught || stop.is_interrupted && may_wait)
            && status_number(stop.thread, "Seccomp").unwrap_or(0) == 0;
        let is_final = ends_program && !is_put_off;
        if is_newly_caught {
            self.caught = Some((number, pc));
            self.catch = is_put_off.then_some(StopReason::CallEntered(number));
        }
        if is_put_off {
            sys::write_regset(stop.thread, Regset::SystemCall, &(-1_i32).to_ne_bytes())?;
        }
        let is_saved = is_final || may_wait && !stop.is_alone && !stop.is_interrupted;
        let mut saved = if is_saved { registers::read(stop.thread, stop.memory.state).ok() } else { None };
        if let Some(saved) = &mut saved {
            saved.forget(aarch64::x(7));
        }
        let needs = Needs::of(number, arguments);
        let is_waiting = needs.stops_at_entry || number == number::CLONE;
        let (start, clocks) = (Instant::now(), read_clocks());
        self.current = Some(EnteredCall {
            number,
            arguments,
            needs,
            pc,
            start,
            clocks,
            is_put_off,
            may_wait,
            registers: saved,
            is_final,
        });
        let entry = CallEntry { is_waiting, guest_base: 0, number, arguments };
        Ok(TraceeEvent::CallEntered { thread: stop.thread, is_alone: stop.is_alone, entry })
    }

    /// Returns the result to log for a call that is returning, once that is what the program would have had unwatched.
    fn settle_result(
        &mut self,
        stop: &CallStop<'_>,
        call: &EnteredCall,
        mut registers: AArch64Registers,
    ) -> nix::Result<u64> {
        let result = registers.x[0];
        if call.is_put_off {
            registers.pc = call.pc - 4;
            registers.x[0] = call.arguments[0];
            registers.write(stop.thread)?;
            return Ok(Call::RESTARTED);
        }
        let earlier = self.restarted.take().map(|wait| wait.deadline);
        let wait = Wait::of(call.number).filter(|_| result == EINTR);
        let Some(wait) = wait else {
            return Ok(match result {
                _ if call.number == number::RT_SIGRETURN => 0,
                _ if RESTARTS.contains(&result) => Call::RESTARTED,
                _ => result,
            });
        };
        let deadline = earlier.or_else(|| wait.deadline(call.start, call.arguments, stop.process, stop.memory));
        if let Some(deadline) = deadline.filter(|deadline| deadline.time <= Instant::now()) {
            registers.x[0] = deadline.result;
            registers.write(stop.thread)?;
            return Ok(deadline.result);
        }
        self.restarted = deadline.map(|deadline| RestartedWait { pc: call.pc, deadline });
        registers.x[0] = ERESTARTNOHAND;
        registers.write(stop.thread)?;
        // Linux looks at that result only on its way to a signal or a stop.
        ptrace::interrupt(sys::pid(stop.thread))?;
        Ok(Call::RESTARTED)
    }
}

impl EnteredCall {
    /// Describes its return, with a copy of its outputs if the thread then need not wait for the log.
    fn returning(&self, result: u64, memory: &Memory) -> CallReturn {
        let Self { number, arguments, .. } = *self;
        let outputs = self.needs.filled((number, arguments), result, &Outputs(memory));
        let size = outputs.iter().fold(0_u64, |sum, range| sum.saturating_add(range.end - range.start));
        let is_waiting = self.needs.stops_at_return || number == number::CLONE || size > MOST_COPIED;
        let copy = |range: Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let length = memory.read(Address(range.start), &mut bytes);
            bytes.truncate(length);
            (range.start, bytes)
        };
        let copies = if is_waiting { Vec::new() } else { outputs.into_iter().map(copy).collect() };
        CallReturn { number, arguments, result, copies, clocks: [self.clocks.clone(), read_clocks()], is_waiting }
    }
}

/// The process's memory, as far as it takes to find the buffers that a call has filled.
struct Outputs<'a>(&'a Memory);

impl ProcessMemory for Outputs<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.0.read(Address(address), buffer)
    }

    fn populated(&self, range: Range<u64>) -> Vec<Range<u64>> {
        vec![range]
    }

    fn mapping_end(&self, _: u64) -> Option<u64> {
        None
    }
}
