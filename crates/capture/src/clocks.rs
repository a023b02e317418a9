//! The kernel's clocks, as the vDSO reads them.

use std::ops::RangeInclusive;
use std::sync::Arc;

/// Some words of the vDSO's data at one moment, in the order of their addresses. Each counts seconds, unless it comes
/// straight after one that does. It then has the nanoseconds of that clock's last tick.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Clocks(Arc<[(u64, u64)]>);

impl Clocks {
    /// Returns the address and the value of each word.
    pub fn words(&self) -> &[(u64, u64)] {
        &self.0
    }

    /// Returns the values that the word at an address can have had from this moment to a later one.
    pub fn values_until(&self, later: &Self, address: u64) -> Option<RangeInclusive<u64>> {
        let ((second, first), (later_second, last)) = (self.word(address)?, later.word(address)?);
        (second == later_second && first <= last).then_some(first..=last)
    }

    /// Returns the value of a word, after the second that it is a fraction of, if it is one.
    fn word(&self, address: u64) -> Option<(Option<u64>, u64)> {
        let mut last_seconds: Option<(u64, u64)> = None;
        for &(own, value) in self.words() {
            let second = last_seconds.filter(|&(at, _)| at.checked_add(8) == Some(own)).map(|(_, second)| second);
            if own == address {
                return Some((second, value));
            }
            last_seconds = second.is_none().then_some((own, value));
        }
        None
    }
}

impl FromIterator<(u64, u64)> for Clocks {
    fn from_iter<T: IntoIterator<Item = (u64, u64)>>(words: T) -> Self {
        Self(words.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fraction_is_known_only_within_one_second() {
        let at = |second, fraction| Clocks::from_iter([(0x20, second), (0x28, fraction), (0x30, 7)]);
        assert_eq!(at(5, 400).values_until(&at(5, 800), 0x28), Some(400..=800));
        assert_eq!(at(5, 400).values_until(&at(6, 400), 0x28), None);
        assert_eq!(at(5, 400).values_until(&at(6, 0), 0x20), Some(5..=6));
        assert_eq!(at(5, 400).values_until(&at(6, 0), 0x30), Some(7..=7));
        assert_eq!(at(6, 0).values_until(&at(5, 0), 0x20), None);
    }
}
