//! The rules of an unwind table at one instruction.

/// Where a function keeps its caller's value of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saved {
    /// The value is still in the register.
    InPlace,
    /// The value is in memory, at this offset from the CFA.
    At(i64),
    /// The value is in the register with this DWARF number.
    InRegister(u16),
    /// The value is kept nowhere. For the return address, this marks the outermost frame.
    Lost,
    /// The value is somewhere that we do not follow.
    Elsewhere,
}

/// The rules in force at one instruction. The CFA is the caller's stack pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnwindRow {
    /// A DWARF register number and an offset, or `None` for an expression.
    pub cfa: Option<(u16, i64)>,
    /// Where the caller's `x29` is.
    pub frame_pointer: Saved,
    /// Where the return address is.
    pub return_address: Saved,
    /// Whether the return address has an authentication code.
    pub is_signed: bool,
}

/// The rules of an AArch32 frame. The CFA is the caller's stack pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArmRow {
    /// The CFA, as a register and an offset from it.
    pub cfa: (u16, i64),
    /// Where the caller's `r0` to `r15` are.
    pub saved: [Saved; 16],
}
