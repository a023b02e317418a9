//! The start of a signal handler.

use etmdb_core::{Registers, ThreadId};

use crate::system_calls::Change;

/// What the kernel did to a thread to start a signal handler.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// The thread that took the signal.
    pub thread: ThreadId,
    /// Its place among that thread's system calls and deliveries, from one.
    pub ordinal: u64,
    /// The signal's number.
    pub signal: i32,
    /// The registers at the handler's first instruction.
    pub registers: Registers,
    /// The signal frame, which starts at the handler's stack pointer.
    pub changes: Vec<Change>,
}

impl Delivery {
    /// Returns about how much memory it takes.
    pub fn bytes(&self) -> u64 {
        const REGISTERS: u64 = 2048;
        REGISTERS + self.changes.iter().map(Change::bytes).sum::<u64>()
    }
}
