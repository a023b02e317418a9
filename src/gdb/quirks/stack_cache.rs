//! Tells the reads of GDB's unwinder from reads of data.
//!
//! The unwinder needs the slots as each function saved them, and the user needs what was really there. GDB reads a
//! saved register through its stack cache: it asks for a whole line, and if that fails, for the slot alone. So a line
//! is refused unless its true bytes suit the unwinder too, and only the read that follows a refusal gets a slot as it
//! was saved. `x`, pointers, watchpoints and Python do not use that cache.

use std::ops::Range;

use etmdb_core::{Address, ThreadId};
use etmdb_history::Position;

use crate::gdb::unwinder::{Frames, GdbView, SlotKind};

const LINE: u64 = 64;

/// Who a read of memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reader {
    /// The stack cache, which is filling a line.
    Line,
    /// The unwinder or a local variable, after its line was refused.
    Retry,
    /// The user, through a client that has the cache.
    Data,
    /// A client with no such cache, such as LLDB, whose unwinder reads as its user does.
    Uncached,
}

/// What has been seen of one client's stack cache.
#[derive(Default)]
pub struct StackCache {
    is_in_use: bool,
    /// The line that the last read asked for in vain.
    refused: Option<Range<Address>>,
}

impl StackCache {
    /// Fills the start of a buffer with what the client may be given at a place, and returns how many bytes that was.
    pub fn read_past(
        &mut self,
        view: &mut GdbView<'_>,
        place: (ThreadId, Position),
        address: Address,
        buffer: &mut [u8],
    ) -> usize {
        let reader = self.reader(address, buffer.len());
        let mut bytes = view.memory(place, address, buffer.len());
        if let Some(frames) = view.frames_at(place, address..address + buffer.len() as u64) {
            suit_unwinder(&mut bytes, address, reader, frames);
        }
        let length = bytes.iter().take_while(|byte| byte.is_some()).count();
        if reader == Reader::Line && length < buffer.len() {
            self.refused = Some(address..address + LINE);
            return 0;
        }
        for (out, byte) in buffer.iter_mut().zip(bytes.into_iter().flatten()) {
            *out = byte;
        }
        length
    }

    /// Returns who a read is for. It must be called for every read in the past, in order.
    fn reader(&mut self, address: Address, length: usize) -> Reader {
        let refused = self.refused.take();
        if address.0.is_multiple_of(LINE) && length as u64 == LINE {
            self.is_in_use = true;
            Reader::Line
        } else if refused.is_some_and(|line| line.contains(&address)) {
            Reader::Retry
        } else if self.is_in_use {
            Reader::Data
        } else {
            Reader::Uncached
        }
    }
}

/// Puts in the slots that an unwinder needs, where that cannot pass them off as data, and takes out what would mislead
/// it.
fn suit_unwinder(bytes: &mut [Option<u8>], address: Address, reader: Reader, frames: &Frames) {
    let is_one_slot = frames.is_slot(address..address + bytes.len() as u64);
    for (offset, byte) in (0..).zip(bytes) {
        let at = address + offset;
        *byte = match (frames.slot_byte(at), reader) {
            (Some((SlotKind::Fixed, saved)), _) => Some(saved),
            (Some((_, saved)), Reader::Line) => byte.filter(|&real| real == saved),
            (Some((_, saved)), Reader::Retry) if is_one_slot => Some(saved),
            (Some((SlotKind::Checked, saved)), Reader::Uncached) => byte.or(Some(saved)),
            (None, Reader::Line | Reader::Retry | Reader::Uncached) if frames.misread.contains(&at) => None,
            _ => *byte,
        };
    }
}
