//! Copies of the parts of files that the program maps. The files themselves may be rewritten or cut short later.

use std::collections::HashMap;
use std::fs::File;
use std::hash::Hash;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use etmdb_capture::system_calls::Call;
use memmap2::Mmap;

/// How many copies are kept for a program that maps the same part again.
const CACHED: usize = 64;

/// Makes the copies. A large one is a temporary file, so that it takes none of our memory.
///
/// `Version` names a file with particular contents.
pub struct FileCopies<Version> {
    cache: HashMap<(Version, Range<u64>), Bytes>,
    /// How many bytes the temporary files hold.
    total: Arc<AtomicU64>,
    /// How many they may hold.
    limit: u64,
}

impl<Version: Eq + Hash> FileCopies<Version> {
    pub fn new(limit: u64) -> Self {
        Self { cache: HashMap::new(), total: Arc::default(), limit }
    }

    /// Returns a part of a file, unless it is too large or cannot be copied.
    pub fn copy(&mut self, mut file: &File, version: Option<Version>, part: Range<u64>) -> Option<Bytes> {
        let length = part.end - part.start;
        file.seek(SeekFrom::Start(part.start)).ok()?;
        if length < Call::FILE_BACKED_FROM as u64 {
            let mut bytes = vec![0; length as usize];
            return file.read_exact(&mut bytes).ok().map(|()| bytes.into());
        }
        let key = version.map(|version| (version, part));
        if let Some(bytes) = key.as_ref().and_then(|key| self.cache.get(key)) {
            return Some(bytes.clone());
        }
        if self.cache.len() >= CACHED || !self.has_room(length) {
            self.cache.clear();
        }
        if length > Call::LARGEST_FILE_COPY || !self.has_room(length) {
            return None;
        }
        let bytes = self.copy_to_file(file, length).ok()?;
        self.cache.extend(key.map(|key| (key, bytes.clone())));
        Some(bytes)
    }

    fn has_room(&self, length: u64) -> bool {
        length <= self.limit.saturating_sub(self.total.load(Ordering::Relaxed))
    }

    #[allow(unsafe_code)]
    fn copy_to_file(&self, file: &File, length: u64) -> io::Result<Bytes> {
        let mut copy = tempfile::tempfile()?;
        if io::copy(&mut file.take(length), &mut copy)? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // SAFETY: the file has no name, and is closed here, so nothing can change it.
        let map = unsafe { Mmap::map(&copy)? };
        self.total.fetch_add(length, Ordering::Relaxed);
        Ok(Bytes::from_owner(CountedMap { map, total: self.total.clone() }))
    }
}

/// A mapping that counts towards a total until it is dropped.
struct CountedMap {
    map: Mmap,
    total: Arc<AtomicU64>,
}

impl AsRef<[u8]> for CountedMap {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

impl Drop for CountedMap {
    fn drop(&mut self) {
        self.total.fetch_sub(self.map.len() as u64, Ordering::Relaxed);
    }
}
