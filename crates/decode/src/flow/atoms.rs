//! Branch outcomes, many to a word.

use std::fmt;

/// Up to 63 atoms below a set bit. The oldest is bit 0, and a set bit is E: taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atoms(u64);

impl Atoms {
    pub const NONE: Self = Self(1);

    /// Makes `count` atoms of `bits`, which has none set beyond those.
    #[inline]
    pub const fn new(bits: u32, count: u32) -> Self {
        Self(1 << count | bits as u64)
    }

    #[inline]
    pub const fn one(taken: bool) -> Self {
        Self::new(taken as u32, 1)
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    #[inline]
    pub const fn len(self) -> u32 {
        self.0.ilog2()
    }

    /// Returns these atoms followed by `newer`. They must fit in a word together.
    #[inline]
    pub fn then(self, newer: Self) -> Self {
        Self(self.0 ^ 1 << self.len() | newer.0 << self.len())
    }

    /// Drops the oldest `count`, of which there must be as many.
    #[inline]
    pub fn without(self, count: u32) -> Self {
        Self(self.0 >> count)
    }
}

/// The atoms of each of a protocol's one-byte packets, in a form that is quick to join.
pub struct AtomTable {
    /// For each header, `scales` has two to the power of its number of atoms, and `bits` the atoms.
    /// Any other header has 0 and 1, and so wipes what follows it.
    scales: [i64; 256],
    bits: [i64; 256],
}

impl AtomTable {
    pub const EMPTY: Self = Self { scales: [0; 256], bits: [1; 256] };

    pub const fn set(&mut self, header: u8, atoms: Atoms) {
        self.scales[header as usize] = 1 << atoms.len();
        self.bits[header as usize] = (atoms.0 ^ 1 << atoms.len()) as i64;
    }

    #[inline(always)]
    pub fn get(&self, header: u8) -> Atoms {
        Atoms((self.bits[usize::from(header)] | self.scales[usize::from(header)]) as u64)
    }

    /// Returns the atoms of the packets that `bytes` starts with. `None` if the bytes may hold more than fit in a word.
    ///
    /// It reads them all, because a loop that ended with the atoms would be mispredicted.
    #[inline(always)]
    pub fn join(&self, bytes: &[u8; 8]) -> Option<Atoms> {
        let prepend = |newer: i64, &header: &u8| {
            Some(newer.checked_mul(self.scales[usize::from(header)])? | self.bits[usize::from(header)])
        };
        bytes.iter().try_rfold(1, prepend).map(|joined| Atoms(joined as u64))
    }
}

impl Iterator for Atoms {
    type Item = bool;

    #[inline(always)]
    fn next(&mut self) -> Option<bool> {
        if self.is_empty() {
            return None;
        }
        let taken = self.0 & 1 != 0;
        self.0 >>= 1;
        Some(taken)
    }
}

impl fmt::Display for Atoms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for taken in *self {
            f.write_str(if taken { "E" } else { "N" })?;
        }
        Ok(())
    }
}
