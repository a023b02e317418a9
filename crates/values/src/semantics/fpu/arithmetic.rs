//! Sums, products, quotients and roots.

use rustc_apfloat::ieee::Quad;
use rustc_apfloat::{Float, Round, Status, StatusAnd};

use super::unit::{DIVIDE_BY_ZERO, Fpu, INEXACT, quad};

/// Above this, the rounding error of a product of doubles is itself a double.
const LEAST_SAFE: f64 = 1e-270;

impl Fpu {
    #[inline]
    pub fn add(&mut self, a: u64, b: u64) -> u64 {
        self.native_sum(a, b).unwrap_or_else(|| self.soft([a, b], |unit, [a, b]| unit.sum(a, b)))
    }

    #[inline]
    pub fn subtract(&mut self, a: u64, b: u64) -> u64 {
        self.native_sum(a, b ^ self.sign()).unwrap_or_else(|| self.soft([a, b], |unit, [a, b]| unit.sum(a, -b)))
    }

    #[inline]
    pub fn multiply(&mut self, a: u64, b: u64) -> u64 {
        let (x, y) = (self.number(a), self.number(b));
        let product = x * y;
        self.native(product, x == 0.0 || y == 0.0, x.mul_add(y, -product) != 0.0)
            .unwrap_or_else(|| self.soft([a, b], |_, [a, b]| (a * b).value))
    }

    /// Runs FMULX, for which zero times infinity is two.
    pub fn multiply_extended(&mut self, a: u64, b: u64) -> u64 {
        self.soft([a, b], |_, [a, b]| match (a * b).value {
            product if !product.is_nan() => product,
            _ => quad(if a.is_negative() == b.is_negative() { 2.0 } else { -2.0 }),
        })
    }

    #[inline]
    pub fn divide(&mut self, a: u64, b: u64) -> u64 {
        let (x, y) = (self.number(a), self.number(b));
        let quotient = x / y;
        if (x == 0.0 || x.abs() > LEAST_SAFE)
            && y.is_finite()
            && let Some(bits) = self.native(quotient, x == 0.0, quotient.mul_add(y, -x) != 0.0)
        {
            return bits;
        }
        self.soft([a, b], |unit, [a, b]| {
            unit.raise_if(a.is_finite_non_zero() && b.is_zero(), DIVIDE_BY_ZERO);
            sticky(a.div_r(b, Round::TowardZero))
        })
    }

    #[inline]
    pub fn square_root(&mut self, a: u64, _: u64) -> u64 {
        let x = self.number(a);
        let root = x.sqrt();
        if x > LEAST_SAFE
            && let Some(bits) = self.native(root, false, root.mul_add(root, -x) != 0.0)
        {
            return bits;
        }
        self.soft([a], |_, [a]| match a {
            _ if a.is_negative() && !a.is_zero() => Quad::NAN,
            _ if !a.is_finite_non_zero() => a,
            _ => {
                // An even power of two makes it an integer whose root has more bits than a double.
                let scale = 60 - a.ilogb().div_euclid(2);
                let square = a.scalbn(2 * scale).to_u128(128).value;
                let root = square.isqrt();
                Quad::from_u128(root | u128::from(root * root != square)).value.scalbn(-scale)
            }
        })
    }

    /// Returns `a * b + addend`, rounded once.
    #[inline]
    pub fn multiply_add(&mut self, a: u64, b: u64, addend: u64) -> u64 {
        self.native_multiply_add(a, b, addend).unwrap_or_else(|| self.soft_multiply_add(a, b, addend))
    }

    /// Runs FRECPS: `2 - a * b`.
    pub fn reciprocal_step(&mut self, a: u64, b: u64) -> u64 {
        self.soft([a ^ self.sign(), b], |unit, [a, b]| unit.step(2.0, a, b))
    }

    /// Runs FRSQRTS: `(3 - a * b) / 2`.
    pub fn reciprocal_root_step(&mut self, a: u64, b: u64) -> u64 {
        self.soft([a ^ self.sign(), b], |unit, [a, b]| unit.step(3.0, a, b).scalbn(-1))
    }

    fn step(&self, constant: f64, a: Quad, b: Quad) -> Quad {
        let product = (a * b).value;
        if product.is_nan() { quad(constant) } else { self.sum(quad(constant), product) }
    }

    /// Returns the host's result, unless it may have overflowed or underflowed.
    ///
    /// A single that is rounded from the double result of one operation is rounded rightly.
    #[inline]
    fn native(&mut self, result: f64, may_be_zero: bool, is_inexact: bool) -> Option<u64> {
        let (least, greatest) =
            if self.size == 64 { (LEAST_SAFE, f64::MAX) } else { (f32::MIN_POSITIVE.into(), f32::MAX.into()) };
        let is_in_range = result.abs() > least && result.abs() < greatest || may_be_zero && result == 0.0;
        if !self.is_native() || !is_in_range {
            return None;
        }
        let bits = self.bits(result);
        self.raise_if(is_inexact || self.number(bits) != result, INEXACT);
        Some(bits)
    }

    #[inline]
    fn native_sum(&mut self, a: u64, b: u64) -> Option<u64> {
        let (x, y) = (self.number(a), self.number(b));
        let sum = x + y;
        self.native(sum, true, sum - x != y || sum - y != x)
    }

    #[inline]
    fn native_multiply_add(&mut self, a: u64, b: u64, addend: u64) -> Option<u64> {
        let (x, y, z) = (self.number(a), self.number(b), self.number(addend));
        let result = if self.size == 64 { x.mul_add(y, z) } else { (x as f32).mul_add(y as f32, z as f32).into() };
        // It is exact if `x * y` and `result - z` are the same, both once rounded and in what the rounding loses.
        let (product, difference) = (x * y, result - z);
        let is_safe = (product.abs() > LEAST_SAFE || x == 0.0 || y == 0.0) && product.abs().max(z.abs()) < 1e300;
        if !is_safe {
            return None;
        }
        let part = difference - result;
        let lost = (result - (difference - part)) - (z + part);
        self.native(result, product == -z, product != difference || x.mul_add(y, -product) != lost)
    }

    #[cold]
    fn soft_multiply_add(&mut self, a: u64, b: u64, addend: u64) -> u64 {
        let [a, b] = [a, b].map(|bits| self.flushed(bits));
        let is_invalid = !self.is_nan(a) && !self.is_nan(b) && (self.number(a) * self.number(b)).is_nan();
        if is_invalid && self.is_quiet(addend) {
            return self.invalid();
        }
        self.soft([addend, a, b], |unit, [addend, a, b]| unit.sum(addend, (a * b).value))
    }

    /// Runs an operation in quadruple precision, unless an operand is a NaN.
    #[cold]
    fn soft<const N: usize>(&mut self, operands: [u64; N], operation: fn(&mut Self, [Quad; N]) -> Quad) -> u64 {
        let operands = operands.map(|bits| self.flushed(bits));
        self.propagated_nan(&operands).unwrap_or_else(|| {
            let operands = operands.map(|bits| quad(self.number(bits)));
            let result = operation(self, operands);
            self.round(result)
        })
    }

    fn sum(&self, a: Quad, b: Quad) -> Quad {
        let sum = sticky(a.add_r(b, Round::TowardZero));
        // The sign of an exact zero depends on the rounding mode.
        if sum.is_zero() { a.add_r(b, self.rounding()).value } else { sum }
    }
}

/// Sets the lowest bit of a result that was truncated, so that it can be rounded again.
fn sticky(result: StatusAnd<Quad>) -> Quad {
    Quad::from_bits(result.value.to_bits() | u128::from(result.status.contains(Status::INEXACT)))
}
