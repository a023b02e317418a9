//! What a recorder sees at the two ends of a system call.

use serde::{Deserialize, Serialize};

use super::clocks::ClockWords;

/// The entry to a system call.
#[derive(Debug, Serialize, Deserialize)]
pub struct CallEntry {
    /// Whether the program stays there until this event has been dealt with.
    pub is_waiting: bool,
    /// The address in QEMU of the program's address zero. On a board it is zero.
    pub guest_base: u64,
    pub number: u64,
    pub arguments: [u64; 6],
}

/// The return from a system call.
#[derive(Debug, Serialize, Deserialize)]
pub struct CallReturn {
    pub number: u64,
    pub arguments: [u64; 6],
    pub result: u64,
    /// The call's buffers, by their addresses.
    pub copies: Vec<(u64, Vec<u8>)>,
    /// The clocks at its entry and at its return, on a board.
    pub clocks: [ClockWords; 2],
    /// Whether the program stays there until this event has been dealt with.
    pub is_waiting: bool,
}
