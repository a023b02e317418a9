//! Where Linux puts things in the notes of an AArch64 core, and in `arm` those of a 32-bit one.

use std::ops::Range;

use gdbstub_target::{Register, aarch64};

/// `NT_*`
pub mod note {
    pub const PRSTATUS: u32 = 1;
    pub const FPREGSET: u32 = 2;
    pub const PRPSINFO: u32 = 3;
    pub const AUXV: u32 = 6;
    pub const ARM_VFP: u32 = 0x400;
    pub const ARM_TLS: u32 = 0x401;
    pub const ARM_PAC_MASK: u32 = 0x406;
    pub const SIGINFO: u32 = 0x5349_4749;
    pub const FILE: u32 = 0x4649_4c45;
}

/// Ours, among the flags that ELF leaves to the system: what the file lacks of this segment is zero.
pub const PF_ZERO_FILLED: u32 = 0x0010_0000;

/// In `elf_prstatus`.
pub const PRSTATUS_SIZE: usize = 392;
pub const PR_CURSIG: usize = 12;
pub const PR_PID: usize = 32;
const PR_REG: usize = 112;

/// In `elf_prpsinfo`.
pub const PRPSINFO_SIZE: usize = 136;
pub const PS_PID: usize = 24;
pub const PS_NAME: Range<usize> = 40..56;
pub const PS_ARGUMENTS: Range<usize> = 56..136;

fn row(registers: Vec<Register>, start: usize, size: usize) -> impl Iterator<Item = (Register, Range<usize>)> {
    registers.into_iter().zip(0..).map(move |(register, n)| (register, start + n * size..start + (n + 1) * size))
}

/// The registers that a note holds, and their places in it.
pub fn registers(kind: u32) -> Vec<(Register, Range<usize>)> {
    match kind {
        note::PRSTATUS => {
            row((0..31).map(aarch64::x).chain([aarch64::SP, aarch64::PC, aarch64::CPSR]).collect(), PR_REG, 8).collect()
        }
        note::FPREGSET => {
            let status = row(vec![aarch64::FPSR, aarch64::FPCR], 512, 4);
            row((0..32).map(aarch64::v).collect(), 0, 16).chain(status).collect()
        }
        note::ARM_TLS => row(vec![aarch64::TPIDR], 0, 8).collect(),
        note::ARM_PAC_MASK => row(vec![aarch64::PAUTH_DMASK, aarch64::PAUTH_CMASK], 0, 8).collect(),
        _ => Vec::new(),
    }
}

pub mod arm {
    use std::ops::Range;

    use gdbstub_target::{Register, arm};

    use super::{note, row};

    pub const PR_PID: usize = 24;
    const PR_REG: usize = 72;
    pub const PS_PID: usize = 12;
    pub const PS_NAME: Range<usize> = 28..44;

    pub fn registers(kind: u32) -> Vec<(Register, Range<usize>)> {
        match kind {
            note::PRSTATUS => row((0..16).map(arm::r).chain([arm::CPSR]).collect(), PR_REG, 4).collect(),
            note::ARM_VFP => row((0..32).map(arm::d).collect(), 0, 8).chain(row(vec![arm::FPSCR], 256, 4)).collect(),
            _ => Vec::new(),
        }
    }
}
