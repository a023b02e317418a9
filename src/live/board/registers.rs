//! The registers of a stopped AArch64 thread.

use std::ops::Range;

use gdbstub_target::{Error, Register, Registers, Result, ThreadId, aarch64};

use super::sys::{Regset, read_regset, write_regset};
use crate::image::Address;

/// `struct user_pt_regs`: x0 to x30, sp, pc and pstate, in GDB's order.
const GENERAL_SIZE: usize = 34 * 8;
/// `struct user_fpsimd_state`: v0 to v31, fpsr, fpcr and padding.
const FLOATING_POINT_SIZE: usize = 33 * 16;

fn read_set(thread: ThreadId, set: Regset) -> nix::Result<Vec<u8>> {
    match set {
        Regset::General => read_regset::<GENERAL_SIZE>(thread, set).map(Vec::from),
        Regset::FloatingPoint => read_regset::<FLOATING_POINT_SIZE>(thread, set).map(Vec::from),
        Regset::PointerAuthenticationMasks => read_regset::<16>(thread, set).map(Vec::from),
        _ => read_regset::<8>(thread, set).map(Vec::from),
    }
}

/// Each register of a set, and the bytes that hold it.
fn layout(set: Regset) -> Vec<(Register, Range<usize>)> {
    let slot = |register, index: u16, size: usize| (register, usize::from(index) * size..usize::from(index + 1) * size);
    match set {
        Regset::General => {
            let rest = [slot(aarch64::SP, 31, 8), slot(aarch64::PC, 32, 8), slot(aarch64::CPSR, 66, 4)];
            (0..31).map(|n| slot(aarch64::x(n), n, 8)).chain(rest).collect()
        }
        Regset::FloatingPoint => {
            let rest = [slot(aarch64::FPSR, 128, 4), slot(aarch64::FPCR, 129, 4)];
            (0..32).map(|n| slot(aarch64::v(n), n, 16)).chain(rest).collect()
        }
        Regset::ThreadPointer => vec![slot(aarch64::TPIDR, 0, 8)],
        Regset::PointerAuthenticationMasks => vec![slot(aarch64::PAUTH_DMASK, 0, 8), slot(aarch64::PAUTH_CMASK, 1, 8)],
        Regset::Breakpoints | Regset::Watchpoints => Vec::new(),
    }
}

const SETS: [Regset; 4] =
    [Regset::General, Regset::FloatingPoint, Regset::ThreadPointer, Regset::PointerAuthenticationMasks];

/// The sets that the core lacks are left unavailable.
pub fn read(thread: ThreadId) -> Result<Registers> {
    let mut registers = Registers::default();
    for set in SETS {
        let bytes = match (read_set(thread, set), set) {
            (Ok(bytes), _) => bytes,
            (Err(cause), Regset::General) => return Err(failure(thread, cause)),
            (Err(_), _) => continue,
        };
        for (register, range) in layout(set) {
            let mut value = [0; 16];
            value[..range.len()].copy_from_slice(&bytes[range]);
            registers.set(register, u128::from_le_bytes(value));
        }
    }
    Ok(registers)
}

pub fn write(thread: ThreadId, register: Register, value: u128) -> Result<()> {
    let find = |set| Some((set, layout(set).into_iter().find(|(other, _)| *other == register)?.1));
    let (set, range) = SETS.into_iter().find_map(find).ok_or(Error::Unsupported)?;
    let mut bytes = read_set(thread, set).map_err(|cause| failure(thread, cause))?;
    let value = &value.to_le_bytes()[..range.len()];
    // GDB writes back registers that it has not changed. The masks are read-only, and a write to a vector register
    // clears the rest of the SVE state.
    if bytes[range.clone()] == *value {
        return Ok(());
    }
    bytes[range].copy_from_slice(value);
    write_regset(thread, set, &bytes).map_err(|cause| failure(thread, cause))
}

fn failure(thread: ThreadId, cause: nix::Error) -> Error {
    Error::Failed(format!("cannot access the registers of thread {thread}: {}", cause.desc()))
}

pub fn pc(thread: ThreadId) -> nix::Result<Address> {
    let bytes = read_regset::<GENERAL_SIZE>(thread, Regset::General)?;
    Ok(Address(u64::from_le_bytes(bytes.as_chunks().0[32])))
}

pub fn has_pointer_authentication(thread: ThreadId) -> bool {
    read_set(thread, Regset::PointerAuthenticationMasks).is_ok()
}

/// Makes the next single step execute an instruction. A step over a system call leaves PSTATE.SS clear, so the next
/// would trap at once; the kernel sets it again when the registers are written.
pub fn arm_step(thread: ThreadId) -> nix::Result<()> {
    write_regset(thread, Regset::General, &read_set(thread, Regset::General)?)
}
