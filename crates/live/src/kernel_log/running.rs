//! What a process has done before its log begins, as far as `/proc` and its threads show that.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use etmdb_capture::EVERYWHERE;
use etmdb_capture::system_calls::{Backing, CallTracker, Doubt, FileContents, ProcessMemory};
use etmdb_core::ThreadId;
use etmdb_image::{AddressSpace, Module};
use serde::{Deserialize, Serialize};

use super::mapped_files::{FileMapping, MappedFiles, Sharing};
use crate::maps::{self, Pagemap, Pages, Region};

/// The size of the area of restartable sequences that glibc registers.
const RSEQ_SIZE: u64 = 32;
/// glibc keeps a thread's own data within this many bytes below its thread pointer.
const THREAD_DATA: u64 = 2304;

/// What ptrace shows of a stopped thread.
#[derive(Serialize, Deserialize)]
pub struct ThreadFacts {
    pub id: ThreadId,
    /// Its x8, which is the number of any call that it is about to restart.
    pub last_call: u64,
    pub thread_pointer: u64,
    /// Its area of restartable sequences, which may be empty. Linux says this from 5.13 on.
    pub rseq: Option<Range<u64>>,
}

/// Tells a tracker and the watcher of files what the process has mapped. `note_writable` gets the parts of files that
/// may have been written.
pub fn note_mappings(
    pid: u32,
    tracker: &mut CallTracker,
    files: &mut MappedFiles,
    mut note_writable: impl FnMut(Range<u64>),
) {
    let (text, pagemap) = (fs::read(format!("/proc/{pid}/maps")).unwrap_or_default(), Pagemap::open(pid));
    let mut heap_end = start_of_heap(pid);
    for line in text.split(|&byte| byte == b'\n') {
        let Some(region) = Region::parse(line) else { continue };
        let range = region.range.start.0..region.range.end.0;
        let is_named = |name: &str| memchr::memmem::find(line, name.as_bytes()).is_some();
        let backing = match &region.backing {
            maps::Backing::File { path, inode, .. } => file_backing(pid, &region, (path, *inode), files),
            _ if region.shared => Backing::Volatile(Doubt::Shared),
            maps::Backing::Vdso => Backing::File,
            maps::Backing::Anonymous if is_named("[vvar") => Backing::Volatile(Doubt::Clock),
            maps::Backing::Anonymous => Backing::Anonymous,
        };
        tracker.note_mapping(range.clone(), backing, region.writable);
        if is_named("[io_uring]") || is_named("[aio]") {
            tracker.note_volatile(EVERYWHERE, Doubt::Asynchronous);
        } else if backing == Backing::Anonymous && is_named("[heap]") {
            heap_end = Some(range.end);
        } else if backing != Backing::Anonymous && region.writable {
            note_writable(range);
        } else if backing == Backing::File {
            for written in pagemap.runs(region.range, Pages::Private, 1) {
                note_writable(written.start.0..written.end.0);
            }
        }
    }
    if let Some(end) = heap_end {
        tracker.note_break(end);
    }
}

/// Starts to watch the file of a mapping, and returns how far its contents can be trusted.
fn file_backing(pid: u32, region: &Region, (name, inode): (&Path, u64), files: &mut MappedFiles) -> Backing {
    let range = region.range.start.0..region.range.end.0;
    let is_device = name.starts_with("/dev") && name != Path::new("/dev/zero");
    let sharing = match (region.shared, region.writable) {
        (false, _) => Sharing::Private,
        (true, false) if !is_device && !name.to_string_lossy().starts_with("/memfd:") => Sharing::ReadOnly,
        (true, _) => Sharing::Writable,
    };
    let path = PathBuf::from(format!("/proc/{pid}/root")).join(name.strip_prefix("/").unwrap_or(name));
    if !path.metadata().is_ok_and(|file| file.ino() == inode) {
        // The file has been deleted, so only those who have it open already could write to it.
        return if region.shared || is_device { Backing::Volatile(Doubt::Shared) } else { Backing::File };
    }
    match files.map(&FileMapping { range, path: &path, offset: 0, sharing, is_code: region.executable }) {
        FileContents::Volatile(doubt) => Backing::Volatile(doubt),
        FileContents::Zero => Backing::Anonymous,
        _ if region.shared => Backing::ReadOnlySharedFile,
        _ => Backing::File,
    }
}

/// Returns where the heap starts, which is also its end while it is empty.
fn start_of_heap(pid: u32) -> Option<u64> {
    /// The index of `start_brk` among the fields after the name.
    const START_BRK: usize = 44;
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    fields.split_whitespace().nth(START_BRK)?.parse().ok().filter(|&address| address != 0)
}

/// Tells a tracker of the memory that a thread has asked the kernel to write.
pub fn note_thread(thread: &ThreadFacts, code: &AddressSpace, memory: &dyn ProcessMemory, tracker: &mut CallTracker) {
    if let Some(area) = thread.rseq.clone().or_else(|| rseq_of_glibc(thread, code, memory)) {
        tracker.note_volatile(area, Doubt::Asynchronous);
    }
    // Linux does not say which word it will clear as the thread exits. In glibc, it is the one that holds the ID.
    let start = thread.thread_pointer.saturating_sub(THREAD_DATA);
    let holds_id = |&address: &u64| {
        let mut word = [0; 4];
        memory.read(address, &mut word) == word.len() && u32::from_le_bytes(word) == thread.id.0
    };
    tracker.note_thread(thread.id, thread.last_call, (start..thread.thread_pointer).step_by(8).find(holds_id));
}

/// Returns where glibc has put a thread's area of restartable sequences, if it says.
fn rseq_of_glibc(thread: &ThreadFacts, code: &AddressSpace, memory: &dyn ProcessMemory) -> Option<Range<u64>> {
    let variable = |module: &Module| module.image.symbol_address("__rseq_offset").map(|address| module.loaded(address));
    let mut offset = [0; 8];
    memory.read(code.modules().iter().find_map(variable)?.0, &mut offset);
    let start = thread.thread_pointer.wrapping_add(u64::from_le_bytes(offset));
    (offset != [0; 8]).then_some(start..start.saturating_add(RSEQ_SIZE))
}
