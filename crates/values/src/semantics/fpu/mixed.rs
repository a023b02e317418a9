//! What the instructions need that take 16-bit numbers, in half precision or BFloat16, and give singles.

use rustc_apfloat::Round;

use super::unit::{DEFAULT_NAN, FLUSH, Fpu, INEXACT, OVERFLOW, ROUNDING_MODE, UNDERFLOW};

/// FPCR's EBF.
const EXTENDED_BFLOAT: u64 = 1 << 13;

impl Fpu {
    /// Returns a half as a single. Unlike a conversion, this leaves a NaN signalling.
    pub fn widen_half(&mut self, a: u64, _: u64) -> u64 {
        if self.is_nan(a) {
            return (a & self.sign()) << 16 | 0x7f80_0000 | (a & 0x3ff) << 13;
        }
        let a = self.flushed(a);
        (self.number(a) as f32).to_bits().into()
    }

    /// Runs BFCVT, which rounds a single to its top half.
    pub fn convert_to_bfloat(&mut self, a: u64, _: u64) -> u64 {
        let a = self.flushed(a);
        if let Some(nan) = self.propagated_nan(&[a]) {
            return nan >> 16;
        }
        let increment = match (self.rounding(), a & self.sign() != 0) {
            (Round::NearestTiesToEven, _) => 0x7fff + (a >> 16 & 1),
            (Round::TowardPositive, false) | (Round::TowardNegative, true) => 0xffff,
            _ => 0,
        };
        if a & 0xffff != 0 {
            self.raised |= INEXACT;
            self.raise_if(a & self.infinity() == 0, UNDERFLOW);
            self.raise_if((a + increment) & self.infinity() == self.infinity(), OVERFLOW);
        }
        (a + increment) >> 16
    }

    /// Adds to a single the products of two pairs of BFloat16 numbers, which are the halves of `pairs`.
    pub fn bfloat_dot_product(&mut self, pairs: u64, addend: u64) -> u64 {
        self.is_modelled &= self.control & EXTENDED_BFLOAT == 0;
        let factor = |index: u32| (pairs >> (16 * index) & 0xffff) << 16;
        let [first, second] = [0, 1].map(|index| self.to_odd(Self::multiply, factor(index), factor(index + 2)));
        let sum = self.to_odd(Self::add, first, second);
        self.to_odd(Self::add, addend, sum)
    }

    /// Runs an operation as BFDOT does. It rounds to odd, flushes, and raises nothing, whatever FPCR says.
    fn to_odd(&self, operation: fn(&mut Self, u64, u64) -> u64, a: u64, b: u64) -> u64 {
        let mut unit = Self { control: ROUNDING_MODE | FLUSH | DEFAULT_NAN, raised: 0, ..*self };
        let result = operation(&mut unit, a, b);
        if unit.raised & OVERFLOW == 0 {
            result | u64::from(unit.raised & INEXACT != 0)
        } else {
            result & self.sign() | self.infinity()
        }
    }
}
