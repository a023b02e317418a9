//! The ranges in which an unknown number must lie.
//!
//! A program masks or checks an index before it stores through it. So a store with an index from the clock, as into a
//! histogram of durations, loses only that table. Bounds are never shown as values.

use std::ops::RangeInclusive;

use arrayvec::ArrayVec;

use crate::algebra::{KnownBits, Op, ones};

/// The least and the greatest of some unsigned numbers.
type Span = [u64; 2];

const ALL: Span = [0, u64::MAX];

/// Two spans in order, of which a number is in one. It takes two for a small number of either sign. They are the same
/// if one is enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds([Span; 2]);

impl Bounds {
    pub const ANY: Self = Self([ALL; 2]);

    pub const fn exactly(value: u64) -> Self {
        Self([[value; 2]; 2])
    }

    pub fn of(bits: KnownBits) -> Self {
        Self([[bits.min(), bits.max()]; 2])
    }

    /// Returns the narrowest bounds that cover some spans, unless all are empty. There may be sixteen.
    pub fn covering(spans: impl IntoIterator<Item = Span>) -> Option<Self> {
        let mut spans = ArrayVec::<Span, 16>::from_iter(spans.into_iter().filter(|[min, max]| min <= max));
        spans.sort_unstable();
        let [min, mut max] = *spans.first()?;
        let mut widest_hole: Option<Span> = None;
        for [start, end] in spans {
            if start.saturating_sub(max) > widest_hole.map_or(1, |[below, above]| above - below) {
                widest_hole = Some([max, start]);
            }
            max = max.max(end);
        }
        Some(Self(widest_hole.map_or([[min, max]; 2], |[below, above]| [[min, below], [above, max]])))
    }

    /// Returns the range from its least number to its greatest.
    pub fn range(self) -> RangeInclusive<u64> {
        self.0[0][0]..=self.0[1][1]
    }

    /// Returns the high bits that all its numbers share.
    pub fn bits(self) -> KnownBits {
        let (min, max) = self.range().into_inner();
        KnownBits::new(min, KnownBits::at_most(min ^ max).known)
    }

    /// Returns the numbers that both have, if there are any.
    pub fn and(self, other: Self) -> Option<Self> {
        Self::covering(self.pairs(other).map(|([a, b], [c, d])| [a.max(c), b.min(d)]))
    }

    fn pairs(self, other: Self) -> impl Iterator<Item = (Span, Span)> {
        let spans = |Self([low, high]): Self| [low].into_iter().chain((high != low).then_some(high));
        spans(self).flat_map(move |own| spans(other).map(move |theirs| (own, theirs)))
    }

    /// Returns the bounds of the result of an operation, for those that addresses are made with.
    pub fn of_result(op: Op, [a, b, c]: [Self; 3]) -> Option<Self> {
        match op {
            Op::Select if a == Self::exactly(0) => Some(c),
            Op::Select if a == Self::exactly(1) => Some(b),
            Op::Select => Self::covering(b.0.into_iter().chain(c.0)),
            Op::Flags(comparison) => {
                // Only N is followed, for the sign of a remainder.
                let result = Self::of_result(if comparison.subtracts { Op::Sub } else { Op::Add }, [a, b, c])?;
                let raised = Self::of_result(Op::Lsl, [result, Self::exactly((64 - comparison.width).into()), c])?;
                let [least, most] = <[u64; 2]>::from(raised.range().into_inner()).map(|end| end >> 63);
                Self::covering([[8 * least, 8 * most + 7]])
            }
            Op::Holds(condition) if *a.range().end() < 16 => {
                Self::covering(a.range().map(|flags| [condition.holds(flags).into(); 2]))
            }
            Op::Equal | Op::Holds(_) | Op::Function(_) => None,
            _ => Self::covering(a.pairs(b).flat_map(|(a, b)| spans_of_result(op, a, b).unwrap_or([ALL; 2]))),
        }
    }
}

/// Returns two spans that cover the results of an operation on two spans, unless nothing is known of those.
fn spans_of_result(op: Op, [min, max]: Span, [low, high]: Span) -> Option<[Span; 2]> {
    let (width, is_constant, amount) = (max - min, low == high, low & 63);
    let scaled = |factor: u64| wrapping(min.wrapping_mul(factor), width.checked_mul(factor)?, u64::MAX);
    match op {
        Op::Add => wrapping(min.wrapping_add(low), width.checked_add(high - low)?, u64::MAX),
        Op::Sub => wrapping(min.wrapping_sub(high), width.checked_add(high - low)?, u64::MAX),
        Op::Mul if is_constant => scaled(low),
        Op::Lsl if is_constant => scaled(1 << amount),
        Op::Lsr if is_constant => Some([[min >> amount, max >> amount]; 2]),
        Op::Asr if is_constant => {
            let halves = [[min, max.min(u64::MAX >> 1)], [min.max(1 << 63), max]];
            let shifted = |half: Span| half.map(|end| (end as i64 >> amount) as u64);
            Some(halves.map(|half| if half[0] <= half[1] { shifted(half) } else { half }))
        }
        Op::And if is_constant && low == ones(low.trailing_ones()) => wrapping(min & low, width, low),
        Op::And if is_constant && low.leading_ones() + low.trailing_zeros() == 64 => Some([[min & low, max & low]; 2]),
        Op::And => Some([[0, max.min(high)]; 2]),
        Op::Or if max == 0 => Some([[low, high]; 2]),
        Op::Or | Op::Xor if high == 0 => Some([[min, max]; 2]),
        Op::Xor if low == u64::MAX => Some([[!max, !min]; 2]),
        _ => None,
    }
}

/// Returns the spans from `start` to `width` beyond it, in numbers that wrap round after `mask`.
fn wrapping(start: u64, width: u64, mask: u64) -> Option<[Span; 2]> {
    let end = start.wrapping_add(width) & mask;
    (width < mask).then_some(if start <= end { [[start, end]; 2] } else { [[0, end], [start, mask]] })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::algebra::Comparison;

    /// Generates a number of any size and sign, and bounds around it that may wrap.
    fn bounded() -> impl Strategy<Value = (u64, Bounds)> {
        (any::<i64>(), any::<[u64; 2]>(), [0..64_u32, 2..64, 2..64]).prop_map(|(value, [below, above], shifts)| {
            let (value, below, above) = ((value >> shifts[0]) as u64, below >> shifts[1], above >> shifts[2]);
            (value, Bounds::covering(wrapping(value.wrapping_sub(below), below + above, u64::MAX).unwrap()).unwrap())
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, ..Default::default() })]

        #[test]
        fn a_result_is_within_its_bounds((a, x) in bounded(), (b, y) in bounded(), low in 0..=64_u32) {
            let constants = [b, ones(low), !ones(low)].map(|constant| (constant, Bounds::exactly(constant)));
            let flags = [(false, 32), (true, 32), (true, 64)].map(|(subtracts, width)| Comparison { subtracts, width });
            let plain = [Op::Add, Op::Sub, Op::Mul, Op::Lsl, Op::Lsr, Op::Asr, Op::And, Op::Or, Op::Xor, Op::Select];
            for op in plain.into_iter().chain(flags.map(Op::Flags)) {
                for (b, y) in constants.into_iter().chain([(b, y)]) {
                    let (bounds, result) = (Bounds::of_result(op, [x, y, x]), op.evaluate([a, b, a]));
                    prop_assert!(bounds.unwrap().and(Bounds::exactly(result.unwrap())).is_some(), "{op:?}");
                }
            }
        }
    }

    #[test]
    fn a_small_index_of_either_sign_stays_near_its_table() {
        let apply = |op, a, constant| Bounds::of_result(op, [a, Bounds::exactly(constant), Bounds::ANY]).unwrap();
        let remainder = Bounds::covering([[0, 7], [(1 << 32) - 7, (1 << 32) - 1]]).unwrap();
        let extended = apply(Op::Asr, apply(Op::Lsl, remainder, 32), 32);
        assert_eq!(apply(Op::Add, apply(Op::Lsl, extended, 3), 1000).range(), 944..=1056);
    }
}
