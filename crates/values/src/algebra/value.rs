//! Symbolic values: an unknown number plus a constant.

use super::op::Word;

/// An unknown number plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    pub class: Class,
    pub offset: u64,
}

/// A set of values that differ from each other by known amounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Class(pub(super) u32);

impl Class {
    /// The class whose unknown is zero, so that an offset in it is the number itself.
    pub const CONSTANTS: Self = Self(0);
}

impl Word for Value {
    const ZERO: Self = Self { class: Class::CONSTANTS, offset: 0 };

    #[inline]
    fn of(constant: u64) -> Self {
        Self { class: Class::CONSTANTS, offset: constant }
    }

    #[inline]
    fn plus(self, constant: u64) -> Self {
        Self { offset: self.offset.wrapping_add(constant), ..self }
    }

    #[inline]
    fn constant(self) -> Option<u64> {
        (self.class == Class::CONSTANTS).then_some(self.offset)
    }
}
