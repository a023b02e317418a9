//! The registers that instructions and system calls act on.

/// An index into a [`RegisterFile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reg(pub u8);

impl Reg {
    pub const LR: Self = Self(30);
    pub const SP: Self = Self(31);
    pub const NZCV: Self = Self(32);
    pub const FPCR: Self = Self(33);
    pub const TPIDR: Self = Self(34);
    pub const DCZID: Self = Self(35);
    /// The first argument of the last system call, whose result has taken its place in x0.
    pub const ORIG_X0: Self = Self(36);
    /// How many system calls the thread has made, as the log that recorded them counts.
    pub const SYSCALL_COUNT: Self = Self(37);
    pub const COUNT: usize = 38 + 64;

    /// Returns a general register. Number 31 is sp.
    pub const fn x(n: u32) -> Self {
        Self(n as u8)
    }

    /// Returns the low or the high 64 bits of a SIMD and floating-point register.
    pub const fn v(n: u32, half: u32) -> Self {
        Self((38 + 2 * n + half) as u8)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    pub fn index(self) -> usize {
        self.0.into()
    }

    /// Returns the register's DWARF number, if a function must preserve it for its caller.
    pub fn preserved(self) -> Option<u16> {
        let vector = (8..16).find(|&n| Self::v(n, 0) == self).map(|n| 64 + n as u16);
        if (19..=30).contains(&self.0) { Some(self.0.into()) } else { vector }
    }
}

/// One item for each [`Reg`].
pub type RegisterFile<T> = [T; Reg::COUNT];
