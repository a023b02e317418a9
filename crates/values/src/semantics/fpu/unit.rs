//! The formats, FPCR's modes and FPSR's flags, NaNs, and rounding.

use rustc_apfloat::ieee::{Double, Half, Quad, Single};
use rustc_apfloat::{Float, FloatConvert, Round, Status};

use crate::algebra::ones;

/// FPCR's FIZ, AH and NEP. Nothing is modelled while one of them is set.
pub const ALTERNATE_BEHAVIOUR: u64 = 0b111;
/// FPCR's FZ16.
pub const FLUSH_HALF: u64 = 1 << 19;
pub(super) const ROUNDING_MODE: u64 = 0b11 << 22;
pub(super) const FLUSH: u64 = 1 << 24;
pub(super) const DEFAULT_NAN: u64 = 1 << 25;
pub(super) const ALTERNATIVE_HALF: u64 = 1 << 26;

// FPSR's cumulative flags.
pub(super) const INVALID: u64 = 1;
pub(super) const DIVIDE_BY_ZERO: u64 = 1 << 1;
pub(super) const OVERFLOW: u64 = 1 << 2;
pub(super) const UNDERFLOW: u64 = 1 << 3;
pub(super) const INEXACT: u64 = 1 << 4;
const INPUT_DENORMAL: u64 = 1 << 7;

/// The floating-point unit for the length of one operation.
pub struct Fpu {
    /// The size of the numbers: 16, 32 or 64 bits.
    pub(super) size: u32,
    /// FPCR.
    pub(super) control: u64,
    /// The flags that the operation sets in FPSR.
    pub(super) raised: u64,
    pub(super) is_modelled: bool,
}

impl Fpu {
    /// Returns the result of an operation and the flags that it raises, if it is modelled with this FPCR.
    #[inline(always)]
    pub fn run(size: u32, control: u64, operation: impl FnOnce(&mut Self) -> u64) -> Option<(u64, u64)> {
        let mut unit = Self { size, control, raised: 0, is_modelled: control & ALTERNATE_BEHAVIOUR == 0 };
        let result = operation(&mut unit);
        unit.is_modelled.then_some((result, unit.raised))
    }

    #[inline]
    pub fn sign(&self) -> u64 {
        1 << (self.size - 1)
    }

    #[inline]
    pub(super) fn fraction_bits(&self) -> u32 {
        match self.size {
            16 => 10,
            32 => 23,
            _ => 52,
        }
    }

    #[inline]
    pub(super) fn bias(&self) -> i32 {
        ones(self.size - self.fraction_bits() - 2) as i32
    }

    #[inline]
    pub(super) fn infinity(&self) -> u64 {
        self.sign() - (1 << self.fraction_bits())
    }

    #[inline]
    pub(super) fn quiet_bit(&self) -> u64 {
        1 << (self.fraction_bits() - 1)
    }

    #[inline]
    pub(super) fn is_nan(&self, bits: u64) -> bool {
        bits & !self.sign() > self.infinity()
    }

    pub(super) fn is_signalling(&self, bits: u64) -> bool {
        self.is_nan(bits) && bits & self.quiet_bit() == 0
    }

    pub(super) fn is_quiet(&self, bits: u64) -> bool {
        self.is_nan(bits) && bits & self.quiet_bit() != 0
    }

    #[inline]
    pub(super) fn flushes(&self) -> bool {
        self.control & if self.size == 16 { FLUSH_HALF } else { FLUSH } != 0
    }

    /// Whether the host has this format, and rounds as FPCR asks.
    #[inline]
    pub(super) fn is_native(&self) -> bool {
        self.size != 16 && self.control & (ROUNDING_MODE | FLUSH) == 0
    }

    pub(super) fn rounding(&self) -> Round {
        let modes = [Round::NearestTiesToEven, Round::TowardPositive, Round::TowardNegative, Round::TowardZero];
        modes[(self.control >> 22 & 3) as usize]
    }

    #[inline]
    pub(super) fn raise_if(&mut self, condition: bool, flags: u64) {
        if condition {
            self.raised |= flags;
        }
    }

    /// Returns an operand as the unit sees it: zero, if it is denormal and those are flushed.
    #[inline]
    pub(super) fn flushed(&mut self, bits: u64) -> u64 {
        if self.flushes() && bits & self.infinity() == 0 && bits & !self.sign() != 0 {
            self.raise_if(self.size != 16, INPUT_DENORMAL);
            return bits & self.sign();
        }
        bits
    }

    /// Returns a number as a double, which is exact but for a NaN's payload.
    #[inline]
    pub(super) fn number(&self, bits: u64) -> f64 {
        match self.size {
            16 => f64::from_bits(converted::<_, Double>(Half::from_bits(bits.into()), Round::TowardZero).0),
            32 => f32::from_bits(bits as u32).into(),
            _ => f64::from_bits(bits),
        }
    }

    /// Returns the bits of the nearest number in the unit's format.
    #[inline]
    pub(super) fn bits(&self, number: f64) -> u64 {
        match self.size {
            16 => converted::<_, Half>(quad(number), Round::NearestTiesToEven).0,
            32 => (number as f32).to_bits().into(),
            _ => number.to_bits(),
        }
    }

    /// Returns the result of an invalid operation.
    pub(super) fn invalid(&mut self) -> u64 {
        self.raised |= INVALID;
        self.infinity() | self.quiet_bit()
    }

    /// Returns the result if an operand is a NaN: the first that signals, or else the first.
    pub(super) fn propagated_nan(&mut self, operands: &[u64]) -> Option<u64> {
        let signalling = operands.iter().find(|&&bits| self.is_signalling(bits));
        let nan = signalling.or_else(|| operands.iter().find(|&&bits| self.is_nan(bits)))?;
        self.raise_if(signalling.is_some(), INVALID);
        Some(self.quiet_bit() | if self.control & DEFAULT_NAN == 0 { *nan } else { self.infinity() })
    }

    /// Rounds a result as FPCR says. If it is not exact, its lowest bit must be set.
    pub(super) fn round(&mut self, value: Quad) -> u64 {
        if value.is_nan() {
            return self.invalid();
        }
        // Arm tells whether a result is tiny before it rounds.
        let exponent = if value.is_finite_non_zero() { value.ilogb() } else { 0 };
        let is_tiny = exponent < 1 - self.bias();
        if is_tiny && self.flushes() {
            self.raised |= UNDERFLOW;
            return self.sign() * u64::from(value.is_negative());
        }
        let (bits, is_inexact) = match self.size {
            16 => converted::<_, Half>(value, self.rounding()),
            32 => converted::<_, Single>(value, self.rounding()),
            _ => converted::<_, Double>(value, self.rounding()),
        };
        self.raise_if(is_inexact, INEXACT);
        self.raise_if(is_inexact && is_tiny, UNDERFLOW);
        self.raise_if(is_inexact && (exponent > self.bias() || bits & !self.sign() == self.infinity()), OVERFLOW);
        bits
    }
}

/// Returns the bits of a number in another format, and whether it had to be rounded.
fn converted<From: FloatConvert<To>, To: Float>(value: From, rounding: Round) -> (u64, bool) {
    let result = value.convert_r(rounding, &mut false);
    (result.value.to_bits() as u64, result.status.contains(Status::INEXACT))
}

/// Returns a double in quadruple precision, where the product of two is exact.
pub(super) fn quad(number: f64) -> Quad {
    Double::from_bits(number.to_bits().into()).convert(&mut false).value
}
