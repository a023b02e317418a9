//! Branch outcomes, many to a word.

use std::fmt;

/// Up to 63 atoms below a set bit. The oldest is bit 0, and a set bit is E: taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atoms(u64);

impl Atoms {
    pub const NONE: Self = Self(1);

    /// `bits` has none set beyond the first `count`.
    pub const fn new(bits: u32, count: u32) -> Self {
        Self(1 << count | bits as u64)
    }

    pub const fn one(taken: bool) -> Self {
        Self::new(taken as u32, 1)
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub const fn len(self) -> u32 {
        self.0.ilog2()
    }

    /// These and then those, which must fit in a word together.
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
    lengths: [u8; 256],
    bits: [u64; 256],
}

impl AtomTable {
    pub const EMPTY: Self = Self { lengths: [0; 256], bits: [0; 256] };

    pub const fn set(&mut self, header: u8, atoms: Atoms) {
        self.lengths[header as usize] = atoms.len() as u8;
        self.bits[header as usize] = atoms.0 ^ 1 << atoms.len();
    }

    /// The atoms of these packets in turn, which must fit in a word.
    #[inline(always)]
    pub fn join<const N: usize>(&self, headers: [u8; N]) -> Atoms {
        let prepend = |newer: u64, header: usize| newer << self.lengths[header] | self.bits[header];
        Atoms(headers.map(usize::from).into_iter().rfold(Atoms::NONE.0, prepend))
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
        { *self }.try_for_each(|taken| f.write_str(if taken { "E" } else { "N" }))
    }
}
