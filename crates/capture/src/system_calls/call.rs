//! What one system call really did.

use etmdb_core::ThreadId;

use super::change::Change;
use super::number;
use crate::clocks::Clocks;

/// What one call really did.
#[derive(Clone, Debug)]
pub struct Call {
    /// The thread that made it.
    pub thread: ThreadId,
    /// Its place among that thread's calls and signal deliveries, from one.
    pub ordinal: u64,
    /// The call's number.
    pub number: u64,
    /// Its arguments, as they were on entry.
    pub arguments: [u64; 6],
    /// Whether its changes may have come after instructions of other threads. If not, they came with its SVC.
    pub is_overlapped: bool,
    /// All that it did to memory, in order.
    pub changes: Vec<Change>,
    /// What it returned: zero if it ended the thread, and [`Self::RESTARTED`] if it is to be made again.
    pub result: u64,
    /// The clocks at its entry and at its return, on a board.
    pub clocks: [Clocks; 2],
}

impl Call {
    /// The result of a call after which the thread is back at the SVC, with its registers as they were. It is Linux's
    /// `ERESTARTSYS`, which no program sees.
    pub const RESTARTED: u64 = -512_i64 as u64;

    /// The largest mapping of a file whose clean pages are copied.
    pub const LARGEST_FILE_COPY: u64 = 256 << 20;

    /// The size from which a recorder keeps the bytes of a mapped file in a file too, or shares them with the code.
    pub const FILE_BACKED_FROM: usize = 64 << 10;

    /// Returns about how much memory it takes. The bytes that are in a file count for nothing.
    pub fn bytes(&self) -> u64 {
        let is_file_backed = |change: &&Change| match change {
            Change::Write(_, bytes) => self.number == number::MMAP && bytes.len() >= Self::FILE_BACKED_FROM,
            _ => false,
        };
        let clocks = self.clocks.iter().map(|clocks| size_of_val(clocks.words()) as u64).sum::<u64>();
        256 + clocks + self.changes.iter().filter(|change| !is_file_backed(change)).map(Change::bytes).sum::<u64>()
    }
}
