//! The fields of an A64 instruction, by the Arm manual's names.

use crate::algebra::ones;

/// The 32 bits of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode(pub u32);

impl Opcode {
    /// Returns bits `high` to `low`, inclusive.
    pub fn bits(self, high: u32, low: u32) -> u32 {
        self.0 >> low & ones(high - low + 1) as u32
    }

    pub fn bit(self, index: u32) -> bool {
        self.0 >> index & 1 == 1
    }

    /// Returns bits `high` to `low`, sign-extended.
    pub fn signed(self, high: u32, low: u32) -> u64 {
        i64::from((self.0 << (31 - high)) as i32 >> (31 - high + low)) as u64
    }

    /// Whether the bits under `mask` are those of `pattern`.
    pub fn is(self, mask: u32, pattern: u32) -> bool {
        self.0 & mask == pattern
    }

    /// Returns Rd, which is also Rt.
    pub fn rd(self) -> u32 {
        self.bits(4, 0)
    }

    pub fn rn(self) -> u32 {
        self.bits(9, 5)
    }

    /// Returns Ra, which is also Rt2.
    pub fn ra(self) -> u32 {
        self.bits(14, 10)
    }

    /// Returns Rm, which is also Rs.
    pub fn rm(self) -> u32 {
        self.bits(20, 16)
    }

    /// Returns the width that `sf` selects.
    pub fn width(self) -> u32 {
        if self.bit(31) { 64 } else { 32 }
    }
}
