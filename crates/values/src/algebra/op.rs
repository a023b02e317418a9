//! The operations that instructions are made of, and the numbers that they act on.

use super::bits::{KnownBits, ones};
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

impl Op {
    /// Returns the result for known operands. Only a [`Function`] may have none.
    #[inline]
    pub fn evaluate(self, [a, b, c]: [u64; 3]) -> Option<u64> {
        Some(match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::Lsl => a << (b & 63),
            Self::Lsr => a >> (b & 63),
            Self::Asr => (a as i64 >> (b & 63)) as u64,
            Self::Equal => (a == b).into(),
            Self::Select if a == 0 => c,
            Self::Select => b,
            Self::Flags(comparison) => comparison.evaluate(a, b),
            Self::Holds(condition) => condition.holds(a).into(),
            Self::Function(function) => function(a, b, c)?,
        })
    }

    /// Returns what partly known operands say of the result.
    #[inline]
    pub fn known_result(self, [a, b, c]: [KnownBits; 3]) -> KnownBits {
        let shift = |shifted: fn(KnownBits, u32) -> KnownBits| {
            shift_amount(b).map_or(KnownBits::UNKNOWN, |amount| shifted(a, amount))
        };
        match self {
            Self::Add => a.plus(b),
            Self::Sub => a.minus(b),
            Self::Mul => a.times(b),
            Self::And => a.and(b),
            Self::Or => a.or(b),
            Self::Xor => a.xor(b),
            Self::Lsl => shift(|a, amount| a.moved_left(amount).with(KnownBits::new(0, ones(amount)))),
            Self::Lsr => shift(|a, amount| a.moved_right(amount).with(KnownBits::at_most(u64::MAX >> amount)))
                .with(KnownBits::at_most(a.max())),
            Self::Asr => shift(|a, n| KnownBits::new((a.value as i64 >> n) as u64, (a.known as i64 >> n) as u64)),
            Self::Equal if a.differs_from(b) => KnownBits::exactly(0),
            Self::Equal => KnownBits::at_most(1),
            Self::Select => b.either(c),
            Self::Flags(comparison) => comparison.flags(a, b, comparison.result(a, b)),
            Self::Holds(condition) => condition.outcome(a),
            Self::Function(function) => {
                let result = || function(a.exact()?, b.exact()?, c.exact()?);
                result().map_or(KnownBits::UNKNOWN, KnownBits::exactly)
            }
        }
    }
}

/// Returns the amount of a shift, if its low six bits are known.
pub(super) fn shift_amount(bits: KnownBits) -> Option<u32> {
    (bits.known & 63 == 63).then_some(bits.value as u32 & 63)
}
