//! Virtual addresses.

use std::fmt;
use std::ops::{Add, Sub};

use serde::{Serialize, Serializer};

/// A virtual address in the traced program. Arithmetic wraps, as the core's does.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

impl Address {
    /// Returns the address that is `bytes` further on, or further back if `bytes` is negative.
    #[inline]
    pub fn offset(self, bytes: i64) -> Self {
        Self(self.0.wrapping_add_signed(bytes))
    }
}

impl Add<u64> for Address {
    type Output = Self;

    #[inline]
    fn add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl Sub<u64> for Address {
    type Output = Self;

    #[inline]
    fn sub(self, bytes: u64) -> Self {
        Self(self.0.wrapping_sub(bytes))
    }
}

impl Sub for Address {
    type Output = u64;

    #[inline]
    fn sub(self, other: Self) -> u64 {
        self.0.wrapping_sub(other.0)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Address {
    /// Writes it as a string, since readers of JSON round large numbers.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Parses a number as people write addresses: in hex after `0x`, and otherwise in decimal.
///
/// `00400000` is refused: it is hex in a list of mappings, and octal to debuggers and OpenCSD.
pub fn parse_number(text: &str) -> Option<u64> {
    match text.trim().split_at_checked(2) {
        Some(("0x" | "0X", digits)) => u64::from_str_radix(digits, 16).ok(),
        _ => text.trim().parse().ok().filter(|&number| number < 8 || !text.trim().starts_with('0')),
    }
}
