//! Instruction numbers.

use std::fmt;
use std::ops::{Add, Sub};

/// The moment just before the instruction with this number, in one thread. Numbers are never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct Position(pub u64);

impl Position {
    /// The position of a thread's first instruction.
    pub const FIRST: Self = Self(1);
}

impl Add<u64> for Position {
    type Output = Self;

    fn add(self, instructions: u64) -> Self {
        Self(self.0.saturating_add(instructions))
    }
}

impl Sub<u64> for Position {
    type Output = Self;

    fn sub(self, instructions: u64) -> Self {
        Self(self.0.saturating_sub(instructions))
    }
}

impl Sub for Position {
    type Output = u64;

    fn sub(self, earlier: Self) -> u64 {
        self.0 - earlier.0
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
