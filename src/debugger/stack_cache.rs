//! Tells the reads of GDB's unwinder from reads of data.
//!
//! The unwinder needs the slots as each function saved them, and the user needs what was really there. GDB reads a saved
//! register through its stack cache: it asks for a whole line, and if that fails, for the slot alone. So a line is refused
//! unless its true bytes suit the unwinder too, and only the read that follows a refusal gets a slot as it was saved.
//! `x`, pointers, watchpoints and Python do not use that cache.

use std::ops::Range;

use etmdb_core::Address;

const LINE: u64 = 64;

/// Who a read of memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    /// The stack cache, which is filling a line.
    Line,
    /// The unwinder or a local variable, after its line was refused.
    Retry,
    Data,
    /// A client with no such cache, such as LLDB, whose unwinder reads as its user does.
    Uncached,
}

#[derive(Default)]
pub struct StackCache {
    is_in_use: bool,
    /// The line that the last read asked for in vain.
    refused: Option<Range<Address>>,
}

impl StackCache {
    /// Must be called for every read, in order.
    pub fn reader(&mut self, address: Address, length: usize) -> Reader {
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

    pub fn note_refusal(&mut self, line: Address) {
        self.refused = Some(line..line + LINE);
    }
}
