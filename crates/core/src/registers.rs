//! Register sets in which any register may be unavailable.

use serde::{Deserialize, Serialize};

/// The architecture of a process, which decides its registers and the size of its pointers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Architecture {
    /// 64-bit Arm, with the registers of [`aarch64`].
    AArch64 {
        /// Whether to offer the masks with which a debugger strips signed return addresses.
        pointer_authentication: bool,
    },
    /// 32-bit Arm, with the registers of [`arm`].
    Arm,
}

impl Architecture {
    /// AArch64 with no optional feature.
    pub const BASE_AARCH64: Self = Self::AArch64 { pointer_authentication: false };

    /// Whether this is 32-bit Arm, which runs A32 and T32 code.
    #[inline]
    pub const fn is_aarch32(self) -> bool {
        match self {
            Self::AArch64 { .. } => false,
            Self::Arm => true,
        }
    }

    /// Returns the size of a pointer, in bytes.
    #[inline]
    pub const fn pointer_size(self) -> usize {
        match self {
            Self::AArch64 { .. } => 8,
            Self::Arm => 4,
        }
    }

    /// Returns the program counter.
    #[inline]
    pub const fn pc(self) -> Register {
        match self {
            Self::AArch64 { .. } => aarch64::PC,
            Self::Arm => arm::PC,
        }
    }

    /// Returns the stack pointer.
    #[inline]
    pub const fn sp(self) -> Register {
        match self {
            Self::AArch64 { .. } => aarch64::SP,
            Self::Arm => arm::SP,
        }
    }

    /// Returns the link register.
    #[inline]
    pub const fn lr(self) -> Register {
        match self {
            Self::AArch64 { .. } => aarch64::LR,
            Self::Arm => arm::LR,
        }
    }

    /// Returns the register that leads to thread-local storage.
    #[inline]
    pub const fn thread_pointer(self) -> Register {
        match self {
            Self::AArch64 { .. } => aarch64::TPIDR,
            Self::Arm => arm::TPIDRURO,
        }
    }

    /// Returns the frame pointer. 32-bit Arm has no single one: A32 code uses `r11`, and T32 code `r7`.
    #[inline]
    pub const fn fp(self) -> Option<Register> {
        match self {
            Self::AArch64 { .. } => Some(aarch64::FP),
            Self::Arm => None,
        }
    }
}

/// A register, by its number in the target description.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Register(pub u16);

/// The registers of [`Architecture::AArch64`].
pub mod aarch64 {
    use super::Register;

    /// Returns general-purpose register `x0` to `x30`.
    #[inline]
    pub const fn x(n: u16) -> Register {
        assert!(n <= 30);
        Register(n)
    }
    /// Returns SIMD and floating-point register `v0` to `v31`.
    #[inline]
    pub const fn v(n: u16) -> Register {
        assert!(n <= 31);
        Register(34 + n)
    }
    /// The frame pointer, `x29`.
    pub const FP: Register = x(29);
    /// The link register, `x30`.
    pub const LR: Register = x(30);
    /// The stack pointer.
    pub const SP: Register = Register(31);
    /// The program counter.
    pub const PC: Register = Register(32);
    /// PSTATE, under the name that target descriptions give it.
    pub const CPSR: Register = Register(33);
    /// The floating-point status register.
    pub const FPSR: Register = Register(66);
    /// The floating-point control register.
    pub const FPCR: Register = Register(67);
    /// The thread pointer, TPIDR_EL0.
    pub const TPIDR: Register = Register(68);
    /// The bits of a data pointer that hold its authentication code.
    pub const PAUTH_DMASK: Register = Register(69);
    /// The bits of a code pointer that hold its authentication code.
    pub const PAUTH_CMASK: Register = Register(70);
}

/// The registers of [`Architecture::Arm`].
pub mod arm {
    use super::Register;

    /// Returns general-purpose register `r0` to `r15`.
    #[inline]
    pub const fn r(n: u16) -> Register {
        assert!(n <= 15);
        Register(n)
    }
    /// Returns floating-point register `d0` to `d31`.
    #[inline]
    pub const fn d(n: u16) -> Register {
        assert!(n <= 31);
        Register(17 + n)
    }
    /// The stack pointer, `r13`.
    pub const SP: Register = r(13);
    /// The link register, `r14`.
    pub const LR: Register = r(14);
    /// The program counter, `r15`.
    pub const PC: Register = r(15);
    /// The program status register. A debugger needs it to disassemble and to unwind.
    pub const CPSR: Register = Register(16);
    /// The bit of [`CPSR`] that is set in Thumb state.
    pub const CPSR_THUMB: u32 = 1 << 5;
    /// The floating-point status and control register.
    pub const FPSCR: Register = Register(49);
    /// The thread pointer.
    pub const TPIDRURO: Register = Register(50);
}

/// The registers of one thread. Those never set are unavailable.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registers(Vec<Option<u128>>);

impl Registers {
    /// Returns the value of a register, if it is known.
    #[inline]
    pub fn get(&self, register: Register) -> Option<u128> {
        self.0.get(usize::from(register.0)).copied().flatten()
    }

    /// Returns the low 64 bits of a register, if it is known.
    #[inline]
    pub fn get_u64(&self, register: Register) -> Option<u64> {
        self.get(register).map(|value| value as u64)
    }

    /// Makes a register unavailable.
    pub fn forget(&mut self, register: Register) {
        if let Some(value) = self.0.get_mut(usize::from(register.0)) {
            *value = None;
        }
    }

    /// Makes a register known.
    pub fn set(&mut self, register: Register, value: impl Into<u128>) {
        let index = usize::from(register.0);
        if self.0.len() <= index {
            self.0.resize(index + 1, None);
        }
        self.0[index] = Some(value.into());
    }
}
