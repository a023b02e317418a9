//! Files as shared, immutable bytes.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use bytes::Bytes;

/// Smaller files are copied. A program that is rebuilt in place then cannot change the past.
const MAP_FROM: u64 = 16 << 20;

/// The contents of a regular file, mapped if it is large.
pub fn map_file(path: &Path) -> io::Result<Bytes> {
    // Checked before opening, because opening a pipe blocks and a device has no end.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    map_open_file(&File::open(path)?)
}

#[allow(unsafe_code)]
pub fn map_open_file(mut file: &File) -> io::Result<Bytes> {
    let length = file.metadata()?.len();
    if length < MAP_FROM {
        let mut bytes = Vec::with_capacity(length as usize);
        file.rewind()?;
        // Some files in /proc claim to be empty, and then block or have no end.
        file.take(length).read_to_end(&mut bytes)?;
        return Ok(bytes.into());
    }
    // SAFETY: the mapping is read-only. Like any debugger, we rely on nobody rewriting the file while it is in use.
    Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(file)? }))
}
