//! Arithmetic on all the integers in one half of a SIMD register at once, as single [`Function`]s.

use super::float_operation::raise;
use crate::algebra::{Function, Word, ones};
use crate::semantics::Machine;

/// FPSR's QC.
pub const SATURATED: u64 = 1 << 27;

/// The type of the integers in a vector.
#[derive(Clone, Copy)]
pub struct Element {
    pub size: u32,
    pub is_signed: bool,
}

impl Element {
    #[inline(always)]
    pub fn resized(self, size: u32) -> Self {
        Self { size, ..self }
    }

    #[inline(always)]
    pub fn signed(self, is_signed: bool) -> Self {
        Self { is_signed, ..self }
    }

    /// Returns the integer in the low bits of a word.
    #[inline(always)]
    pub fn value(self, word: u64) -> i128 {
        let spare = 64 - self.size;
        if self.is_signed { ((word << spare) as i64 >> spare).into() } else { (word & ones(self.size)).into() }
    }

    #[inline(always)]
    pub fn get(self, word: u64, index: u32) -> i128 {
        self.value(word >> (index * self.size))
    }

    /// Returns the word whose elements are the low bits of what `element` gives for their index.
    #[inline(always)]
    pub fn collect(self, element: impl Fn(u32) -> i128) -> u64 {
        let mut word = 0;
        for index in 0..64 / self.size {
            word |= (element(index) as u64 & ones(self.size)) << (index * self.size);
        }
        word
    }

    /// Returns an element of the 128 bits `high:low`.
    #[inline(always)]
    pub fn of_pair(self, low: u64, high: u64, index: u32) -> i128 {
        let count = 64 / self.size;
        self.get(if index < count { low } else { high }, index % count)
    }

    /// Returns the nearest integer of this type.
    #[inline(always)]
    pub fn saturate(self, value: i128) -> i128 {
        let greatest = i128::from(ones(self.size - u32::from(self.is_signed)));
        value.clamp(if self.is_signed { !greatest } else { 0 }, greatest)
    }

    /// Returns the word that has `value` in each element.
    pub fn repeat(self, value: u64) -> u64 {
        (value & ones(self.size)) * (u64::MAX / ones(self.size))
    }

    /// Shifts left by the signed low byte of `amount`. What is far too great for the type stays so, and keeps its sign.
    #[inline]
    pub fn shift(self, value: i128, amount: i128, rounds: bool) -> i128 {
        match i32::from(amount as i8) {
            left if left >= self.size as i32 => value.signum() << 64,
            left @ 0.. => value << left,
            right => {
                let right = (-right).min(100);
                (value + (i128::from(rounds) << (right - 1))) >> right
            }
        }
    }
}

/// Makes a [`Function`] of three words, in which the [`Element`] is a constant.
macro_rules! on_words {
    ($element:expr, |$e:pat_param, $a:pat_param, $b:pat_param, $c:pat_param| $result:expr) => {{
        use $crate::semantics::a64::packed::Element;
        fn run<const SIZE: u32, const IS_SIGNED: bool>($a: u64, $b: u64, $c: u64) -> Option<u64> {
            let $e = Element { size: SIZE, is_signed: IS_SIGNED };
            Some($result)
        }
        const ALL: [[$crate::algebra::Function; 4]; 2] = [
            [run::<8, false>, run::<16, false>, run::<32, false>, run::<64, false>],
            [run::<8, true>, run::<16, true>, run::<32, true>, run::<64, true>],
        ];
        let element: Element = $element;
        ALL[usize::from(element.is_signed)][element.size.ilog2() as usize - 3]
    }};
}

/// Makes a [`PackedOperation`] from the result for one lane, of which it keeps the low bits.
macro_rules! wrapping {
    ($element:expr, |$e:pat_param, $a:pat_param, $b:pat_param, $c:pat_param| $result:expr) => {
        $crate::semantics::a64::packed::PackedOperation {
            result: on_words!($element, |e, a, b, c| e.collect(|index| {
                let ($e, $a, $b, $c) = (e, e.get(a, index), e.get(b, index), e.get(c, index));
                $result
            })),
            raised: None,
        }
    };
}

/// Makes a [`PackedOperation`] from the exact result for one lane, and the [`Element`] whose range it is held to.
macro_rules! saturating {
    ($element:expr, |$e:ident, $a:pat_param, $b:pat_param, $c:pat_param| $result:expr, $range:expr) => {{
        #[inline]
        fn lane($e: $crate::semantics::a64::packed::Element, words: [u64; 3], index: u32) -> (i128, bool) {
            let [$a, $b, $c] = words.map(|word| $e.get(word, index));
            let exact = $result;
            let held = $range.saturate(exact);
            (held, held != exact)
        }
        $crate::semantics::a64::packed::PackedOperation {
            result: on_words!($element, |e, a, b, c| e.collect(|index| lane(e, [a, b, c], index).0)),
            raised: Some(on_words!($element, |e, a, b, c| {
                let saturates = (0..64 / e.size).any(|index| lane(e, [a, b, c], index).1);
                $crate::semantics::a64::packed::SATURATED * u64::from(saturates)
            })),
        }
    }};
}
pub(super) use on_words;
pub(super) use saturating;
pub(super) use wrapping;

/// An operation on the lanes of three words.
#[derive(Clone, Copy)]
pub struct PackedOperation {
    pub result: Function,
    /// Returns the flags to set in FPSR, if the operation can saturate.
    pub raised: Option<Function>,
}

impl PackedOperation {
    /// Returns the result, and updates FPSR.
    pub fn run<M: Machine>(self, m: &mut M, operands: [M::Value; 3]) -> M::Value {
        if let Some(raised) = self.raised {
            let raised = m.call(raised, operands);
            raise(m, raised);
        }
        m.call(self.result, operands)
    }

    /// Runs an operation that has two operands.
    pub fn run_on<M: Machine>(self, m: &mut M, a: M::Value, b: M::Value) -> M::Value {
        self.run(m, [a, b, M::Value::ZERO])
    }

    /// Returns ADD or SUB.
    pub fn sum(e: Element, subtracts: bool) -> Self {
        if subtracts { wrapping!(e, |_, a, b, _| a - b) } else { wrapping!(e, |_, a, b, _| a + b) }
    }

    /// Returns SQADD, SQSUB or their unsigned forms.
    pub fn saturating_sum(e: Element, subtracts: bool) -> Self {
        if subtracts { saturating!(e, |e, a, b, _| a - b, e) } else { saturating!(e, |e, a, b, _| a + b, e) }
    }

    /// Returns MLA or MLS. The third operand is the accumulator.
    pub fn multiply_add(e: Element, subtracts: bool) -> Self {
        match subtracts {
            true => wrapping!(e, |_, a, b, c| c.wrapping_sub(a.wrapping_mul(b))),
            false => wrapping!(e, |_, a, b, c| c.wrapping_add(a.wrapping_mul(b))),
        }
    }

    /// Returns SABA or UABA. The third operand is the accumulator.
    pub fn absolute_difference(e: Element) -> Self {
        wrapping!(e, |_, a, b, c| c + (a - b).abs())
    }

    /// Returns SSHL, or one of its forms.
    pub fn shift(e: Element, rounds: bool, saturates: bool) -> Self {
        match (rounds, saturates) {
            (false, false) => wrapping!(e, |e, a, b, _| e.shift(a, b, false)),
            (true, false) => wrapping!(e, |e, a, b, _| e.shift(a, b, true)),
            (false, true) => saturating!(e, |e, a, b, _| e.shift(a, b, false), e),
            (true, true) => saturating!(e, |e, a, b, _| e.shift(a, b, true), e),
        }
    }

    /// Returns SQDMULH, which drops the low half of a doubled product. The size is at most 32.
    pub fn doubling_high(size: u32) -> Self {
        saturating!(Element { size, is_signed: true }, |e, a, b, _| (a * b) >> (e.size - 1), e)
    }

    /// Returns SQRDMLAH or SQRDMLSH. The size is at most 32, and the third operand is the accumulator.
    pub fn rounding_doubling_high(size: u32, subtracts: bool) -> Self {
        let e = Element { size, is_signed: true };
        match subtracts {
            true => saturating!(e, |e, a, b, c| c + e.shift(-a * b, 1 - i128::from(e.size), true), e),
            false => saturating!(e, |e, a, b, c| c + e.shift(a * b, 1 - i128::from(e.size), true), e),
        }
    }
}

/// Returns the product of two polynomials over GF(2).
pub fn polynomial_product(a: u64, b: u64) -> u128 {
    (0..64 - b.leading_zeros()).filter(|bit| b >> bit & 1 == 1).fold(0, |sum, bit| sum ^ u128::from(a) << bit)
}
