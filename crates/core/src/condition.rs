//! The condition of a breakpoint, and what it may read.

use crate::{Address, Register};

/// The registers and memory that a thread has at a hit of a breakpoint. Every answer is true, or says that it is
/// unknown.
pub trait ThreadState {
    /// Returns the low 64 bits of a register, if it is known.
    fn register(&mut self, register: Register) -> Option<u64>;

    /// Fills a buffer from memory. Returns false unless all of it is known.
    fn read(&mut self, address: Address, buffer: &mut [u8]) -> bool;

    /// Whether there is certainly no memory at an address.
    fn is_unmapped(&mut self, address: Address) -> bool;
}

/// A test that decides which hits of a breakpoint are worth a stop.
pub trait Condition {
    /// Returns false only if the condition is proven false. A hit that is in any doubt is a stop.
    fn may_hold(&self, state: &mut dyn ThreadState) -> bool;
}
