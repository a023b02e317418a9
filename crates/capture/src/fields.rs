//! Kinds of field that several formats have.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytes::Bytes;

/// Returns as much of `size` bytes at `offset` as there is.
pub fn section(bytes: &Bytes, offset: u64, size: u64) -> Bytes {
    let clamp = |offset: u64| offset.min(bytes.len() as u64) as usize;
    bytes.slice(clamp(offset)..clamp(offset.saturating_add(size)))
}

/// Returns the bytes before the first NUL, or all of them if there is none.
pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Returns the path of a mapped file, without the kernel's mark on one that has been deleted.
pub fn mapped_path(name: &[u8]) -> PathBuf {
    OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name)).into()
}
