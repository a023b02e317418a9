//! The start of a signal handler.

use etmdb_core::{Address, Register, Registers, ThreadId, aarch64};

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
    /// Its `siginfo_t`, if the recorder could read that.
    pub info: Option<Vec<u8>>,
    /// The registers at the handler's first instruction.
    pub registers: Registers,
    /// The signal frame, which starts at the handler's stack pointer.
    pub changes: Vec<Change>,
}

impl Delivery {
    /// The size of a `siginfo_t`, with which a frame starts.
    pub const INFO_SIZE: usize = 128;
    /// The offset in a frame of x0 to x30, sp and the pc, in that order.
    pub const SAVED_REGISTERS: u64 = 312;

    /// Returns the address of the handler.
    pub fn handler(&self) -> Option<Address> {
        self.registers.get_u64(aarch64::PC).map(Address)
    }

    /// Returns the value that a general register, sp or the pc had when the signal came.
    pub fn interrupted(&self, register: Register) -> Option<u64> {
        let offset = Self::SAVED_REGISTERS + 8 * u64::from(register.0);
        let bytes = self.frame_from(offset).filter(|_| register <= aarch64::PC)?;
        Some(u64::from_le_bytes(*bytes.first_chunk()?))
    }

    /// Returns the signal's `siginfo_t`. The frame has that only if the handler asked for it.
    pub fn signal_info(&self) -> Option<&[u8]> {
        let in_frame = || {
            let [start, second, third] =
                [aarch64::SP, aarch64::x(1), aarch64::x(2)].map(|register| self.registers.get_u64(register));
            let is_passed = second == start && third? == start?.wrapping_add(Self::INFO_SIZE as u64);
            let info = self.frame_from(0).filter(|_| is_passed)?.get(..Self::INFO_SIZE)?;
            info.starts_with(&self.signal.to_le_bytes()).then_some(info)
        };
        self.info.as_deref().or_else(in_frame)
    }

    /// Returns the logged bytes of the frame, from an offset on.
    fn frame_from(&self, offset: u64) -> Option<&[u8]> {
        let address = self.registers.get_u64(aarch64::SP)?.wrapping_add(offset);
        self.changes.iter().find_map(|change| {
            let Change::Write(start, bytes) = change else { return None };
            bytes.get(usize::try_from(address.checked_sub(*start)?).ok()?..).filter(|rest| !rest.is_empty())
        })
    }

    /// Returns about how much memory it takes.
    pub fn bytes(&self) -> u64 {
        const REGISTERS: u64 = 2048;
        REGISTERS + self.changes.iter().map(Change::bytes).sum::<u64>()
    }
}
