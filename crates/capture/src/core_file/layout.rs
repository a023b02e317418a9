//! Where Linux puts things in the notes of a core.

use std::ops::Range;

use etmdb_core::{Register, aarch64, arm};

use crate::elf_class::Class;

/// The kinds of note, `NT_*`.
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

/// Our segment flag, among those that ELF leaves to the system: what the file lacks of this segment is zero.
pub const PF_ZERO_FILLED: u32 = 0x0010_0000;

/// The offset of the signal in `elf_prstatus`.
pub const PR_CURSIG: usize = 12;

/// The sizes and offsets in the notes of one architecture's cores.
pub struct Layout {
    pub class: Class,
    pub pc: Register,
    /// The size of `elf_prstatus`, and the offset of the thread ID in it.
    pub prstatus_size: usize,
    pub pr_pid: usize,
    /// The places of the fields of `elf_prpsinfo`, which ends with the arguments.
    pub ps_pid: usize,
    pub ps_name: Range<usize>,
    pub ps_arguments: Range<usize>,
    /// The owner, kind and size of each note of a thread's other registers.
    pub register_notes: &'static [(&'static str, u32, usize)],
    /// The registers that a note holds, and their places in it.
    pub registers: fn(u32) -> Vec<(Register, Range<usize>)>,
}

impl Layout {
    pub fn of(class: Class) -> &'static Self {
        match class {
            Class::Arm => &ARM,
            Class::AArch64 => &AARCH64,
        }
    }
}

const AARCH64: Layout = Layout {
    class: Class::AArch64,
    pc: aarch64::PC,
    prstatus_size: 392,
    pr_pid: 32,
    ps_pid: 24,
    ps_name: 40..56,
    ps_arguments: 56..136,
    register_notes: &[("CORE", note::FPREGSET, 528), ("LINUX", note::ARM_TLS, 8), ("LINUX", note::ARM_PAC_MASK, 16)],
    registers: aarch64_registers,
};

const ARM: Layout = Layout {
    class: Class::Arm,
    pc: arm::PC,
    prstatus_size: 148,
    pr_pid: 24,
    ps_pid: 12,
    ps_name: 28..44,
    ps_arguments: 44..124,
    register_notes: &[("LINUX", note::ARM_VFP, 260), ("LINUX", note::ARM_TLS, 4)],
    registers: arm_registers,
};

/// Returns the places of registers of `size` bytes that follow one another from `start`.
fn row(registers: Vec<Register>, start: usize, size: usize) -> impl Iterator<Item = (Register, Range<usize>)> {
    registers.into_iter().zip(0..).map(move |(register, n)| (register, start + n * size..start + (n + 1) * size))
}

fn aarch64_registers(kind: u32) -> Vec<(Register, Range<usize>)> {
    match kind {
        note::PRSTATUS => {
            row((0..31).map(aarch64::x).chain([aarch64::SP, aarch64::PC, aarch64::CPSR]).collect(), 112, 8).collect()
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

fn arm_registers(kind: u32) -> Vec<(Register, Range<usize>)> {
    match kind {
        note::PRSTATUS => row((0..16).map(arm::r).chain([arm::CPSR]).collect(), 72, 4).collect(),
        note::ARM_VFP => row((0..32).map(arm::d).collect(), 0, 8).chain(row(vec![arm::FPSCR], 256, 4)).collect(),
        note::ARM_TLS => row(vec![arm::TPIDRURO], 0, 4).collect(),
        _ => Vec::new(),
    }
}
