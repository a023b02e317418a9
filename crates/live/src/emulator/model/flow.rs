//! What an instruction means to a trace unit, and the fields from which that is worked out.

use etmdb_core::Address;

/// How control leaves an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// It goes on to the next instruction, and is not traced.
    Sequential,
    /// It enters the kernel.
    SupervisorCall,
    /// It traps, and so goes nowhere.
    Breakpoint,
    /// It branches to a place that its opcode gives. ISB is one too: it has an atom, as if it branched to the next
    /// instruction.
    Direct { target: Address, conditional: bool, link: bool },
    /// It branches to a place that a register or memory gives.
    Indirect { conditional: bool, link: bool },
    /// The block has a barrier that QEMU does not end it at, and so its path cannot be traced.
    Unseen,
}

/// Returns bits `high` down to `low`.
pub(super) fn bits(opcode: u32, high: u32, low: u32) -> u32 {
    opcode << (31 - high) >> (31 - high + low)
}

/// Returns the same bits as a signed number.
pub(super) fn signed_bits(opcode: u32, high: u32, low: u32) -> i64 {
    ((opcode << (31 - high)) as i32 >> (31 - high + low)).into()
}
