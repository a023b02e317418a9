//! The offsets of registers in the `rt_sigframe` that Linux pushes for a signal handler.

const REGISTERS: u64 = 128 + 176 + 8;
/// The offset of x29.
pub const FP: u64 = REGISTERS + 8 * 29;
/// The offset of x30.
pub const LR: u64 = REGISTERS + 8 * 30;
/// The offset of sp.
pub const SP: u64 = REGISTERS + 8 * 31;
/// The offset of the pc.
pub const PC: u64 = REGISTERS + 8 * 32;
