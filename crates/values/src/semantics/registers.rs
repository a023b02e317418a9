//! The registers that instructions and system calls act on.

/// An index into a [`RegisterFile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    pub const FPSR: Self = Self(38);
    /// The bits of `cpsr` that last from one instruction to the next, other than NZCV.
    pub const PSTATE: Self = Self(39);
    /// The destination, the source and the length that the prologue of a memory copy or set was given.
    pub const BULK_OPERANDS: [Self; 3] = [Self(40), Self(41), Self(42)];

    /// How many of SVE's predicates are followed.
    pub const PREDICATES: u32 = 4;
    /// How many Z registers are followed beyond their low 128 bits.
    const LONG_VECTORS: u32 = 8;
    /// The 64-bit words in the longest Z register that is followed.
    pub const Z_WORDS: u32 = 8;

    const FIRST_V: u32 = 43;
    const FIRST_P: u32 = Self::FIRST_V + 64;
    const FIRST_IS_LONG: u32 = Self::FIRST_P + Self::PREDICATES;
    const FIRST_Z: u32 = Self::FIRST_IS_LONG + Self::LONG_VECTORS;
    pub const COUNT: usize = (Self::FIRST_Z + Self::LONG_VECTORS * (Self::Z_WORDS - 2)) as usize;

    /// Returns a general register. Number 31 is sp.
    pub const fn x(n: u32) -> Self {
        Self(n as u8)
    }

    /// Returns the low or the high 64 bits of a SIMD and floating-point register.
    pub const fn v(n: u32, half: u32) -> Self {
        Self((Self::FIRST_V + 2 * n + half) as u8)
    }

    /// Returns a predicate, if it is followed.
    pub fn p(n: u32) -> Option<Self> {
        (n < Self::PREDICATES).then(|| Self((Self::FIRST_P + n) as u8))
    }

    /// Returns the register that is 1 if [`Self::z`] holds the upper words of a Z register, and 0 if they are zero.
    ///
    /// Only the first few Z registers have one.
    pub fn z_is_long(n: u32) -> Option<Self> {
        (n < Self::LONG_VECTORS).then(|| Self((Self::FIRST_IS_LONG + n) as u8))
    }

    /// Returns a word of a Z register that has a [`Self::z_is_long`]. Words 0 and 1 are [`Self::v`] instead.
    pub const fn z(n: u32, word: u32) -> Self {
        Self((Self::FIRST_Z + n * (Self::Z_WORDS - 2) + word - 2) as u8)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    pub const fn index(self) -> usize {
        self.0 as usize
    }

    /// Returns the register's DWARF number, if a function must preserve it for its caller.
    pub fn preserved(self) -> Option<u16> {
        let vector = (8..16).find(|&n| Self::v(n, 0) == self).map(|n| 64 + n as u16);
        if (19..=30).contains(&self.0) { Some(self.0.into()) } else { vector }
    }
}

/// One item for each [`Reg`].
pub type RegisterFile<T> = [T; Reg::COUNT];
