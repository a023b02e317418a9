//! The estimates of reciprocals and reciprocal square roots, which the architecture defines to the bit.

use rustc_apfloat::Float;

use super::convert::power_of_two;
use super::unit::{DIVIDE_BY_ZERO, Fpu, quad};
use crate::algebra::ones;

/// Returns the reciprocal of a number from 0.5 to 1, given in 512ths, in 256ths.
pub fn reciprocal_estimate(scaled: u64) -> u64 {
    ((1 << 19) / (2 * scaled + 1)).div_ceil(2)
}

/// Returns the reciprocal square root of a number from 0.25 to 1, given in 512ths, in 256ths.
pub fn reciprocal_root_estimate(scaled: u64) -> u64 {
    let middle = if scaled < 256 { 2 * scaled + 1 } else { 2 * (scaled | 1) };
    (ones(28) / middle).isqrt().div_ceil(2)
}

impl Fpu {
    /// Returns the nine leading bits of a finite number that is not zero, and its exponent.
    fn leading_bits(&self, a: u64) -> (u64, i32) {
        let value = quad(self.number(a).abs());
        (256 | (value.to_bits() >> 104) as u64 & 0xff, value.ilogb())
    }

    /// Returns the estimate for a NaN, a zero or an infinity.
    fn special_estimate(&mut self, a: u64) -> Option<u64> {
        let magnitude = a & !self.sign();
        self.raise_if(magnitude == 0, DIVIDE_BY_ZERO);
        self.propagated_nan(&[a]).or((magnitude == 0 || magnitude == self.infinity()).then_some(a ^ self.infinity()))
    }

    /// Runs FRECPE.
    pub fn reciprocal(&mut self, a: u64, _: u64) -> u64 {
        let a = self.flushed(a);
        self.special_estimate(a).unwrap_or_else(|| {
            let (scaled, exponent) = self.leading_bits(a);
            let estimate = quad((reciprocal_estimate(scaled) as f64).copysign(self.number(a)));
            self.round(estimate.scalbn(-9 - exponent))
        })
    }

    /// Runs FRSQRTE.
    pub fn reciprocal_root(&mut self, a: u64, _: u64) -> u64 {
        let a = self.flushed(a);
        if self.number(a) < 0.0 {
            return self.invalid();
        }
        self.special_estimate(a).unwrap_or_else(|| {
            let (scaled, exponent) = self.leading_bits(a);
            let estimate = reciprocal_root_estimate(if exponent & 1 == 1 { scaled } else { scaled / 2 });
            self.bits(estimate as f64 * power_of_two(-9 - exponent.div_euclid(2)))
        })
    }

    /// Runs FRECPX.
    pub fn reciprocal_exponent(&mut self, a: u64, _: u64) -> u64 {
        let a = self.flushed(a);
        let greatest = self.infinity() - (1 << self.fraction_bits());
        self.propagated_nan(&[a]).unwrap_or(a & self.sign() | (!a & self.infinity()).min(greatest))
    }
}
