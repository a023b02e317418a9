//! What a system call does to its thread and to memory.

use std::ops::Range;

use etmdb_capture::EVERYWHERE;
use etmdb_capture::system_calls::flags::{
    CLONE_CHILD_SETTID, CLONE_SETTLS, CLONE_THREAD, CLONE_VFORK, CLONE_VM, MADV_FREE, MAP_ANONYMOUS, MAP_SHARED,
    keeps_contents,
};
use etmdb_capture::system_calls::{Call, Change, Count, is_error, is_futex_wait, number, outputs};

use super::effect::{Content, EffectKind};
use super::symbolic::SymbolicMachine;
use crate::algebra::{Op, Value, Word};
use crate::evidence::Syscalls;
use crate::semantics::a64::{clobber_everything, forget_speculation_control};
use crate::semantics::{Machine, Reg};
use crate::state::Platform;

/// The page sizes that are allowed for when the platform's is not known.
const SMALLEST_PAGE: u64 = 4 << 10;
const LARGEST_PAGE: u64 = 64 << 10;

/// How much of one logged write is kept: of a mapped file, most of which is never read, and of any other.
const LONGEST_MAPPING: usize = 256 << 10;
const LONGEST_WRITE: usize = 4 << 20;

/// What is known of the kernel that a window's threads call.
#[derive(Clone, Copy)]
pub struct KernelFacts<'a> {
    pub platform: Platform,
    pub syscalls: &'a Syscalls,
    /// Whether the timeline has every thread, so that a new one does not write unseen.
    pub follows_new_threads: bool,
}

/// The system call that a machine's running thread is making.
pub struct SystemCall<'m, 'a> {
    machine: &'m mut SymbolicMachine<'a>,
    kernel: KernelFacts<'a>,
}

impl<'m, 'a> SystemCall<'m, 'a> {
    pub fn new(machine: &'m mut SymbolicMachine<'a>, kernel: KernelFacts<'a>) -> Self {
        Self { machine, kernel }
    }

    /// Forgets the outputs of a call that was made before any was recorded, if the thread's history begins with its
    /// return.
    pub fn finish_unrecorded(&mut self) {
        let (thread, before) = (self.machine.thread_id(), self.machine.time.previous());
        let calls = self.machine.environment().pending.iter().find(|calls| calls.thread == thread);
        let Some(calls) = calls.filter(|calls| calls.is_waiting(before)) else { return };
        for range in calls.outputs.clone() {
            self.machine.fill(Value::of(range.start), range.end - range.start, false);
        }
    }

    /// Applies the entry to the call, which may write its buffers at any time from here until the thread goes on.
    pub fn enter(&mut self) {
        let (first, calls) = (self.machine.get(Reg::x(0)), self.machine.get(Reg::SYSCALL_COUNT));
        self.machine.set(Reg::ORIG_X0, first);
        self.machine.set(Reg::SYSCALL_COUNT, calls.plus(1));
        self.machine.forget(Reg::x(0));
        let logged = self.logged_call();
        match self.constant(Reg::x(8)) {
            Some(number::RT_SIGRETURN) => self.machine.forget_thread(),
            Some(number::EXECVE | number::EXECVEAT) | None => {
                clobber_everything(self.machine);
                self.machine.add(EffectKind::Gap);
            }
            Some(number) => {
                self.write_memory(number, logged.as_ref(), false);
                self.start_thread(number, logged.as_ref());
                if [number::PRCTL, number::SECCOMP].contains(&number) {
                    forget_speculation_control(self.machine);
                }
            }
        }
    }

    /// Applies the return from the call.
    ///
    /// `is_restarted` says that the thread is at the same SVC again, and `has_waited` that other threads may have run.
    pub fn leave(&mut self, is_restarted: bool, has_waited: bool) {
        let logged = self.logged_call();
        match self.constant(Reg::x(8)) {
            Some(number::RT_SIGRETURN) => return,
            Some(number) if has_waited || logged.is_some() => self.write_memory(number, logged.as_ref(), true),
            None if has_waited => self.machine.clobber_memory(),
            _ => {}
        }
        if is_restarted {
            // Linux may restart it as another call.
            let next = self
                .constant(Reg::SYSCALL_COUNT)
                .and_then(|ordinal| self.kernel.syscalls.get(self.machine.thread_id(), ordinal + 1));
            for (n, value) in [(0, next.map(|call| call.arguments[0])), (8, next.map(|call| call.number))] {
                let value = value.map_or_else(|| self.machine.unknown(64), Value::of);
                self.machine.set(Reg::x(n), value);
            }
        } else if let Some(call) = logged {
            self.machine.set(Reg::x(0), Value::of(call.result));
        }
    }

    fn constant(&mut self, register: Reg) -> Option<u64> {
        let value = self.machine.get(register);
        self.machine.graph().constant(value)
    }

    /// Returns the log's entry for this call, and takes the first argument from it.
    fn logged_call(&mut self) -> Option<Call> {
        let (ordinal, number) = (self.constant(Reg::SYSCALL_COUNT)?, self.constant(Reg::x(8))?);
        let call =
            self.kernel.syscalls.get(self.machine.thread_id(), ordinal).filter(|call| call.number == number)?.clone();
        self.machine.set(Reg::ORIG_X0, Value::of(call.arguments[0]));
        Some(call)
    }

    fn arguments(&mut self) -> [Value; 6] {
        [0, 1, 2, 3, 4, 5].map(|n| self.machine.get(if n == 0 { Reg::ORIG_X0 } else { Reg::x(n) }))
    }

    /// Records what the call does to memory. What it leaves there is filled in only once it `has_returned`.
    fn write_memory(&mut self, number: u64, logged: Option<&Call>, has_returned: bool) {
        match logged {
            Some(call) => self.apply_changes(call, has_returned),
            None => self.write_by_table(number, has_returned),
        }
    }

    /// Records the changes of a logged call.
    fn apply_changes(&mut self, call: &Call, has_returned: bool) {
        const MAPPING_CALLS: [u64; 6] =
            [number::MMAP, number::MUNMAP, number::MREMAP, number::MADVISE, number::SHMAT, number::SHMDT];
        if matches!(call.number, number::MPROTECT | number::PKEY_MPROTECT) {
            self.remap(Value::of(call.arguments[0]), Value::of(call.arguments[1]));
        }
        let is_mapping = MAPPING_CALLS.contains(&call.number);
        let returned = |content| if has_returned { content } else { Content::Unknown };
        for change in &call.changes {
            match change {
                Change::Write(address, bytes) => {
                    let kept = bytes.slice(..bytes.len().min(if is_mapping { LONGEST_MAPPING } else { LONGEST_WRITE }));
                    let [middle, end] = [&kept, bytes].map(|bytes| address.saturating_add(bytes.len() as u64));
                    self.replace(*address..middle, returned(Content::Bytes(kept)), is_mapping);
                    if middle < end {
                        self.replace(middle..end, Content::Unknown, is_mapping);
                    }
                }
                Change::Zero(range) => self.replace(range.clone(), returned(Content::Zero), is_mapping),
                Change::Forget(range, _) if *range == EVERYWHERE => self.forget_memory(),
                Change::Forget(..) if has_returned && call.number == number::MUNMAP => {}
                Change::Forget(range, _) => self.replace(range.clone(), Content::Unknown, is_mapping),
                Change::Move(from, to) => {
                    self.replace(from.clone(), Content::Unknown, true);
                    self.replace(*to..to.saturating_add(from.end - from.start), Content::Unknown, true);
                }
                Change::Volatile(range, _) => {
                    if is_mapping {
                        self.replace(range.clone(), Content::Unknown, true);
                    }
                    self.make_volatile(range.clone());
                }
                // The solver doubts such memory throughout.
                Change::Stable(_) => {}
            }
        }
    }

    /// Records what a range now holds. `is_mapping` says that it may have held constants.
    fn replace(&mut self, range: Range<u64>, content: Content, is_mapping: bool) {
        let (address, length) = (Value::of(range.start), Value::of(range.end - range.start));
        // Once on each side, since a sweep may come from either.
        if is_mapping {
            self.machine.add(EffectKind::Remap { address, length });
        }
        self.machine.add(EffectKind::Fill { address, length, content });
        if is_mapping {
            self.machine.add(EffectKind::Remap { address, length });
        }
    }

    fn forget_memory(&mut self) {
        self.remap(Value::ZERO, Value::of(u64::MAX));
        self.machine.clobber_memory();
    }

    /// Records all that a call which is not in the log may do to memory.
    fn write_by_table(&mut self, number: u64, has_returned: bool) {
        let arguments = self.arguments();
        let known = arguments.map(|argument| self.machine.graph().constant(argument));
        let result = self.machine.get(Reg::x(0));
        match number {
            // A segment is volatile, and so is the word that the kernel clears.
            number::SHMAT | number::SHMDT | number::EXIT if self.kernel.platform.knows_volatile_memory => {}
            number::SHMAT => {
                self.write_buffers(number, arguments);
                // Nothing says how long the segment is.
                self.mark_volatile(result, None);
            }
            number::MMAP => {
                let is_anonymous = known[3].is_some_and(|flags| flags & MAP_ANONYMOUS != 0);
                self.replace_mapping(result, arguments[1], if is_anonymous { Content::Zero } else { Content::Unknown });
                if known[3].is_none_or(|flags| flags & MAP_SHARED != 0) {
                    self.mark_volatile(result, known[1]);
                }
            }
            number::MUNMAP if has_returned => {}
            number::MUNMAP => self.replace_mapping(arguments[0], arguments[1], Content::Unknown),
            number::MREMAP => {
                self.replace_mapping(arguments[0], arguments[1], Content::Unknown);
                self.replace_mapping(result, arguments[2], Content::Unknown);
                // A shared mapping stays so at its new place. Only of such a one does a length of zero make a copy.
                if known[1] == Some(0) || known[0].is_some_and(|old| self.machine.environment().volatile.contains(&old))
                {
                    self.mark_volatile(result, known[2]);
                }
            }
            number::MADVISE if known[2].is_some_and(keeps_contents) => {}
            number::MADVISE => {
                self.replace_mapping(arguments[0], arguments[1], Content::Unknown);
                // The kernel may then discard a page at any later time.
                if known[2].is_none_or(|advice| advice == MADV_FREE) {
                    self.mark_volatile(arguments[0], known[1]);
                }
            }
            number::IO_SUBMIT | number::IO_URING_ENTER | number::USERFAULTFD => {
                self.write_buffers(number, arguments);
                self.make_volatile(EVERYWHERE);
            }
            number::MPROTECT => self.remap(arguments[0], arguments[1]),
            number::BRK if known[0] == Some(0) => {}
            number::BRK => self.shrink_heap(arguments[0]),
            // The interpreter knows where glibc's is, whose address is often not known.
            number::RSEQ if known[0].is_none() => {}
            number::RSEQ => self.mark_volatile(arguments[0], known[1]),
            // The kernel may clear a word that is waited on, as a thread exits.
            number::FUTEX if known[1].is_some_and(is_futex_wait) => self.machine.fill(arguments[0], 4, false),
            _ => self.write_buffers(number, arguments),
        }
    }

    /// Forgets the buffers that the table of calls lists, or all memory for a call that the table lacks.
    fn write_buffers(&mut self, number: u64, arguments: [Value; 6]) {
        let known = arguments.map(|argument| self.machine.graph().constant(argument));
        let Some(outputs) = outputs(number, |index| known[index]) else {
            return self.forget_memory();
        };
        for output in outputs.into_iter().filter(|output| known[output.pointer] != Some(0)) {
            let count = match output.count {
                Count::Zero => Value::ZERO,
                Count::Argument(index) | Count::Result(index) => arguments[index],
                Count::Bits(index) => Value::of(known[index].map_or(u32::MAX, |bits| bits as u32).div_ceil(64).into()),
                Count::Behind { limit, .. } => Value::of(limit),
                Count::Pages(_) | Count::Vector(_) | Count::Message | Count::Messages(_) => {
                    return self.forget_memory();
                }
            };
            let length = self.machine.op_with(Op::Mul, count, output.unit).plus(output.header);
            self.machine.add(EffectKind::Fill {
                address: arguments[output.pointer],
                length,
                content: Content::Unknown,
            });
        }
    }

    /// Rounds a length up to whole pages, as the kernel does.
    fn round_to_pages(&mut self, length: Value, page: u64) -> Value {
        self.machine.op_with(Op::And, length.plus(page - 1), !(page - 1))
    }

    /// Records a change of mapping or protection.
    fn remap(&mut self, address: Value, length: Value) {
        let length = if length == Value::of(u64::MAX) {
            length
        } else {
            self.round_to_pages(length, self.kernel.platform.page_size.unwrap_or(LARGEST_PAGE))
        };
        self.machine.add(EffectKind::Remap { address, length });
    }

    /// Records that a range has been mapped anew or unmapped.
    fn replace_mapping(&mut self, address: Value, length: Value, content: Content) {
        let most = self.round_to_pages(length, self.kernel.platform.page_size.unwrap_or(LARGEST_PAGE));
        let least = self.round_to_pages(length, self.kernel.platform.page_size.unwrap_or(SMALLEST_PAGE));
        // Once on each side, since a sweep may come from either.
        self.remap(address, length);
        self.machine.add(EffectKind::Fill { address, length: most, content: Content::Unknown });
        self.machine.add(EffectKind::Fill { address, length: least, content });
        self.remap(address, length);
    }

    /// Forgets what a `brk` may have given back. Without the old break, that is all up to the next library.
    fn shrink_heap(&mut self, address: Value) {
        let start = self.machine.graph().constant(address);
        let next = start.and_then(|start| {
            Some(self.machine.environment().globals.iter().find(|range| range.start > start)?.start - start)
        });
        self.machine.fill(address, next.unwrap_or(u64::MAX), false);
    }

    /// Makes a range volatile, or all memory if the range is not known.
    fn mark_volatile(&mut self, address: Value, length: Option<u64>) {
        let range = self
            .machine
            .graph()
            .constant(address)
            .zip(length)
            .map(|(start, length)| start..start.saturating_add(length));
        self.make_volatile(range.unwrap_or(EVERYWHERE));
    }

    fn make_volatile(&mut self, range: Range<u64>) {
        if !range.is_empty() && !self.kernel.platform.knows_volatile_memory {
            self.machine.environment().volatile.insert(range);
        }
    }

    /// Applies a `clone` or a `clone3`, and does nothing for any other call.
    fn start_thread(&mut self, number: u64, logged: Option<&Call>) {
        if number != number::CLONE && number != number::CLONE3 {
            return;
        }
        let [flags, stack, _, tls, child_word, _] = self.arguments();
        // The flags of `clone3` are in memory.
        let flags = if number == number::CLONE { self.machine.graph().constant(flags) } else { None };
        match (flags, logged) {
            (_, Some(call)) if is_error(call.result) => {}
            (Some(flags), _) if flags & CLONE_VM == 0 => {}
            (Some(flags), Some(call)) if flags & CLONE_THREAD != 0 && self.kernel.follows_new_threads => {
                if flags & CLONE_CHILD_SETTID != 0 {
                    self.mark_volatile(child_word, Some(4));
                }
                let mut own = vec![(Reg::x(0), Value::ZERO), (Reg::SP, stack), (Reg::SYSCALL_COUNT, Value::ZERO)];
                if flags & CLONE_SETTLS != 0 {
                    own.push((Reg::TPIDR, tls));
                }
                self.machine.copy_thread(etmdb_core::ThreadId(call.result as u32), &own);
            }
            (Some(flags), _) if flags & CLONE_THREAD != 0 && self.kernel.follows_new_threads => {}
            // The parent of a `vfork` sleeps until the child has done with its memory.
            (Some(flags), _) if flags & CLONE_VFORK != 0 => self.machine.clobber_memory(),
            _ => self.make_volatile(EVERYWHERE),
        }
    }
}
