//! The files behind a process's private mappings, which stand in for the pages that it has not written.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use etmdb_core::Address;

use crate::file_version::{FileVersion, age};
use crate::maps::{Backing, Region};

/// The most files that are kept open. The pages of any more are copied.
const MOST_FILES: usize = 128;
/// A file that is younger than this is likely to be written again, and might even keep its time.
const SETTLED: Duration = Duration::from_secs(3);

/// An open file, as it was when it was opened.
pub struct BackingFile {
    file: File,
    version: FileVersion,
}

impl PartialEq for BackingFile {
    fn eq(&self, other: &Self) -> bool {
        self.version == other.version
    }
}

impl Eq for BackingFile {}

impl BackingFile {
    /// Fills a buffer within one page as a mapping would show it. Returns false if the file has been written since.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        if offset >= self.version.size.next_multiple_of(super::outline::PAGE as u64) {
            return false;
        }
        let length = self.version.size.saturating_sub(offset).min(buffer.len() as u64);
        let (in_file, beyond) = buffer.split_at_mut(length as usize);
        beyond.fill(0);
        self.file.read_exact_at(in_file, offset).is_ok() && self.version.is_current(&self.file)
    }
}

/// The files that some snapshot still reads.
#[derive(Default)]
pub struct BackingFiles(HashMap<FileVersion, Weak<BackingFile>>);

impl BackingFiles {
    /// Returns the file that `regions` have at `address`, and the offset there, if it can stand in for its pages.
    pub fn at(&mut self, regions: &[Region], address: Address) -> Option<(Arc<BackingFile>, u64)> {
        let region = regions.get(regions.partition_point(|region| region.range.end <= address))?;
        match &region.backing {
            Backing::File { path, inode, offset } if region.range.contains(&address) => {
                Some((self.open(path, *inode)?, offset + (address - region.range.start)))
            }
            _ => None,
        }
    }

    fn open(&mut self, path: &Path, inode: u64) -> Option<Arc<BackingFile>> {
        let metadata = path.metadata().ok().filter(|found| found.is_file() && found.ino() == inode)?;
        let version = FileVersion::of(&metadata);
        if let Some(open) = self.0.get(&version).and_then(Weak::upgrade) {
            return Some(open);
        }
        self.0.retain(|_, file| file.strong_count() > 0);
        if self.0.len() >= MOST_FILES || age(&metadata) < SETTLED {
            return None;
        }
        let file = Arc::new(BackingFile { file: File::open(path).ok()?, version });
        self.0.insert(version, Arc::downgrade(&file));
        Some(file)
    }
}
