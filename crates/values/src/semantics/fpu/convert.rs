//! Conversions between formats, and to and from integers.

use rustc_apfloat::Float;
use rustc_apfloat::ieee::Quad;

use super::unit::{ALTERNATIVE_HALF, FLUSH_HALF, Fpu, INEXACT, INVALID, quad};
use crate::algebra::ones;

/// A way to round to an integer. The first four are numbered as in FPCR.
#[derive(Clone, Copy)]
pub struct Rounding(pub u32);

impl Rounding {
    pub const TO_ZERO: Self = Self(3);
    pub const TIES_AWAY: Self = Self(4);
    pub const AS_FPCR: Self = Self(7);
}

/// The type of an integer or a fixed-point number, and how to round to it.
#[derive(Clone, Copy)]
pub struct FixedPoint {
    pub width: u32,
    pub is_signed: bool,
    pub fraction_bits: u32,
    pub rounding: Rounding,
}

impl FixedPoint {
    /// Returns the type as one operand.
    pub fn encode(self) -> u64 {
        u32::from_le_bytes([self.width, self.is_signed.into(), self.fraction_bits, self.rounding.0].map(|n| n as u8))
            .into()
    }

    #[inline]
    fn decode(operand: u64) -> Self {
        let [width, is_signed, fraction_bits, rounding] = (operand as u32).to_le_bytes().map(u32::from);
        Self { width, is_signed: is_signed == 1, fraction_bits, rounding: Rounding(rounding) }
    }

    /// Returns the least integer of the type, and the first that is too great.
    #[inline]
    fn limits(self) -> (f64, f64) {
        let end = power_of_two(self.width as i32 - i32::from(self.is_signed));
        (if self.is_signed { -end } else { 0.0 }, end)
    }
}

#[inline]
pub(super) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

impl Fpu {
    #[inline]
    fn whole(&self, number: f64, rounding: Rounding) -> f64 {
        match if rounding.0 == Rounding::AS_FPCR.0 { self.control as u32 >> 22 & 3 } else { rounding.0 } {
            0 => number.round_ties_even(),
            1 => number.ceil(),
            2 => number.floor(),
            3 => number.trunc(),
            _ => number.round(),
        }
    }

    /// Runs FRINT with the [`Rounding`] of this number.
    #[inline]
    pub fn round_to_integral(&mut self, a: u64, rounding: u64) -> u64 {
        let a = self.flushed(a);
        self.propagated_nan(&[a]).unwrap_or_else(|| self.bits(self.whole(self.number(a), Rounding(rounding as u32))))
    }

    /// Runs FRINTX, which tells when it has changed the number.
    pub fn round_to_integral_exact(&mut self, a: u64, _: u64) -> u64 {
        let a = self.flushed(a);
        let result = self.round_to_integral(a, Rounding::AS_FPCR.0.into());
        self.raise_if(!self.is_nan(a) && result != a, INEXACT);
        result
    }

    /// Runs FRINT32 or FRINT64, with an encoded [`FixedPoint`].
    pub fn round_to_range(&mut self, a: u64, target: u64) -> u64 {
        let (target, a) = (FixedPoint::decode(target), self.flushed(a));
        let ((least, end), whole) = (target.limits(), self.whole(self.number(a), target.rounding));
        if !(least..end).contains(&whole) {
            self.raised |= INVALID;
            return self.bits(least);
        }
        self.raise_if(whole != self.number(a), INEXACT);
        self.bits(whole)
    }

    /// Converts to an encoded [`FixedPoint`], with saturation.
    #[inline]
    pub fn float_to_fixed(&mut self, a: u64, target: u64) -> u64 {
        let (target, a) = (FixedPoint::decode(target), self.flushed(a));
        let scaled = self.number(a) * power_of_two(target.fraction_bits as i32);
        let ((least, end), whole) = (target.limits(), self.whole(scaled, target.rounding));
        self.raised |= if (least..end).contains(&whole) { INEXACT * u64::from(whole != scaled) } else { INVALID };
        let greatest = ones(target.width - u32::from(target.is_signed));
        if target.is_signed {
            (whole as i64).clamp(!greatest as i64, greatest as i64) as u64 & ones(target.width)
        } else {
            (whole as u64).min(greatest)
        }
    }

    /// Converts from an encoded [`FixedPoint`].
    #[inline]
    pub fn fixed_to_float(&mut self, a: u64, source: u64) -> u64 {
        let source = FixedPoint::decode(source);
        let (spare, exponent) = (64 - source.width, -(source.fraction_bits as i32));
        let integer = if source.is_signed { i128::from((a << spare) as i64 >> spare) } else { a.into() };
        let magnitude = integer.unsigned_abs() as u64;
        if !self.is_native() {
            return self.round(Quad::from_i128(integer).value.scalbn(exponent));
        }
        let rounded = if self.size == 64 { magnitude as f64 } else { (magnitude as f32).into() };
        self.raise_if(magnitude.leading_zeros() + magnitude.trailing_zeros() < 63 - self.fraction_bits(), INEXACT);
        self.bits(if integer < 0 { -rounded } else { rounded } * power_of_two(exponent))
    }

    /// Runs FJCVTZS. Bit 32 of the result is set if the conversion is exact.
    pub fn javascript_integer(&mut self, a: u64, _: u64) -> u64 {
        let flushed = self.flushed(a);
        // Versions of QEMU differ on whether a flushed operand is exact.
        self.is_modelled &= flushed == a;
        let number = self.number(a);
        let is_in_range = (-power_of_two(31)..power_of_two(31)).contains(&number.trunc());
        self.raised |= if is_in_range { INEXACT * u64::from(number.trunc() != number) } else { INVALID };
        let is_exact = is_in_range && f64::from(number as i32).to_bits() == a;
        u64::from(is_exact) << 32 | u64::from((number % power_of_two(32)) as i64 as u32)
    }

    /// Runs FCVT, to a format of `size` bits.
    #[inline]
    pub fn convert(&mut self, a: u64, size: u64) -> u64 {
        let size = size as u32;
        self.is_modelled &= self.control & ALTERNATIVE_HALF == 0 || size.min(self.size) != 16;
        self.control &= !FLUSH_HALF;
        let a = self.flushed(a);
        let (number, nan) = (self.number(a), self.propagated_nan(&[a]));
        let (sign, fraction_bits) = (self.sign(), self.fraction_bits());
        self.size = size;
        if let Some(nan) = nan {
            let payload = nan << (64 - fraction_bits) >> (64 - self.fraction_bits());
            return (self.sign() * u64::from(nan & sign != 0)) | self.infinity() | payload;
        }
        let is_normal_single = number == 0.0 || (f32::MIN_POSITIVE.into()..f32::MAX.into()).contains(&number.abs());
        if !self.is_native() || !is_normal_single {
            return self.round(quad(number));
        }
        let bits = self.bits(number);
        self.raise_if(self.number(bits) != number, INEXACT);
        bits
    }

    /// Runs FCVTXN, which rounds a double to a single whose lowest bit tells that it is inexact.
    pub fn convert_to_odd(&mut self, a: u64, _: u64) -> u64 {
        self.control |= u64::from(Rounding::TO_ZERO.0) << 22;
        self.convert(a, 32) | u64::from(self.raised & INEXACT != 0)
    }
}
