//! [`KernelLog`], which turns the events of system calls and signals into entries of the journal.

use std::collections::{BTreeMap, HashSet};
use std::mem;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_capture::system_calls::flags::{
    CLONE_THREAD, MAP_ANONYMOUS, MAP_SHARED, MREMAP_DONTUNMAP, PR_SVE_SET_VL, PROT_EXEC, PROT_WRITE,
};
use etmdb_capture::system_calls::{Backing, Call, CallTracker, Change, Doubt, FileContents, Kernel, is_error, number};
use etmdb_capture::{Clocks, Delivery, EVERYWHERE, Entry, LogState, UnstableMemory};
use etmdb_core::{Registers, Signal, ThreadId};
use etmdb_image::auxv::{AT_EXECFN, Auxv};
use etmdb_image::{AddressSpace, Module};

use super::call_memory::{CallMemory, StillMemory};
use super::clocks::{ClockWords, clock_page, read_clocks};
use super::events::{CallEntry, CallReturn};
use super::mapped_files::{FileMapping, MappedFiles, Sharing};
use super::running::{self, ThreadFacts};
use super::unstable::MemoryWatch;
use crate::maps::page_size;

/// The size of a page in the emulator.
const PAGE: u64 = 4096;
/// How many bytes of mapped files are copied to temporary files. A board may well keep those in memory.
const COPIES_IN_EMULATOR: u64 = 1 << 30;
const COPIES_ON_BOARD: u64 = 32 << 20;

/// Follows every system call of a program, and logs them while it is recorded.
pub struct KernelLog {
    kernel: Kernel,
    tracker: CallTracker,
    memory: StillMemory,
    files: MappedFiles,
    watch: MemoryWatch,
    /// What has been logged and not yet taken, oldest first.
    entries: Vec<Entry>,
    /// The memory that those take.
    bytes: u64,
    /// The threads that have had a turn.
    threads: HashSet<ThreadId>,
    /// An address in the top page of the first stack, until the tracker has been told of that.
    stack_top: Option<u64>,
    /// The ELF file that the returning call has mapped as code.
    image: Option<Bytes>,
    /// Where the process has the page with the kernel's clocks, if those can be followed.
    clock_page: Option<u64>,
    wants_snapshot: bool,
    pub has_forked: bool,
    /// Whether a thread has set the length of its SVE vectors.
    pub has_set_vector_length: bool,
}

impl KernelLog {
    /// Starts to follow a program in the emulator. `modules` are those that were loaded before its first instruction.
    pub fn of_emulated(pid: u32, modules: &[Module], auxv: Auxv<'_>) -> Self {
        let mut log = Self::new(pid, Kernel { page_size: PAGE, is_linux: false }, BTreeMap::new());
        log.stack_top = auxv.get(AT_EXECFN);
        for module in modules {
            log.note_module(module);
        }
        log
    }

    /// Starts to log a stopped process of this machine, whose `code` is loaded. The ordinals follow these `counts`.
    pub fn of_running(pid: u32, threads: &[ThreadFacts], code: &AddressSpace, counts: BTreeMap<ThreadId, u64>) -> Self {
        let mut log = Self::new(pid, Kernel { page_size: page_size(), is_linux: true }, counts);
        log.tracker.is_logging = true;
        log.clock_page = clock_page(pid);
        running::note_mappings(pid, &mut log.tracker, &mut log.files, |range| log.watch.note_writable(range, code));
        let memory = CallMemory { still: Some(&log.memory), copies: &[] };
        for thread in threads {
            running::note_thread(thread, code, &memory, &mut log.tracker);
        }
        for (range, _) in log.tracker.state().volatile {
            log.watch.note_volatile(range);
        }
        log
    }

    fn new(pid: u32, kernel: Kernel, counts: BTreeMap<ThreadId, u64>) -> Self {
        Self {
            kernel,
            tracker: CallTracker::new(kernel, counts),
            memory: StillMemory::open(pid),
            files: MappedFiles::new(if kernel.is_linux { COPIES_ON_BOARD } else { COPIES_IN_EMULATOR }),
            watch: MemoryWatch::default(),
            entries: Vec::new(),
            bytes: 0,
            threads: [ThreadId(pid)].into(),
            stack_top: None,
            image: None,
            clock_page: None,
            wants_snapshot: false,
            has_forked: false,
            has_set_vector_length: false,
        }
    }

    /// Returns the range from `start` to the end of the last page that has any of `length` bytes.
    fn pages(&self, start: u64, length: u64) -> Range<u64> {
        let page = self.kernel.page_size;
        start..start.saturating_add(length).saturating_add(page - 1) / page * page
    }

    fn note_module(&mut self, module: &Module) {
        for segment in &module.image.headers.segments {
            let start = segment.address.wrapping_add(module.bias);
            let from_file = self.pages(start / PAGE * PAGE, start % PAGE + segment.file_range.len() as u64);
            let zeros = from_file.end..self.pages(start, segment.memory_size).end;
            self.tracker.note_mapping(from_file.clone(), Backing::File, segment.writable);
            self.tracker.note_mapping(zeros, Backing::Anonymous, segment.writable);
            if !from_file.is_empty() {
                let path = &module.image.path;
                self.files.map(&FileMapping {
                    range: from_file,
                    path,
                    offset: 0,
                    sharing: Sharing::Private,
                    is_code: true,
                });
            }
        }
    }

    /// Starts or stops logging. Stopping drops what has not been taken.
    pub fn set_logging(&mut self, is_logging: bool) {
        self.tracker.is_logging = is_logging;
        if !is_logging {
            self.take();
        }
    }

    pub fn is_logging(&self) -> bool {
        self.tracker.is_logging
    }

    /// Returns the calls and deliveries that have been logged since this was last called.
    pub fn take(&mut self) -> Vec<Entry> {
        self.bytes = 0;
        mem::take(&mut self.entries)
    }

    /// Returns about how much memory those take.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether a call has made all memory unknown since this was last called.
    pub fn take_wants_snapshot(&mut self) -> bool {
        mem::take(&mut self.wants_snapshot)
    }

    pub fn state(&self) -> LogState {
        LogState {
            clocks: self.clock_page.map(|_| self.clocks(&read_clocks())).unwrap_or_default(),
            ..self.tracker.state()
        }
    }

    fn clocks(&self, words: &ClockWords) -> Clocks {
        words.iter().filter_map(|&(offset, value)| Some((self.clock_page? + offset, value))).collect()
    }

    pub fn unstable_memory(&self) -> UnstableMemory {
        self.watch.report(self.files.changed(), self.tracker.calls_in_progress())
    }

    /// Notes that any constants of `code` in a range may be written.
    pub fn note_writable(&mut self, range: Range<u64>, code: &AddressSpace) {
        self.watch.note_writable(range, code);
    }

    /// Notes the bytes of the ELF file that the returning call has mapped as code, so that they are not copied again.
    pub fn note_image(&mut self, image: Bytes) {
        self.image = Some(image);
    }

    /// Notes that `thread` has the turn. A new thread gets it before the `clone` that made it returns, and that call is
    /// returned here.
    pub fn note_turn(&mut self, thread: ThreadId, code: &AddressSpace) -> Option<Arc<Call>> {
        self.memory.thread = thread;
        if !self.threads.insert(thread) {
            return None;
        }
        let call = self.tracker.spawn(thread, &CallMemory::default())?;
        Some(self.add(call, code))
    }

    /// Notes on a board which thread is about to enter a call, and whether others may run meanwhile.
    pub fn note_caller(&mut self, thread: ThreadId, is_alone: bool) {
        self.memory.thread = thread;
        self.tracker.has_free_threads = !is_alone;
    }

    /// Notes that `thread` has stopped in the stub.
    pub fn note_stop(&mut self, thread: ThreadId) {
        self.tracker.note_activity(thread);
    }

    pub fn enter(&mut self, thread: ThreadId, entry: &CallEntry, code: &AddressSpace) {
        self.memory.base = entry.guest_base;
        // Only now is it known where in QEMU's memory to look.
        if let Some(top) = self.stack_top.take()
            && let Some(stack) = self.memory.mapping(top)
        {
            self.tracker.note_mapping(stack.start..self.pages(top, 0).end, Backing::Anonymous, true);
        }
        let memory = CallMemory { still: entry.is_waiting.then_some(&self.memory), copies: &[] };
        if let Some(exit) = self.tracker.enter(thread, entry.number, entry.arguments, &memory) {
            self.threads.remove(&thread);
            self.add(exit, code);
        }
    }

    /// Notes the return from a call. Returns the call, unless it has been returned already or was put off.
    pub fn leave(&mut self, thread: ThreadId, call: &CallReturn, code: &AddressSpace) -> Option<Arc<Call>> {
        let file = if is_error(call.result) { None } else { self.follow_files(thread, call) };
        let memory = CallMemory { still: call.is_waiting.then_some(&self.memory), copies: &call.copies };
        match self.tracker.leave(thread, call.result, &memory, file) {
            Some(whole) => {
                let clocks = call.clocks.each_ref().map(|words| self.clocks(words));
                return Some(self.add(Call { clocks, ..whole }, code));
            }
            // QEMU puts off even an exit if a signal is pending.
            None if call.result == Call::RESTARTED => {
                self.threads.insert(thread);
                self.note_restart(thread);
            }
            None => {}
        }
        None
    }

    /// Notes that the call which was logged last is to be made again, if it is this thread's.
    pub fn note_restart(&mut self, thread: ThreadId) {
        if let Some(Entry::Syscall(call)) = self.entries.last_mut()
            && call.thread == thread
        {
            Arc::make_mut(call).result = Call::RESTARTED;
        }
    }

    /// Notes what a call that has succeeded has done to mapped files. Returns what a new mapping shows.
    fn follow_files(&mut self, thread: ThreadId, call: &CallReturn) -> Option<FileContents> {
        let [address, length, third, flags, ..] = call.arguments;
        let range = self.pages(address, length);
        match call.number {
            number::MMAP => {
                self.files.unmap(self.pages(call.result, length));
                return (flags & MAP_ANONYMOUS == 0).then(|| self.map_file(thread, call));
            }
            number::MUNMAP => self.files.unmap(range),
            number::MREMAP => {
                self.files.remap(range, self.pages(call.result, third), flags & MREMAP_DONTUNMAP != 0);
            }
            number::MPROTECT | number::PKEY_MPROTECT if third & PROT_WRITE != 0 => {
                self.files.unprotect(&range);
                // A board learns which files are code only at its stops.
                for part in self.files.within(&range).filter(|_| self.kernel.is_linux) {
                    self.watch.note_unprotected(part);
                }
            }
            number::PRCTL if address == PR_SVE_SET_VL => self.has_set_vector_length = true,
            number::CLONE if address & CLONE_THREAD == 0 => {
                self.has_forked = true;
                self.files.note_fork();
            }
            _ => {}
        }
        None
    }

    fn map_file(&mut self, thread: ThreadId, call: &CallReturn) -> FileContents {
        let [_, length, protection, flags, descriptor, offset] = call.arguments;
        let sharing = match (flags & MAP_SHARED != 0, protection & PROT_WRITE != 0) {
            (false, _) => Sharing::Private,
            (true, false) => Sharing::ReadOnly,
            (true, true) => Sharing::Writable,
        };
        let path = &PathBuf::from(format!("/proc/{thread}/fd/{}", descriptor as u32));
        let is_code = protection & PROT_EXEC != 0;
        let mapping = FileMapping { range: self.pages(call.result, length), path, offset, sharing, is_code };
        let image = self.image.take();
        match self.files.map(&mapping) {
            FileContents::NotLogged if self.is_logging() => {
                self.files.contents(&mapping, image).map_or(FileContents::NotLogged, FileContents::Bytes)
            }
            contents => contents,
        }
    }

    /// Logs that a thread is at the first instruction of a handler. It must be stopped there. `info` is the
    /// `siginfo_t` of its stop before, which may have been for another signal.
    pub fn deliver(&mut self, thread: ThreadId, signal: Signal, info: Option<Vec<u8>>, registers: Registers) {
        let memory = CallMemory { still: Some(&self.memory), copies: &[] };
        let info = info.filter(|info| info.starts_with(&signal.0.to_le_bytes()));
        let delivery = Delivery { info, ..self.tracker.deliver(thread, signal.0, registers, &memory) };
        self.bytes += delivery.bytes();
        self.entries.push(Entry::Signal(Arc::new(delivery)));
    }

    fn add(&mut self, call: Call, code: &AddressSpace) -> Arc<Call> {
        let call = Arc::new(call);
        self.watch.note_call(&call, code);
        if self.is_logging() {
            self.wants_snapshot |= call.changes.contains(&Change::Forget(EVERYWHERE, Doubt::UndescribedCall));
            self.bytes += call.bytes();
            self.entries.push(Entry::Syscall(call.clone()));
        }
        call
    }
}
