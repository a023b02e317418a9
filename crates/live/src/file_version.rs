//! Tells from a file's metadata whether it has been written.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// A file's device and inode.
pub type FileIdentity = (u64, u64);

/// What tells one file, with one content, from any other. It can miss a write only while the file [`is_fresh`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileVersion {
    pub identity: FileIdentity,
    pub size: u64,
    modified: (i64, i64),
}

impl FileVersion {
    pub fn of(file: &Metadata) -> Self {
        Self { identity: (file.dev(), file.ino()), size: file.len(), modified: (file.mtime(), file.mtime_nsec()) }
    }

    /// Whether an open file still has this version.
    pub fn is_current(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|now| Self::of(&now) == *self)
    }
}

/// Returns how long ago a file was written.
pub fn age(file: &Metadata) -> Duration {
    file.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}

/// Whether the next write to a file may leave it with the same time.
pub fn is_fresh(file: &Metadata) -> bool {
    let keeps_only_seconds = file.mtime_nsec() == 0;
    age(file) < Duration::from_millis(if keeps_only_seconds { 2020 } else { 20 })
}
