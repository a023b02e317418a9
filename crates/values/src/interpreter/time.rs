//! Points in time within one window.

/// A point in a window. The kernel may act between any two instructions, so each instruction has two points.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u32);

impl Time {
    /// Returns the time at which this many instructions have run.
    pub fn after(instructions: u64) -> Self {
        Self(2 * instructions as u32)
    }

    /// Returns the time at which this many instructions have run, and the kernel has done what it does before the next.
    pub fn ready(instructions: u64) -> Self {
        Self(2 * instructions as u32 + 1)
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// Returns how many instructions came before the one that acts at this time, and whether it is the kernel that
    /// acts, just before it.
    pub fn instruction(self) -> (u64, bool) {
        ((self.0.saturating_sub(1) / 2).into(), self.0 % 2 == 1)
    }
}
