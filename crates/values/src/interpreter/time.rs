//! Points in time within one window.

/// A point in a window. The kernel may act between any two instructions, so each has two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u32);

impl Time {
    /// When this many instructions have run.
    pub fn after(instructions: u64) -> Self {
        Self(2 * instructions as u32)
    }

    /// When, besides, the kernel has done what it does before the next.
    pub fn ready(instructions: u64) -> Self {
        Self(2 * instructions as u32 + 1)
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// How many instructions came before the one that acts at this time, and whether the kernel does so first.
    pub fn instruction(self) -> (u64, bool) {
        ((self.0.saturating_sub(1) / 2).into(), self.0 % 2 == 1)
    }
}
