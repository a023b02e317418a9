//! Watches the files that the program has mapped. Even a private mapping shows whatever is written to its file, until
//! the program writes to that page.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use etmdb_capture::EVERYWHERE;
use etmdb_capture::system_calls::{Doubt, FileContents};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use rangemap::{RangeMap, RangeSet};

use super::file_copies::FileCopies;
use crate::file_version::{FileIdentity, FileVersion, age, is_fresh};

/// The most files that are kept open. Any more count as changing.
const MOST_FILES: usize = 512;
/// A store through another process's mapping changes a file's time only once after each writeback.
const WRITEBACK_PERIOD: Duration = Duration::from_secs(60);

/// How a file is mapped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Private,
    ReadOnly,
    /// Stores go to the file, and need not change its time.
    Writable,
}

/// A new mapping of a file.
pub struct FileMapping<'a> {
    pub range: Range<u64>,
    /// A name that leads to the file now.
    pub path: &'a Path,
    pub offset: u64,
    pub sharing: Sharing,
    pub is_code: bool,
}

struct MappedFile {
    /// The open file, which a new file of the same name does not replace.
    handle: File,
    /// Its version when it was last mapped.
    version: FileVersion,
    /// What shows a write, if the file was so new that one may leave its time the same.
    watch: Option<WatchDescriptor>,
    is_code: bool,
}

/// The addresses at which a file has changed while it was mapped.
#[derive(Clone, Default)]
pub struct ChangedFiles {
    pub all: RangeSet<u64>,
    /// Those of files with code.
    pub code: RangeSet<u64>,
}

/// The files that are mapped.
pub struct MappedFiles {
    mappings: RangeMap<u64, (FileIdentity, Sharing)>,
    files: HashMap<FileIdentity, MappedFile>,
    /// The files to which a child may have inherited a writable mapping.
    inherited: HashSet<FileIdentity>,
    changed: ChangedFiles,
    writes: WriteWatch,
    copies: FileCopies<(FileVersion, i64)>,
}

impl MappedFiles {
    /// Returns an empty set, which keeps at most so many bytes of copies in temporary files.
    pub fn new(copies_limit: u64) -> Self {
        Self {
            mappings: RangeMap::new(),
            files: HashMap::new(),
            inherited: HashSet::new(),
            changed: ChangedFiles::default(),
            writes: WriteWatch::default(),
            copies: FileCopies::new(copies_limit),
        }
    }

    pub fn changed(&self) -> ChangedFiles {
        self.changed_with(&EVERYWHERE, |identity| self.has_changed(identity))
    }

    /// Returns what is known to have changed, and the mappings in `range` of the files that `has_changed` picks.
    fn changed_with(&self, range: &Range<u64>, has_changed: impl Fn(FileIdentity) -> bool) -> ChangedFiles {
        let mut changed = self.changed.clone();
        for (part, (identity, sharing)) in self.parts(range) {
            if sharing != Sharing::Writable && has_changed(identity) {
                if self.files.get(&identity).is_some_and(|file| file.is_code) {
                    changed.code.insert(part.clone());
                }
                changed.all.insert(part);
            }
        }
        changed
    }

    /// Returns the parts of a range at which files are mapped.
    pub fn within(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.parts(range).into_iter().map(|(part, _)| part)
    }

    fn parts(&self, range: &Range<u64>) -> Vec<(Range<u64>, (FileIdentity, Sharing))> {
        let overlapping = self.mappings.overlapping(range);
        let clipped = overlapping.map(|(part, file)| (part.start.max(range.start)..part.end.min(range.end), *file));
        clipped.filter(|(part, _)| !part.is_empty()).collect()
    }

    fn has_changed(&self, identity: FileIdentity) -> bool {
        self.files.get(&identity).is_some_and(|file| {
            file.watch.is_some_and(|watch| self.writes.has_seen(watch)) || !file.version.is_current(&file.handle)
        })
    }

    /// Notes that a file may have changed under all of its mappings.
    fn note_change(&mut self, identity: FileIdentity) {
        self.changed = self.changed_with(&EVERYWHERE, |other| other == identity);
    }

    /// Notes a new mapping. Returns what it shows, but with no bytes: [`Self::contents`] has those.
    pub fn map(&mut self, mapping: &FileMapping<'_>) -> FileContents {
        const ZERO_DEVICE: u64 = libc::makedev(1, 5);
        let metadata = match mapping.path.metadata() {
            Ok(metadata) if metadata.is_file() => metadata,
            Ok(device) if device.rdev() == ZERO_DEVICE && mapping.sharing == Sharing::Private => {
                return FileContents::Zero;
            }
            _ => return FileContents::Volatile(Doubt::Shared),
        };
        let identity = FileVersion::of(&metadata).identity;
        if mapping.sharing == Sharing::Writable || self.has_changed(identity) {
            self.note_change(identity);
        }
        let has_writer = is_shared_memory(mapping.path)
            || self.inherited.contains(&identity)
            || self.mappings.iter().any(|(_, file)| *file == (identity, Sharing::Writable));
        self.mappings.insert(mapping.range.clone(), (identity, mapping.sharing));
        match mapping.sharing {
            Sharing::Writable => FileContents::Volatile(Doubt::Shared),
            Sharing::ReadOnly if has_writer || may_have_writer(&metadata) => FileContents::Volatile(Doubt::Shared),
            _ if has_writer || self.watch(mapping, identity, &metadata).is_none() => {
                if mapping.is_code {
                    self.changed.code.insert(mapping.range.clone());
                }
                FileContents::Volatile(Doubt::ChangedFile)
            }
            _ => FileContents::NotLogged,
        }
    }

    /// Starts to watch a file from its present state. Returns `None` if it cannot be watched.
    fn watch(&mut self, mapping: &FileMapping<'_>, identity: FileIdentity, metadata: &Metadata) -> Option<()> {
        let old = self.files.get(&identity);
        let (old_watch, is_code) =
            (old.and_then(|old| old.watch), mapping.is_code || old.is_some_and(|old| old.is_code));
        if old.is_none() && !is_code && self.files.len() >= MOST_FILES {
            return None;
        }
        let handle = File::open(mapping.path).ok()?;
        let watch = if is_fresh(metadata) && !is_code { Some(self.writes.add(mapping.path)?) } else { None };
        if let Some(old_watch) = old_watch.filter(|&old| Some(old) != watch) {
            self.writes.remove(old_watch);
        }
        self.files.insert(identity, MappedFile { handle, version: FileVersion::of(metadata), watch, is_code });
        Some(())
    }

    /// Returns the bytes of a mapping that has just been made, up to the end of the file.
    ///
    /// `image` is the whole file, if that has been loaded as code.
    pub fn contents(&mut self, mapping: &FileMapping<'_>, image: Option<Bytes>) -> Option<Bytes> {
        let &(identity, _) = self.mappings.get(&mapping.range.start)?;
        let file = self.files.get(&identity)?;
        let metadata = file.handle.metadata().ok()?;
        let end = mapping.offset.saturating_add(mapping.range.end - mapping.range.start).min(metadata.len());
        let part = mapping.offset.min(end)..end;
        if let Some(image) = image.filter(|image| image.len() as u64 == metadata.len()) {
            return Some(image.slice(part.start as usize..part.end as usize));
        }
        // A new file may be given an old one's inode and time of modification, but not its time of change.
        let version = (FileVersion::of(&metadata), metadata.ctime() ^ metadata.ctime_nsec() << 32);
        self.copies.copy(&file.handle, (!is_fresh(&metadata)).then_some(version), part)
    }

    pub fn unmap(&mut self, range: Range<u64>) {
        let parts = self.parts(&range);
        if parts.is_empty() {
            return;
        }
        self.changed = self.changed_with(&range, |identity| self.has_changed(identity));
        self.mappings.remove(range);
        for (_, (identity, _)) in parts {
            if !self.mappings.iter().any(|(_, (other, _))| *other == identity)
                && let Some(MappedFile { watch: Some(watch), .. }) = self.files.remove(&identity)
            {
                self.writes.remove(watch);
            }
        }
    }

    /// Follows an `mremap`. The old mapping stays if `keeps_old`.
    pub fn remap(&mut self, old: Range<u64>, new: Range<u64>, keeps_old: bool) {
        let file = self.mappings.get(&old.start).copied();
        if new.start != old.start {
            self.unmap(new.clone());
        }
        if let Some(file) = file {
            self.mappings.insert(new.clone(), file);
        }
        if !keeps_old {
            self.unmap(if new.start == old.start { new.end.min(old.end)..old.end } else { old });
        }
    }

    /// Notes that a range has been made writable.
    pub fn unprotect(&mut self, range: &Range<u64>) {
        for (part, (identity, sharing)) in self.parts(range) {
            if sharing == Sharing::ReadOnly {
                self.note_change(identity);
                self.mappings.insert(part, (identity, Sharing::Writable));
            }
        }
    }

    pub fn note_fork(&mut self) {
        let writable = self.mappings.iter().filter(|(_, (_, sharing))| *sharing == Sharing::Writable);
        self.inherited.extend(writable.map(|(_, (identity, _))| *identity));
    }
}

/// Whether a descriptor's file exists to be shared. Stores to such a file need never change its time.
fn is_shared_memory(descriptor: &Path) -> bool {
    let name = descriptor.read_link().unwrap_or_default();
    ["/dev/shm/", "/memfd:"].iter().any(|start| name.to_string_lossy().starts_with(start))
}

/// Whether another process may be storing to a file through a mapping of its own.
fn may_have_writer(file: &Metadata) -> bool {
    age(file) < WRITEBACK_PERIOD && !file.permissions().readonly()
}

/// Notices writes to files. The kernel's queue is made only when it is needed, since closing one is slow.
#[derive(Default)]
struct WriteWatch {
    queue: Option<Inotify>,
    written: RefCell<HashSet<WatchDescriptor>>,
}

impl WriteWatch {
    fn add(&mut self, path: &Path) -> Option<WatchDescriptor> {
        if self.queue.is_none() {
            self.queue = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        }
        // A watch that has seen a write is gone, so the next has a new descriptor.
        self.queue.as_ref()?.add_watch(path, AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_ONESHOT).ok()
    }

    fn remove(&mut self, watch: WatchDescriptor) {
        if !self.has_seen(watch)
            && let Some(queue) = &self.queue
        {
            queue.rm_watch(watch).ok();
        }
        self.written.get_mut().remove(&watch);
    }

    fn has_seen(&self, watch: WatchDescriptor) -> bool {
        let mut written = self.written.borrow_mut();
        while let Some(Ok(events)) = self.queue.as_ref().map(Inotify::read_events) {
            let writes = events.iter().filter(|event| event.mask.contains(AddWatchFlags::IN_MODIFY));
            written.extend(writes.map(|event| event.wd));
        }
        written.contains(&watch)
    }
}
