//! How a recorder lets the process's memory be read, and the changes that say what was seen there.

use std::ops::Range;

use bytes::Bytes;

use super::change::{Change, Doubt};

/// The most bytes of one buffer that are logged.
const LONGEST_BUFFER: u64 = 256 << 20;
/// The size of the pieces in which anonymous memory is tested for zero.
const SMALLEST_PAGE: usize = 4096;

/// The memory of a process, at the entry to a system call or at its return.
pub trait ProcessMemory {
    /// Fills the start of `buffer`, and returns how many bytes could be read.
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize;

    /// Returns the parts of some private, anonymous memory that may not be zero, in order.
    fn populated(&self, range: Range<u64>) -> Vec<Range<u64>>;

    /// Returns the end of the mapping that holds `address`.
    fn mapping_end(&self, address: u64) -> Option<u64>;
}

/// Returns the `N` bytes at an address, if all can be read.
fn read_array<const N: usize>(memory: &dyn ProcessMemory, address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    (memory.read(address, &mut bytes) == N).then_some(bytes)
}

pub fn read_u32(memory: &dyn ProcessMemory, address: u64) -> Option<u32> {
    read_array(memory, address).map(u32::from_le_bytes)
}

pub fn read_u64(memory: &dyn ProcessMemory, address: u64) -> Option<u64> {
    read_array(memory, address).map(u64::from_le_bytes)
}

/// Returns as much of the start of a range as can be read and logged.
pub fn read_range(memory: &dyn ProcessMemory, range: &Range<u64>) -> Vec<u8> {
    let mut bytes = vec![0; (range.end - range.start).min(LONGEST_BUFFER) as usize];
    let length = memory.read(range.start, &mut bytes);
    bytes.truncate(length);
    bytes.shrink_to_fit();
    bytes
}

/// Adds the changes that give a range the contents that it has now.
pub fn log_contents(memory: &dyn ProcessMemory, range: Range<u64>, changes: &mut Vec<Change>) {
    let bytes = read_range(memory, &range);
    let end = range.start + bytes.len() as u64;
    if !bytes.is_empty() {
        changes.push(Change::Write(range.start, bytes.into()));
    }
    if end < range.end {
        changes.push(Change::Forget(end..range.end, Doubt::NotLogged));
    }
}

/// Does as [`log_contents`], for anonymous memory that should be zero.
///
/// That is checked, because QEMU ignores some requests to discard memory, and a heap may grow over its old contents.
pub fn log_cleared(memory: &dyn ProcessMemory, range: Range<u64>, changes: &mut Vec<Change>) {
    if range.is_empty() {
        return;
    }
    changes.push(Change::Zero(range.clone()));
    for part in memory.populated(range) {
        let bytes = read_range(memory, &part);
        for (address, page) in (part.start..).step_by(SMALLEST_PAGE).zip(bytes.chunks(SMALLEST_PAGE)) {
            if *page != [0; SMALLEST_PAGE][..page.len()] {
                changes.push(Change::Write(address, Bytes::copy_from_slice(page)));
            }
        }
        let end = part.start + bytes.len() as u64;
        if end < part.end {
            changes.push(Change::Forget(end..part.end, Doubt::NotLogged));
        }
    }
}
