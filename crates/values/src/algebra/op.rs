//! The operations that instructions are made of, and the numbers that they act on.

use super::flags::{Comparison, Condition};

/// A 64-bit number in the form that some machine holds it: a plain `u64`, or a symbolic value.
pub trait Word: Copy + PartialEq {
    /// The constant zero.
    const ZERO: Self;

    /// Returns a constant.
    fn of(constant: u64) -> Self;

    /// Returns the wrapping sum of the number and a constant.
    fn plus(self, constant: u64) -> Self;

    /// Returns the number if it is plainly a constant. The machine that holds it may know more.
    fn constant(self) -> Option<u64>;
}

/// An operation that has no rules of inference. It gives a result only when all its operands are known, and not always
/// then.
pub type Function = fn(u64, u64, u64) -> Option<u64>;

/// An operation on 64-bit numbers. A shift uses the low six bits of its amount.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    Add,
    Sub,
    Mul,
    And,
    Or,
    Xor,
    Lsl,
    Lsr,
    Asr,
    /// 1 if the operands are equal, and otherwise 0.
    Equal,
    /// The second operand if the first is 1, and the third if it is 0.
    Select,
    /// NZCV after comparing the first two operands.
    Flags(Comparison),
    /// 1 if the condition holds of the flags, and otherwise 0.
    Holds(Condition),
    Function(Function),
}
