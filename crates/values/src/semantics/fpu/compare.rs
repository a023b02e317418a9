//! Comparisons, and the greater or the lesser of two numbers.

use std::cmp::Ordering;

use super::unit::{Fpu, INVALID};
use crate::algebra::ones;

impl Fpu {
    /// Orders two numbers. If `signals`, even a quiet NaN is invalid.
    #[inline]
    fn order(&mut self, a: u64, b: u64, signals: bool) -> Option<Ordering> {
        let (a, b) = (self.flushed(a), self.flushed(b));
        let order = self.number(a).partial_cmp(&self.number(b));
        self.raise_if(order.is_none() && (signals || self.is_signalling(a) || self.is_signalling(b)), INVALID);
        order
    }

    /// Returns NZCV after FCMP or, if `signals`, after FCMPE.
    #[inline]
    pub fn compare(&mut self, a: u64, b: u64, signals: bool) -> u64 {
        match self.order(a, b, signals) {
            Some(Ordering::Less) => 0b1000,
            Some(Ordering::Equal) => 0b0110,
            Some(Ordering::Greater) => 0b0010,
            None => 0b0011,
        }
    }

    /// Returns all ones if `a == b`, and otherwise zero.
    pub fn equal(&mut self, a: u64, b: u64) -> u64 {
        ones(self.size) * u64::from(self.order(a, b, false).is_some_and(Ordering::is_eq))
    }

    /// Returns all ones if `a >= b`, and otherwise zero.
    pub fn at_least(&mut self, a: u64, b: u64) -> u64 {
        ones(self.size) * u64::from(self.order(a, b, true).is_some_and(Ordering::is_ge))
    }

    /// Returns all ones if `a > b`, and otherwise zero.
    pub fn greater(&mut self, a: u64, b: u64) -> u64 {
        ones(self.size) * u64::from(self.order(a, b, true).is_some_and(Ordering::is_gt))
    }

    /// Runs FMAX or FMIN: returns `a` if it compares with `b` as `wanted`, and otherwise `b`.
    pub fn extreme(&mut self, a: u64, b: u64, wanted: Ordering) -> u64 {
        let (a, b) = (self.flushed(a), self.flushed(b));
        // The total order puts +0 above -0, as the core does.
        let chosen = if self.number(a).total_cmp(&self.number(b)) == wanted { a } else { b };
        self.propagated_nan(&[a, b]).unwrap_or(chosen)
    }

    /// Runs FMAXNM or FMINNM, which prefer a number to a quiet NaN.
    pub fn extreme_number(&mut self, a: u64, b: u64, wanted: Ordering) -> u64 {
        match (self.is_quiet(a), self.is_quiet(b)) {
            (true, false) => self.extreme(b, b, wanted),
            (false, true) => self.extreme(a, a, wanted),
            _ => self.extreme(a, b, wanted),
        }
    }
}
