//! Follows a program's system calls, to learn which of its memory can change with no store in the trace.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use etmdb_capture::system_calls::{Return, flags, is_error, number, written_ranges};
use etmdb_capture::{EVERYWHERE, UnstableMemory};
use etmdb_core::ThreadId;
use etmdb_image::{AddressSpace, Mapping, Module};
use rangemap::RangeSet;

const PAGE: u64 = 4096;
/// Two writes that are nearer together than this may leave a file with the same time.
const FILE_TIME_TICK: Duration = Duration::from_millis(20);

/// A system call that has not returned.
struct PendingCall {
    number: u64,
    arguments: [u64; 6],
    /// Whether another thread has run since it began.
    is_overlapped: bool,
}

/// A file with private mappings. They show whatever is written to it, until the program writes to their pages.
struct MappedFile {
    /// The open file, which a new file of the same name does not replace. `None` if it cannot be watched.
    handle: Option<File>,
    /// Its size and time of modification when it was first mapped.
    stamp: (u64, i64, i64),
    /// Whether that time is in the life of the program, whose next write may leave it the same.
    is_fresh: bool,
    is_code: bool,
    /// Whether it has a writable shared mapping too. Stores through that need not change the time.
    has_alias: bool,
    ranges: RangeSet<u64>,
}

impl MappedFile {
    fn may_have_changed(&self) -> bool {
        let now = self.handle.as_ref().and_then(|handle| handle.metadata().ok());
        self.has_alias || self.is_fresh && !self.is_code || now.is_none_or(|now| stamp(&now) != self.stamp)
    }
}

fn stamp(file: &Metadata) -> (u64, i64, i64) {
    (file.len(), file.mtime(), file.mtime_nsec())
}

/// Collects the memory that can change with no store in the trace.
pub struct MemoryWatch {
    /// The unstable memory found so far, apart from what `files` and `pending` imply.
    found: UnstableMemory,
    /// The files that the program has mapped, keyed by device and inode.
    files: HashMap<(u64, u64), MappedFile>,
    pending: BTreeMap<ThreadId, PendingCall>,
    /// The word that the kernel clears after each thread has exited.
    exit_words: BTreeMap<ThreadId, u64>,
    /// The offset of the last seek, once the program has opened its own memory as a file.
    memory_offset: Option<u64>,
    /// Whether the latest mapping is shared and writable.
    is_mapping_alias: bool,
    start: SystemTime,
}

impl MemoryWatch {
    /// The most files that are kept open. Any more count as changed.
    const FILES: usize = 512;

    /// Starts to watch a program. `modules` are those that were loaded before the program's first instruction.
    pub fn new(modules: &[Module]) -> Self {
        let mut watch = Self {
            found: UnstableMemory::default(),
            files: HashMap::new(),
            pending: BTreeMap::new(),
            exit_words: BTreeMap::new(),
            memory_offset: None,
            is_mapping_alias: false,
            start: SystemTime::now(),
        };
        for module in modules {
            watch.note_file(module.range().start.0..module.range().end.0, &module.image.path, true);
        }
        watch
    }

    pub fn report(&self) -> UnstableMemory {
        let mut found = self.found.clone();
        for file in self.files.values().filter(|file| file.may_have_changed()) {
            found.volatile.extend(file.ranges.iter().cloned());
            if file.is_code {
                found.unprotected.extend(file.ranges.iter().cloned());
            }
        }
        for (&thread, call) in self.pending.iter().filter(|(_, call)| call.is_overlapped) {
            add_outputs(&mut found, thread, call, None);
        }
        found
    }

    /// Notes that `thread` has the turn.
    pub fn note_running(&mut self, thread: ThreadId) {
        for (&other, call) in &mut self.pending {
            call.is_overlapped |= other != thread;
        }
    }

    /// Notes that any constants of `code` in a range may be written.
    pub fn note_writable(&mut self, range: Range<u64>, code: &AddressSpace) {
        for Mapping { range: constants, .. } in code.mappings() {
            insert(&mut self.found.unprotected, constants.start.0.max(range.start)..constants.end.0.min(range.end));
        }
    }

    /// Notes a mapping of a file, which `path` must lead to now.
    pub fn note_file(&mut self, range: Range<u64>, path: &Path, is_code: bool) {
        let Some(metadata) = path.metadata().ok().filter(Metadata::is_file) else {
            // A device can show anything. The emulator's vDSO has no file.
            if !is_code {
                insert(&mut self.found.volatile, range);
            }
            return;
        };
        let has_room = self.files.len() < Self::FILES;
        let file = self.files.entry((metadata.dev(), metadata.ino())).or_insert_with(|| MappedFile {
            handle: if has_room || is_code { File::open(path).ok() } else { None },
            stamp: stamp(&metadata),
            is_fresh: metadata.modified().unwrap_or(UNIX_EPOCH) + FILE_TIME_TICK > self.start,
            is_code,
            has_alias: false,
            ranges: RangeSet::new(),
        });
        file.is_code |= is_code;
        file.has_alias |= self.is_mapping_alias;
        insert(&mut file.ranges, range);
    }

    pub fn note_call(&mut self, thread: ThreadId, number: u64, arguments: [u64; 6]) {
        if number != number::EXIT {
            self.pending.insert(thread, PendingCall { number, arguments, is_overlapped: false });
        } else if let Some(word) = self.exit_words.remove(&thread).filter(|&word| word != 0) {
            insert(&mut self.found.volatile, word..word.saturating_add(4));
        }
    }

    /// Notes the return of a system call. `code` has the files that are loaded.
    pub fn note_return(&mut self, thread: ThreadId, call: &Return, code: &AddressSpace) {
        let &Return { number, arguments, result, .. } = call;
        if let Some(pending) = self.pending.remove(&thread).filter(|pending| pending.is_overlapped) {
            add_outputs(&mut self.found, thread, &pending, Some(result));
        }
        if is_error(result) {
            return;
        }
        let volatile = &mut self.found.volatile;
        match number {
            number::MMAP => {
                let is_shared = arguments[3] & flags::MAP_SHARED != 0;
                self.is_mapping_alias = is_shared && arguments[2] & flags::PROT_WRITE != 0;
                if is_shared {
                    insert(volatile, pages(result, arguments[1]));
                }
            }
            number::MREMAP => {
                let files = self.files.values_mut().map(|file| &mut file.ranges);
                for ranges in files.chain([volatile]).filter(|ranges| ranges.contains(&arguments[0])) {
                    insert(ranges, pages(result, arguments[2]));
                }
            }
            // Nothing says how long the segment is.
            number::SHMAT => insert(volatile, result..u64::MAX),
            number::MADVISE if arguments[2] == flags::MADV_FREE => insert(volatile, pages(arguments[0], arguments[1])),
            number::RSEQ => insert(volatile, arguments[0]..arguments[0].saturating_add(arguments[1])),
            number::IO_SETUP | number::IO_URING_SETUP | number::USERFAULTFD | number::CLONE3 => {
                volatile.insert(EVERYWHERE)
            }
            number::SET_TID_ADDRESS => {
                self.exit_words.insert(thread, arguments[0]);
            }
            number::CLONE => self.note_clone(ThreadId(result as u32), arguments),
            _ => self.note_memory_file(call, code),
        }
    }

    fn note_clone(&mut self, child: ThreadId, [options, _, _, _, word, _]: [u64; 6]) {
        if options & flags::CLONE_THREAD != 0 {
            if options & flags::CLONE_CHILD_CLEARTID != 0 {
                self.exit_words.insert(child, word);
            }
            if options & flags::CLONE_CHILD_SETTID != 0 {
                insert(&mut self.found.volatile, word..word.saturating_add(4));
            }
        } else if options & (flags::CLONE_VM | flags::CLONE_VFORK) == flags::CLONE_VM {
            self.found.volatile.insert(EVERYWHERE);
        }
    }

    /// Follows the use of `/proc/self/mem`, through which a call that only writes to a file changes memory, whatever
    /// its protection.
    fn note_memory_file(&mut self, call: &Return, code: &AddressSpace) {
        let &Return { number, arguments, result, .. } = call;
        match (number, self.memory_offset) {
            (number::OPENAT, _) if arguments[2] & flags::O_ACCMODE != 0 => {
                let path = call.copies.iter().find(|(address, _)| address.0 == arguments[1]);
                let path = path.and_then(|(_, bytes)| bytes.split(|&byte| byte == 0).next());
                if path.is_some_and(|path| path == b"mem" || path.starts_with(b"/proc/") && path.ends_with(b"/mem")) {
                    self.memory_offset = Some(0);
                    self.found.volatile.insert(EVERYWHERE);
                }
            }
            (number::LSEEK, Some(_)) => self.memory_offset = Some(result),
            (number::PWRITE64 | number::PWRITEV, Some(_)) => {
                self.note_writable(arguments[3]..arguments[3].saturating_add(result), code);
            }
            (number::WRITE | number::WRITEV, Some(offset)) => {
                self.memory_offset = Some(offset.saturating_add(result));
                self.note_writable(offset..offset.saturating_add(result), code);
            }
            _ => {}
        }
    }
}

/// Adds what a call has written, or may yet write if it has no result.
fn add_outputs(found: &mut UnstableMemory, thread: ThreadId, call: &PendingCall, result: Option<u64>) {
    let ranges = match call.number {
        // A wait only reads its word, and what the others write is not done while they block.
        number::FUTEX if is_futex_wait(call.arguments[1]) => return,
        number::CLONE | number::CLONE3 | number::EXIT_GROUP => return,
        number::MMAP | number::MUNMAP | number::MREMAP | number::MPROTECT | number::BRK | number::RT_SIGRETURN => {
            return;
        }
        number::MADVISE => vec![pages(call.arguments[0], call.arguments[1])],
        // The time that is left is stored only for a sleep that is cut short.
        number::NANOSLEEP | number::CLOCK_NANOSLEEP if result.is_none_or(|result| result == 0) => return,
        number => written_ranges(number, call.arguments, result).unwrap_or_else(|| vec![EVERYWHERE]),
    };
    for range in ranges.into_iter().filter(|range| !range.is_empty()) {
        found.call_outputs.entry(thread).or_default().insert(range);
    }
}

/// Whether a futex operation only waits. These constants are the same on every architecture.
fn is_futex_wait(operation: u64) -> bool {
    const COMMAND: u64 = 0x7f;
    matches!((operation & COMMAND) as i32, libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET)
}

fn pages(start: u64, length: u64) -> Range<u64> {
    start..start.saturating_add(length).saturating_add(PAGE - 1) / PAGE * PAGE
}

fn insert(set: &mut RangeSet<u64>, range: Range<u64>) {
    if !range.is_empty() {
        set.insert(range);
    }
}
