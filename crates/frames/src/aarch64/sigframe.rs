//! The offsets of registers in the `rt_sigframe` that Linux pushes for a signal handler.

const REGISTERS: u64 = 128 + 176 + 8;
pub const FP: u64 = REGISTERS + 8 * 29;
pub const LR: u64 = REGISTERS + 8 * 30;
pub const SP: u64 = REGISTERS + 8 * 31;
pub const PC: u64 = REGISTERS + 8 * 32;
