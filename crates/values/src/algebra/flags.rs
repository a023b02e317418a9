//! NZCV as a number of four bits: how it is set, and the conditions that test it.

use super::bits::{KnownBits, ones};

pub const N: u64 = 8;
pub const Z: u64 = 4;
pub const C: u64 = 2;
pub const V: u64 = 1;

/// The `cond` field of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition(pub u8);

impl Condition {
    /// Whether the condition holds of these flags.
    pub fn holds(self, nzcv: u64) -> bool {
        let [n, z, c, v] = [N, Z, C, V].map(|flag| nzcv & flag != 0);
        let base = [z, c, n, v, c && !z, n == v, n == v && !z, true][usize::from(self.0 >> 1)];
        base != (self.0 & 1 == 1 && self.0 != 15)
    }

    /// Returns what the flags and the outcome, 0 or 1, must be if they are to agree, or `None` if they cannot.
    pub(super) fn narrow(self, flags: KnownBits, outcome: KnownBits) -> Option<(KnownBits, KnownBits)> {
        let all = (0..16).map(|nzcv| (KnownBits::exactly(nzcv), KnownBits::exactly(self.holds(nzcv).into())));
        all.filter(|(nzcv, holds)| !nzcv.differs_from(flags) && !holds.differs_from(outcome))
            .reduce(|(a, b), (c, d)| (a.either(c), b.either(d)))
    }

    /// Returns what is known of the outcome, which is 1 if the condition holds and otherwise 0.
    pub(super) fn outcome(self, flags: KnownBits) -> KnownBits {
        match flags.exact() {
            Some(nzcv) => KnownBits::exactly(self.holds(nzcv).into()),
            None => self.narrow(flags, KnownBits::UNKNOWN).map_or(KnownBits::at_most(1), |(_, outcome)| outcome),
        }
    }
}

/// An addition or a subtraction that sets the flags. Its operands have no bits beyond `width`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Comparison {
    pub subtracts: bool,
    pub width: u8,
}

impl Comparison {
    /// Returns NZCV. It ignores any bits of the operands beyond the width.
    #[inline(always)]
    pub fn evaluate(self, a: u64, b: u64) -> u64 {
        // At the top of a word, narrower operands carry and overflow as 64-bit ones do.
        let (a, b) = (a.wrapping_shl(64 - u32::from(self.width)), b.wrapping_shl(64 - u32::from(self.width)));
        let (result, carry, overflow) = if self.subtracts {
            (a.wrapping_sub(b), a >= b, (a as i64).overflowing_sub(b as i64).1)
        } else {
            (a.wrapping_add(b), a.overflowing_add(b).1, (a as i64).overflowing_add(b as i64).1)
        };
        (result >> 63) * N + u64::from(result == 0) * Z + u64::from(carry) * C + u64::from(overflow) * V
    }

    pub(super) fn result(self, a: KnownBits, b: KnownBits) -> KnownBits {
        if self.subtracts { a.minus(b) } else { a.plus(b) }
    }

    pub(super) fn mask(self) -> u64 {
        ones(self.width.into())
    }

    /// Returns what is known of NZCV. `result` may say more than the operands do.
    pub(super) fn flags(self, a: KnownBits, b: KnownBits, result: KnownBits) -> KnownBits {
        let mask = self.mask();
        let sign = |bits: KnownBits| {
            (bits.known >> (self.width - 1) & 1 == 1).then(|| bits.value >> (self.width - 1) & 1 == 1)
        };
        let carries = |a: u64, b: u64| if self.subtracts { a >= b } else { a > mask - (b & mask) };
        let (low_b, high_b) = if self.subtracts { (b.max(), b.min()) } else { (b.min(), b.max()) };
        let (least, most) = (carries(a.min(), low_b), carries(a.max(), high_b));
        let is_nonzero = result.value & mask != 0 || self.subtracts && a.differs_from(b);
        let z = if is_nonzero { Some(false) } else { (result.known & mask == mask).then_some(true) };
        let v = match (sign(a), sign(b)) {
            (Some(a), Some(b)) if (a == b) == self.subtracts => Some(false),
            (Some(a), Some(_)) => sign(result).map(|result| result != a),
            _ => None,
        };
        let flags = [(N, sign(result)), (Z, z), (C, (least == most).then_some(least)), (V, v)];
        let known = |(flag, set): (u64, Option<bool>)| set.map(|set| KnownBits::new(u64::from(set) * flag, flag));
        flags.into_iter().filter_map(known).fold(KnownBits::at_most(15), KnownBits::with)
    }
}
