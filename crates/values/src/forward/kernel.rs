//! Applies the kernel's work from the log: system calls, new threads and signal handlers.

use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::system_calls::flags::{CLONE_SETTLS, CLONE_THREAD};
use etmdb_capture::system_calls::{Call, Change, Doubt, is_error, number};
use etmdb_capture::{Delivery, EVERYWHERE};
use etmdb_core::aarch64::SP;
use etmdb_core::{Address, ThreadId, Watch};
use rangemap::RangeSet;

use super::epoch::Epoch;
use super::loss::{Cause, Loss, Partial};
use super::memory::{Memory, PendingOutputs, Source};
use super::partial::join;
use super::process::{Thread, Threads, written_by};
use super::registers::RegisterSet;
use super::signal_frame::SignalFrame;
use crate::algebra::{KnownBits, Word};
use crate::evidence::Evidence;
use crate::path::Moment;
use crate::semantics::Reg;

/// The replay disagrees with the trace or the log.
pub struct Diverged;

/// The kernel, as it acts on one thread at one moment.
pub struct Kernel<'a> {
    pub evidence: &'a Evidence,
    pub epoch: &'a Epoch,
    pub memory: &'a mut Memory,
    pub thread: &'a mut Thread,
    pub others: &'a mut Threads,
    pub moment: Moment,
}

impl<'a> Kernel<'a> {
    fn loss(&self, cause: Cause) -> Loss {
        Loss { moment: self.moment, cause }
    }

    pub fn logged_call(&self) -> Option<&'a Call> {
        self.evidence.syscalls.get(self.thread.id, self.thread.count)
    }

    /// Enters the system call whose SVC is at `svc`.
    pub fn enter_call(&mut self, svc: Address) -> Result<(), Diverged> {
        self.thread.set_count(self.thread.count + 1, &self.evidence.syscalls);
        let logged = self.logged_call();
        let agrees = logged.is_none_or(|call| self.learn_arguments(call));
        let number = self.thread.registers.get(Reg::x(8)).constant();
        if number == Some(number::RT_SIGRETURN) && logged.is_none_or(|call| call.result != Call::RESTARTED) {
            self.return_from_handler();
        } else {
            if let Some(number @ (number::CLONE | number::CLONE3)) = number {
                self.start_thread(number, logged, svc + 4);
            }
            self.begin_outputs(logged);
            self.thread.registers.set(Reg::ORIG_X0, self.thread.registers.get(Reg::x(0)));
            self.thread.registers.set(Reg::x(0), Partial::lost(self.loss(Cause::CallInProgress)));
            self.thread.next = None;
            self.thread.call = Some(svc);
        }
        if agrees { Ok(()) } else { Err(Diverged) }
    }

    /// Takes the number and the arguments of a call from the log. Returns whether the replay had the same.
    fn learn_arguments(&mut self, call: &Call) -> bool {
        let mut agrees = true;
        for (n, value) in (0..).zip(call.arguments).chain([(8, call.number)]) {
            // The kernel looks at the low half of the number alone.
            if n == 8 && self.thread.registers.get(Reg::x(8)).bits.value >> 32 != 0 {
                continue;
            }
            // Linux changes the number of a call that it restarts only as the thread goes on from a stop.
            let is_restart = n == 8 && value == number::RESTART_SYSCALL;
            agrees &= is_restart || !self.thread.registers.get(Reg::x(n)).bits.differs_from(KnownBits::exactly(value));
            self.thread.registers.set(Reg::x(n), Partial::of(value));
        }
        agrees
    }

    /// Applies what a call does to memory, or guards that memory if the call may do it at any time until it returns.
    fn begin_outputs(&mut self, logged: Option<&Call>) {
        let Thread { id, count, .. } = *self.thread;
        let at_end = self.epoch.last_log().filter(|log| log.counts.get(&id) == Some(&count));
        let at_end = at_end.and_then(|log| log.calls_in_progress.get(&id));
        let ranges = match (logged, at_end) {
            (Some(call), _) if !call.is_overlapped => {
                self.report(&call.changes, true);
                return self.apply(&call.changes);
            }
            (Some(call), _) => {
                self.report(&call.changes, true);
                written_by(&call.changes)
            }
            (None, Some(ranges)) => ranges.clone(),
            (None, None) => {
                let outputs = self.evidence.unstable.as_ref().map(|unstable| unstable.call_outputs.get(&id));
                outputs.map_or_else(|| [EVERYWHERE].into(), |ranges| ranges.cloned().unwrap_or_default())
            }
        };
        for range in ranges.iter() {
            self.memory.log_write(range);
        }
        let outputs = PendingOutputs { ranges: ranges.clone(), contested: RangeSet::new() };
        self.memory.change_guards(ranges, |guards| guards.pending.insert(id, outputs));
    }

    /// Returns from the call that the thread is in, if it is in one.
    pub fn leave_call(&mut self) {
        let Some(svc) = self.thread.call.take() else { return };
        let (id, logged) = (self.thread.id, self.logged_call());
        let changed = self.memory.guards().pending.get(&id).map(|own| own.ranges.clone()).unwrap_or_default();
        let pending = self.memory.change_guards(changed, |guards| guards.pending.remove(&id));
        self.thread.next = Some(svc + 4);
        let Some(call) = logged else {
            let loss = self.loss(Cause::CallNotLogged);
            self.thread.registers.set(Reg::x(0), Partial::lost(loss));
            // The snapshot says what a call may write that began before it.
            let is_older = self.epoch.log.counts.get(&id) == Some(&self.thread.count);
            let outputs = match pending {
                Some(pending) if is_older => pending.ranges,
                _ => [EVERYWHERE].into(),
            };
            for range in outputs {
                self.memory.note_access(self.moment, &range, Watch::Write, false);
                self.memory.overwrite(range, &Source::Lost(loss));
            }
            return;
        };
        let is_restarted = call.result == Call::RESTARTED;
        self.thread.registers.set(Reg::x(0), Partial::of(if is_restarted { call.arguments[0] } else { call.result }));
        self.thread.next = Some(if is_restarted { svc } else { svc + 4 });
        if let Some(PendingOutputs { ranges, mut contested }) = pending {
            // What another thread has since put where the pages were would have moved with them.
            if !contested.is_empty() && call.changes.iter().any(|change| matches!(change, Change::Move(..))) {
                contested = ranges;
            }
            self.apply(&call.changes);
            for range in contested {
                // The call's write counts at its SVC, but may have come after that of another thread.
                self.memory.note_access(self.moment, &range, Watch::Write, false);
                self.memory.overwrite(range, &Source::Lost(self.loss(Cause::CallInProgress)));
            }
        }
    }

    /// Makes ready to run the SVC at `svc` again, as the same call or as another.
    pub fn restart_call(&mut self, svc: Address) {
        let next = self.evidence.syscalls.get(self.thread.id, self.thread.count + 1);
        for (n, value) in [(0, next.map(|call| call.arguments[0])), (8, next.map(|call| call.number))] {
            let value = value.map_or(Partial::lost(self.loss(Cause::CallNotLogged)), Partial::of);
            self.thread.registers.set(Reg::x(n), value);
        }
        self.thread.next = Some(svc);
    }

    /// Returns the deliveries that the log has for the thread before its next call.
    pub fn next_deliveries(&self) -> impl Iterator<Item = &'a Delivery> + use<'a> {
        let (log, id) = (&self.evidence.syscalls, self.thread.id);
        (self.thread.count + 1..).map_while(move |ordinal| log.delivery(id, ordinal))
    }

    /// Starts the next `count` handlers, one inside the other.
    pub fn deliver(&mut self, count: usize) -> Result<(), Diverged> {
        let mut agrees = true;
        for delivery in self.next_deliveries().take(count) {
            self.report(&delivery.changes, false);
            self.apply(&delivery.changes);
            if let Some(start) = delivery.registers.get_u64(SP) {
                let mut frame = SignalFrame { memory: self.memory, start, moment: self.moment };
                // The kernel changes x0 and x8 to restart a call.
                let mut saved = (1..32).filter(|&n| n != 8);
                agrees &= saved.all(|n| !frame.general(n).bits.differs_from(self.thread.registers.get(Reg::x(n)).bits));
            }
            self.thread.enter_handler(&delivery.registers, (self.evidence, self.epoch), self.moment);
            self.thread.set_count(delivery.ordinal, &self.evidence.syscalls);
        }
        if agrees { Ok(()) } else { Err(Diverged) }
    }

    fn return_from_handler(&mut self) {
        let sp = self.thread.registers.get(Reg::SP);
        let Some(start) = sp.constant() else {
            self.thread.registers = RegisterSet::lost(sp.loss);
            self.thread.next = None;
            return;
        };
        let mut frame = SignalFrame { memory: self.memory, start, moment: self.moment };
        self.thread.keeping_ssbs(self.evidence, self.moment, |thread| {
            thread.next = frame.restore(&mut thread.registers).constant().map(Address);
        });
    }

    /// Gives the thread that a `clone` or a `clone3` starts its registers. It starts at `pc`.
    fn start_thread(&mut self, number: u64, logged: Option<&Call>, pc: Address) -> Option<()> {
        let argument = |n| self.thread.registers.get(Reg::x(n));
        let [flags, stack, tls] = if number == number::CLONE {
            [0, 1, 3].map(argument)
        } else {
            let arguments = argument(0).constant()?;
            let [flags, stack, size, tls] = [0, 40, 48, 56].map(|offset| {
                join(
                    &[0, 1, 2, 3, 4, 5, 6, 7]
                        .map(|index| self.memory.peek(arguments.wrapping_add(offset + index), self.moment)),
                )
            });
            [flags, stack.plus(size.constant()?), tls]
        };
        let flags = flags.constant()?;
        if flags & CLONE_THREAD == 0 || logged.is_some_and(|call| is_error(call.result)) {
            return None;
        }
        let id = logged.map(|call| ThreadId(call.result as u32));
        let mut child = Thread::new(id.unwrap_or(self.thread.id), self.thread.registers.clone(), Some(pc));
        child.registers.set(Reg::x(0), Partial::ZERO);
        if stack.constant() != Some(0) {
            child.registers.set(Reg::SP, stack);
        }
        if flags & CLONE_SETTLS != 0 {
            child.registers.set(Reg::TPIDR, tls);
        }
        if let Some(id) = id {
            // The log counts on from an earlier thread with the same ID.
            let earlier = self.others.named.get(&id).map(|earlier| earlier.count);
            let count = earlier.or(self.epoch.log.counts.get(&id).copied()).unwrap_or(0);
            child.set_count(count, &self.evidence.syscalls);
            self.others.named.insert(id, Arc::new(child));
        } else {
            self.others.unnamed = Some(Arc::new(child));
        }
        Some(())
    }

    /// Tells the watches of some changes. Only those that an instruction asks for are hits.
    fn report(&mut self, changes: &[Change], is_by_instruction: bool) {
        for change in changes.iter().filter(|change| !matches!(change, Change::Volatile(..) | Change::Stable(_))) {
            let is_certain = is_by_instruction && !matches!(change, Change::Forget(_, Doubt::UndescribedCall));
            for range in change.ranges() {
                self.memory.note_access(self.moment, &range, Watch::Write, is_certain);
            }
        }
    }

    fn apply(&mut self, changes: &[Change]) {
        for change in changes {
            match change.clone() {
                Change::Write(base, bytes) => {
                    self.memory
                        .overwrite(base..base.saturating_add(bytes.len() as u64), &Source::Buffer { bytes, base });
                }
                Change::Zero(range) => self.memory.overwrite(range, &Source::Zero),
                Change::Forget(range, doubt) => {
                    self.memory.overwrite(range, &Source::Lost(self.loss(Cause::Memory(doubt))))
                }
                Change::Move(from, to) => self.memory.move_pages(from, to, self.moment),
                Change::Volatile(range, _) | Change::Stable(range) if range.is_empty() => {}
                Change::Volatile(range, doubt) => {
                    let cause = Cause::Memory(doubt);
                    self.memory.log_write(&range);
                    self.memory.change_guards([range.clone()], |guards| guards.volatile.insert(range, cause));
                }
                Change::Stable(range) => self.end_volatility(range),
            }
        }
    }

    fn end_volatility(&mut self, range: Range<u64>) {
        let volatile = self.memory.guards().volatile.overlapping(&range);
        let parts: Vec<_> =
            volatile.map(|(own, &cause)| (own.start.max(range.start)..own.end.min(range.end), cause)).collect();
        for (part, cause) in parts {
            self.memory.overwrite(part, &Source::Lost(self.loss(cause)));
        }
        self.memory.change_guards([range.clone()], |guards| guards.volatile.remove(range));
    }
}
