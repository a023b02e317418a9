//! A 64-bit number of which only some bits are known.

/// The bits of an address that count. The core ignores the top byte.
pub const UNTAGGED: u64 = ones(56);

/// Returns a mask of the low `count` bits.
pub const fn ones(count: u32) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}

/// The bits of a number that are known, and their values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KnownBits {
    /// The known bits. It is zero wherever the number is not known.
    pub value: u64,
    /// A mask of the bits that are known.
    pub known: u64,
}

impl KnownBits {
    pub const UNKNOWN: Self = Self { value: 0, known: 0 };

    pub const fn new(value: u64, known: u64) -> Self {
        Self { value: value & known, known }
    }

    pub const fn exactly(value: u64) -> Self {
        Self { value, known: u64::MAX }
    }

    /// Returns what is known of any number up to `limit`, which is its leading zeros.
    pub fn at_most(limit: u64) -> Self {
        Self::new(0, !ones(64 - limit.leading_zeros()))
    }

    /// Returns the number, if all of it is known.
    pub fn exact(self) -> Option<u64> {
        (self.known == u64::MAX).then_some(self.value)
    }

    /// Returns the bits under a mask, if all of those are known.
    pub fn exact_within(self, mask: u64) -> Option<u64> {
        (self.known & mask == mask).then_some(self.value & mask)
    }

    /// Returns a mask of the bits that are known to be zero.
    pub fn zeros(self) -> u64 {
        self.known & !self.value
    }

    pub fn min(self) -> u64 {
        self.value
    }

    pub fn max(self) -> u64 {
        self.value | !self.known
    }

    /// Forgets the bits outside `mask`.
    pub fn within(self, mask: u64) -> Self {
        Self::new(self.value, self.known & mask)
    }

    /// Whether the two disagree on a bit that both know.
    pub fn differs_from(self, other: Self) -> bool {
        (self.value ^ other.value) & self.known & other.known != 0
    }

    /// Returns what both say of one number. They must not differ.
    pub fn with(self, other: Self) -> Self {
        Self { value: self.value | other.value, known: self.known | other.known }
    }

    /// Returns what holds of a number that is one of the two.
    pub fn either(self, other: Self) -> Self {
        Self::new(self.value, self.known & other.known & !(self.value ^ other.value))
    }

    /// Returns what is known of a sum.
    ///
    /// A bit is known if its operands are, and its carry is the same for the least sum as for the greatest.
    pub fn plus(self, other: Self) -> Self {
        let (least, greatest) = (self.min().wrapping_add(other.min()), self.max().wrapping_add(other.max()));
        Self::new(least, self.known & other.known & !(least ^ greatest))
    }

    pub fn minus(self, other: Self) -> Self {
        let (least, greatest) = (self.min().wrapping_sub(other.max()), self.max().wrapping_sub(other.min()));
        Self::new(least, self.known & other.known & !(least ^ greatest))
    }

    pub fn times(self, other: Self) -> Self {
        let zeros = self.zeros().trailing_ones() + other.zeros().trailing_ones();
        let low = self.known.trailing_ones().min(other.known.trailing_ones()).max(zeros);
        let least = self.min().wrapping_mul(other.min());
        let shared = |greatest: u64| Self::new(least, Self::at_most(least ^ greatest).known);
        let high = self.max().checked_mul(other.max()).map_or(Self::UNKNOWN, shared);
        Self::new(self.value.wrapping_mul(other.value), ones(low)).with(high)
    }

    pub fn and(self, other: Self) -> Self {
        let value = self.value & other.value;
        Self { value, known: value | self.zeros() | other.zeros() }
    }

    pub fn or(self, other: Self) -> Self {
        let value = self.value | other.value;
        Self { value, known: value | self.known & other.known }
    }

    pub fn xor(self, other: Self) -> Self {
        Self::new(self.value ^ other.value, self.known & other.known)
    }

    /// Shifts left. The bits that come in are not known.
    pub fn moved_left(self, amount: u32) -> Self {
        Self { value: self.value << amount, known: self.known << amount }
    }

    /// Shifts right. The bits that come in are not known.
    pub fn moved_right(self, amount: u32) -> Self {
        Self { value: self.value >> amount, known: self.known >> amount }
    }

    /// Returns the byte with this index, if all of it is known.
    pub fn byte(self, index: u32) -> Option<u8> {
        ((self.known >> (8 * index)) as u8 == 0xff).then_some((self.value >> (8 * index)) as u8)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Generates a number with most of its bits known, since a random mask would leave nothing of a sum to check.
    fn partly_known() -> impl Strategy<Value = (u64, KnownBits)> {
        (any::<u64>(), 0..64_u32, any::<[u64; 3]>(), 0..64_u32).prop_map(|(value, small, [a, b, c], shift)| {
            (value >> small, KnownBits::new(value >> small, !((a & b & c) >> shift)))
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, ..Default::default() })]

        #[test]
        fn what_is_known_of_a_result_is_true((a, x) in partly_known(), (b, y) in partly_known()) {
            let results = [
                (x.plus(y), a.wrapping_add(b)),
                (x.minus(y), a.wrapping_sub(b)),
                (x.times(y), a.wrapping_mul(b)),
                (x.and(y), a & b),
                (x.or(y), a | b),
                (x.xor(y), a ^ b),
                (x.either(y), a),
            ];
            for (index, (bits, value)) in results.into_iter().enumerate() {
                prop_assert!(!bits.differs_from(KnownBits::exactly(value)), "operation {index}");
            }
        }
    }
}
