//! The whole seconds of the kernel's clocks, as the vDSO reads them.

use std::sync::Arc;

/// The words of the vDSO's data that count seconds, at one moment. They only ever grow, so one that is the same at two
/// moments had that value in between.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Seconds(Arc<[(u64, u64)]>);

impl Seconds {
    /// Returns the address and the value of each word.
    pub fn words(&self) -> &[(u64, u64)] {
        &self.0
    }

    /// Returns the value of the word at an address, if that is one of them.
    pub fn at(&self, address: u64) -> Option<u64> {
        self.0.iter().find(|&&(own, _)| own == address).map(|&(_, value)| value)
    }
}

impl FromIterator<(u64, u64)> for Seconds {
    fn from_iter<T: IntoIterator<Item = (u64, u64)>>(words: T) -> Self {
        Self(words.into_iter().collect())
    }
}
