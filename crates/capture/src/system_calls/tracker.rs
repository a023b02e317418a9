//! Follows every system call and signal of a process, and says what each did to its memory.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_core::aarch64::{SP, x};
use etmdb_core::{Registers, ThreadId};
use rangemap::RangeSet;

use super::buffers::Buffers;
use super::call::Call;
use super::change::{Change, Doubt};
use super::comparison::{Allowance, MemoryBefore};
use super::flags::{O_ACCMODE, RSEQ_FLAG_UNREGISTER};
use super::memory::{ProcessMemory, log_contents, read_range};
use super::memory_map::{Backing, FileContents, MemoryMap};
use super::needs::NAME_BYTES;
use super::number;
use super::output::{error_number, is_error, untagged};
use super::threads::{CloneRequest, ExitWords};
use crate::delivery::Delivery;
use crate::state::LogState;
use crate::unstable::EVERYWHERE;

/// The calls that are not in the table of outputs, and that are followed in other ways.
const FOLLOWED: [u64; 11] = {
    use number::*;
    [MMAP, MUNMAP, MREMAP, MPROTECT, PKEY_MPROTECT, MADVISE, BRK, SHMAT, SHMDT, RSEQ, RT_SIGRETURN]
};

/// What differs between the kernels that a process may run on.
#[derive(Clone, Copy)]
pub struct Kernel {
    /// The size of a page, in bytes.
    pub page_size: u64,
    /// Whether it is Linux itself. There the child of a `vfork` runs in its parent's memory, and threads run during
    /// any call of another. QEMU gives the child a copy, and runs the calls that map memory alone.
    pub is_linux: bool,
}

/// How the changes of a call will be found.
enum Method {
    Table(Buffers),
    Clone(CloneRequest),
    /// Memory will be compared with this, if it could be copied.
    Comparison(Option<MemoryBefore>),
    /// They were found as it was entered.
    Found(Vec<Change>),
    /// They have been given out already.
    Done,
}

/// A call that has not returned.
struct PendingCall {
    call: Call,
    method: Method,
}

/// Turns the entries to a process's system calls and their returns into [`Call`]s.
///
/// It must be told how the process stands, and then of every call. [`Needs`](super::Needs) says what memory it reads
/// of each.
pub struct CallTracker {
    /// Whether the contents of memory are wanted. If not, memory is never compared.
    pub is_logging: bool,
    /// Whether other threads may run during the next call, with no [`Self::note_activity`].
    pub has_free_threads: bool,
    kernel: Kernel,
    counts: BTreeMap<ThreadId, u64>,
    pending: BTreeMap<ThreadId, PendingCall>,
    /// The number of the call that a `restart_syscall` of each thread would go on with.
    restartable: BTreeMap<ThreadId, u64>,
    map: MemoryMap,
    exit_words: ExitWords,
    allowance: Allowance,
}

impl CallTracker {
    /// Returns a tracker for a process that has nothing mapped. The ordinals of its calls follow these `counts`.
    pub fn new(kernel: Kernel, counts: BTreeMap<ThreadId, u64>) -> Self {
        Self {
            is_logging: false,
            has_free_threads: false,
            kernel,
            counts,
            pending: BTreeMap::new(),
            restartable: BTreeMap::new(),
            map: MemoryMap::new(kernel.page_size),
            exit_words: ExitWords::default(),
            allowance: Allowance::default(),
        }
    }

    /// Notes a mapping that the process had before its first call.
    pub fn note_mapping(&mut self, range: Range<u64>, backing: Backing, is_writable: bool) {
        self.map.insert(range, backing, is_writable, &mut Vec::new());
    }

    /// Notes memory that could change at any time already before the first call.
    pub fn note_volatile(&mut self, range: Range<u64>, doubt: Doubt) {
        self.map.make_volatile(range, doubt, &mut Vec::new());
    }

    /// Notes where the heap ended before the first call.
    pub fn note_break(&mut self, address: u64) {
        self.map.set_break(address);
    }

    /// Notes a thread that is older than the first call: the call that it may be about to restart, and the word that
    /// the kernel clears as it exits.
    pub fn note_thread(&mut self, thread: ThreadId, last_call: u64, exit_word: Option<u64>) {
        self.restartable.insert(thread, last_call);
        self.exit_words.note_call(thread, number::SET_TID_ADDRESS, [exit_word.unwrap_or(0), 0, 0, 0, 0, 0]);
    }

    /// Notes that a thread has run or has been stopped, so the calls of the others did not take effect at their SVCs.
    pub fn note_activity(&mut self, thread: ThreadId) {
        for (&other, pending) in &mut self.pending {
            pending.call.is_overlapped |= other != thread;
        }
    }

    /// Notes the entry to a call. Returns the call if it is an exit, which does not return.
    pub fn enter(
        &mut self,
        thread: ThreadId,
        number: u64,
        arguments: [u64; 6],
        memory: &dyn ProcessMemory,
    ) -> Option<Call> {
        self.note_activity(thread);
        let ordinal = self.next_ordinal(thread);
        let call = Call {
            thread,
            ordinal,
            number,
            arguments,
            is_overlapped: false,
            changes: Vec::new(),
            result: 0,
            clocks: Default::default(),
        };
        let page_size = self.kernel.page_size;
        if number != number::RESTART_SYSCALL {
            self.restartable.insert(thread, number);
        }
        let method = match number {
            number::EXIT => {
                self.restartable.remove(&thread);
                return Some(Call { changes: self.exit_words.exit(thread, memory, &mut self.map), ..call });
            }
            number::EXIT_GROUP => return Some(call),
            // Another thread may be given the same addresses before this one is seen to return.
            number::MUNMAP if self.has_free_threads && arguments[0].is_multiple_of(page_size) => {
                self.map.follow(number, arguments, 0, memory, None).map(Method::Found)
            }
            // Only sleeps and waits for a futex are restarted so, and the latter write nothing.
            number::RESTART_SYSCALL => {
                let is_sleep = |old: &&u64| matches!(**old, number::NANOSLEEP | number::CLOCK_NANOSLEEP);
                let sleep = self.restartable.get(&thread).filter(is_sleep);
                Some(Method::Table(
                    sleep.and_then(|&old| Buffers::find(old, arguments, memory, page_size)).unwrap_or_default(),
                ))
            }
            _ if FOLLOWED.contains(&number) => Some(Method::Table(Buffers::default())),
            _ => match CloneRequest::read(number, arguments, memory) {
                Some(request) if request.is_vfork() && self.kernel.is_linux => None,
                Some(request) => Some(Method::Clone(request)),
                None => Buffers::find(number, arguments, memory, page_size).map(Method::Table),
            },
        };
        let method = method.unwrap_or_else(|| Method::Comparison(self.copy_memory(memory)));
        self.pending
            .insert(thread, PendingCall { call: Call { is_overlapped: self.has_free_threads, ..call }, method });
        None
    }

    fn next_ordinal(&mut self, thread: ThreadId) -> u64 {
        let count = self.counts.entry(thread).or_default();
        *count += 1;
        *count
    }

    fn copy_memory(&mut self, memory: &dyn ProcessMemory) -> Option<MemoryBefore> {
        let can_compare = self.is_logging && !self.has_free_threads;
        if can_compare { MemoryBefore::copy(&self.map, memory, &mut self.allowance) } else { None }
    }

    /// Notes that a new thread is about to run, though the `clone` that made it has not returned. Returns that call.
    pub fn spawn(&mut self, child: ThreadId, memory: &dyn ProcessMemory) -> Option<Call> {
        let (pending, request) = self.pending.values_mut().find_map(|pending| match pending.method {
            Method::Clone(request) if request.shares_memory() => Some((pending, request)),
            _ => None,
        })?;
        pending.method = Method::Done;
        let changes = self.exit_words.start(request, child, memory, &mut self.map);
        Some(Call { changes, result: child.0.into(), ..pending.call.clone() })
    }

    /// Notes the return from a thread's call. Returns the call, unless it has been given out already.
    ///
    /// `file` is what the call has mapped, if it is an `mmap` of a file.
    pub fn leave(
        &mut self,
        thread: ThreadId,
        result: u64,
        memory: &dyn ProcessMemory,
        file: Option<FileContents>,
    ) -> Option<Call> {
        let PendingCall { mut call, method } = self.pending.remove(&thread)?;
        // No other thread has a use for what these change, but for the new one, which must find it done.
        if self.kernel.is_linux && matches!(method, Method::Found(_) | Method::Clone(_)) {
            call.is_overlapped = false;
        }
        if let Method::Found(changes) = method {
            return Some(Call { changes, result, ..call });
        }
        let Call { number, arguments, .. } = call;
        let mut changes = self.map.follow(number, arguments, result, memory, file).unwrap_or_default();
        match method {
            Method::Done | Method::Found(_) => return None,
            _ if error_number(result) == libc::ENOSYS => {}
            Method::Table(buffers) => {
                for range in buffers.written(result, memory) {
                    log_contents(memory, range, &mut changes);
                }
            }
            Method::Clone(_) if is_error(result) => {}
            Method::Clone(request) => {
                changes = self.exit_words.start(request, ThreadId(result as u32), memory, &mut self.map);
            }
            // The file has no such request.
            Method::Comparison(_) if number == number::IOCTL && error_number(result) == libc::ENOTTY => {}
            Method::Comparison(before) => {
                let found = before.filter(|_| !call.is_overlapped).and_then(|before| before.changes(memory));
                changes = found.unwrap_or_else(|| vec![Change::Forget(EVERYWHERE, Doubt::UndescribedCall)]);
            }
        }
        if !is_error(result) {
            self.exit_words.note_call(thread, number, arguments);
            self.follow_unseen_writers(&call, memory, &mut changes);
        }
        Some(Call { changes, result, ..call })
    }

    /// Adds the memory that the kernel may write with no call, now that this one has succeeded.
    fn follow_unseen_writers(&mut self, call: &Call, memory: &dyn ProcessMemory, changes: &mut Vec<Change>) {
        let [first, second, flags, ..] = call.arguments;
        let range = match call.number {
            number::RSEQ => untagged(first)..untagged(first) + u64::from(second as u32),
            number::IO_SETUP | number::IO_URING_SETUP | number::USERFAULTFD => EVERYWHERE,
            number::OPENAT if flags & O_ACCMODE != 0 && names_memory(second, memory) => EVERYWHERE,
            number::OPENAT2 if names_memory(second, memory) => EVERYWHERE,
            _ => return,
        };
        if call.number == number::RSEQ && flags & RSEQ_FLAG_UNREGISTER != 0 {
            self.map.clear_doubt(range, Doubt::Asynchronous, changes);
        } else {
            self.map.make_volatile(range, Doubt::Asynchronous, changes);
        }
    }

    /// Notes that a thread is at the first instruction of a signal handler.
    pub fn deliver(
        &mut self,
        thread: ThreadId,
        signal: i32,
        registers: Registers,
        memory: &dyn ProcessMemory,
    ) -> Delivery {
        const FRAME_RECORD: u64 = 16;
        let mut changes = Vec::new();
        // The frame ends with a frame record, to which x29 points.
        match (registers.get_u64(SP).map(untagged), registers.get_u64(x(29)).map(untagged)) {
            (Some(start), Some(record)) if start < record => {
                log_contents(memory, start..record + FRAME_RECORD, &mut changes);
            }
            _ => changes.push(Change::Forget(EVERYWHERE, Doubt::NotLogged)),
        }
        Delivery { thread, ordinal: self.next_ordinal(thread), signal, info: None, registers, changes }
    }

    /// Returns each call that has not returned, with the memory that it may write.
    pub fn calls_in_progress(&self) -> impl Iterator<Item = (&Call, RangeSet<u64>)> {
        self.pending.values().map(|PendingCall { call, method }| {
            let outputs = match method {
                Method::Table(buffers) => buffers.capacities().collect(),
                Method::Comparison(_) => [EVERYWHERE].into(),
                Method::Clone(_) | Method::Found(_) | Method::Done => RangeSet::new(),
            };
            (call, outputs)
        })
    }

    /// Returns what a replay needs to take up the log from here.
    pub fn state(&self) -> LogState {
        LogState {
            counts: self.counts.clone(),
            calls_in_progress: self.calls_in_progress().map(|(call, outputs)| (call.thread, outputs)).collect(),
            volatile: self.map.volatile().clone(),
            ..LogState::default()
        }
    }
}

/// Whether the name of a file may be `/proc/self/mem`, through which a call that only writes to a file changes memory.
fn names_memory(name: u64, memory: &dyn ProcessMemory) -> bool {
    let bytes = read_range(memory, &(untagged(name)..untagged(name) + NAME_BYTES));
    let name = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    name == b"mem" || name.starts_with(b"/proc/") && name.ends_with(b"/mem")
}
