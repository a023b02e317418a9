//! Finds out what a program reads from the system registers that never change, by running one that reads them all.

use std::collections::BTreeMap;
use std::env;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::{self, Command, Stdio};
use std::thread::{self, JoinHandle};

use etmdb_capture::{Class, VECTOR_LENGTH, executable};
use etmdb_core::Address;
use nix::sys::memfd::{MFdFlags, memfd_create};

const START: Address = Address(0x40_0100);
const DCZID: u32 = name(3, 0, 0, 7);

/// The handler of SIGILL. It skips the MRS of a register that the CPU lacks, and the store of its value.
const HANDLER: [u32; 4] = [
    0xf941_1fe3, // ldr x3, [sp, #568]
    0x9100_2063, // add x3, x3, #8
    0xf901_1fe3, // str x3, [sp, #568]
    0xd65f_03c0, // ret
];

/// Installs the handler, which is just before this, and points x20 at a buffer.
const PROLOGUE: [u32; 11] = [
    0x10ff_ff80, // adr x0, . - 16
    0xd140_07ff, // sub sp, sp, #4096
    0x9100_03f4, // mov x20, sp
    0xa900_7fe0, // stp x0, xzr, [sp]
    0xa901_7fff, // stp xzr, xzr, [sp, #16]
    0xd280_0080, // mov x0, #SIGILL
    0x9100_03e1, // mov x1, sp
    0xd280_0002, // mov x2, #0
    0xd280_0103, // mov x3, #8
    0xd280_10c8, // mov x8, #rt_sigaction
    0xd400_0001, // svc #0
];

/// Writes the buffer to standard output, and exits.
const EPILOGUE: [u32; 7] = [
    0xd280_0020, // mov x0, #1
    0x9100_03e1, // mov x1, sp
    0xcb01_0282, // sub x2, x20, x1
    0xd280_0808, // mov x8, #write
    0xd400_0001, // svc #0
    0xd280_0bc8, // mov x8, #exit_group
    0xd400_0001, // svc #0
];

/// The values of the registers, by bits 19 to 5 of MRS.
#[derive(Default)]
pub struct SystemRegisters {
    probe: Option<JoinHandle<Option<BTreeMap<u32, u64>>>>,
    values: BTreeMap<u32, u64>,
}

impl SystemRegisters {
    /// Starts to find them out in the background, for the QEMU and the CPU model of `qemu`.
    pub fn probe(qemu: &Command) -> Self {
        let mut command = Command::new(qemu.get_program());
        let arguments: Vec<_> = qemu.get_args().collect();
        command.args(arguments.windows(2).filter(|pair| pair[0] == "-cpu").flatten());
        // The others would have it write over the program's logs, or wait for a debugger.
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"QEMU_") && name != "QEMU_CPU" {
                command.env_remove(name);
            }
        }
        Self { probe: thread::Builder::new().spawn(|| run(command)).ok(), values: BTreeMap::new() }
    }

    /// Returns the values, or none if they could not be found out.
    pub fn get(&mut self) -> &BTreeMap<u32, u64> {
        if let Some(probe) = self.probe.take() {
            self.values = probe.join().ok().flatten().unwrap_or_default();
        }
        &self.values
    }

    /// Returns how many bytes DC ZVA clears, or else the usual number.
    pub fn zeroed_bytes(&mut self) -> u32 {
        self.get().get(&DCZID).map_or(64, |id| 4 << (id & 0xf))
    }
}

fn run(mut qemu: Command) -> Option<BTreeMap<u32, u64>> {
    let mut file = File::from(memfd_create("etmdb-probe", MFdFlags::MFD_CLOEXEC).ok()?);
    file.write_all(&program()).ok()?;
    qemu.arg(format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()));
    let output = qemu.stdin(Stdio::null()).output().ok()?.stdout;
    let words: Vec<u64> = output.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    Some(words.as_chunks().0.iter().map(|&[name, value]| (name as u32, value)).collect())
}

const fn name(op1: u32, crn: u32, crm: u32, op2: u32) -> u32 {
    1 << 14 | op1 << 11 | crn << 7 | crm << 3 | op2
}

/// Returns the names of the registers.
fn names() -> impl Iterator<Item = u32> {
    let (midr, mpidr, revidr) = (name(0, 0, 0, 0), name(0, 0, 0, 5), name(0, 0, 0, 6));
    let (ctr, cntfrq) = (name(3, 0, 0, 1), name(3, 14, 0, 0));
    let id_aa64 = name(0, 0, 4, 0)..=name(0, 0, 7, 7);
    [midr, mpidr, revidr, ctr, DCZID, cntfrq, VECTOR_LENGTH].into_iter().chain(id_aa64)
}

/// Returns an ELF file that writes the name and the value of each register, in 64 bits each.
fn program() -> Vec<u8> {
    let read = |name: u32| {
        const RDVL_X0_1: u32 = 0x04bf_5020;
        let mrs_x0 = 0xd530_0000 | name << 5;
        [
            0xd280_0001 | name << 5, // mov x1, #name
            if name == VECTOR_LENGTH { RDVL_X0_1 } else { mrs_x0 },
            0xa881_0281, // stp x1, x0, [x20], #16
        ]
    };
    let code = HANDLER.into_iter().chain(PROLOGUE).chain(names().flat_map(read)).chain(EPILOGUE);
    let code: Vec<u8> = code.flat_map(u32::to_le_bytes).collect();
    executable(Class::AArch64, START, &code, &[], START + size_of_val(&HANDLER) as u64)
}
