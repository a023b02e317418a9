//! The registers of a stopped thread.

use std::ops::Range;

use etmdb_core::{Address, Architecture, Register, Registers, ThreadId, aarch64, arm};

use super::error::BoardError;
use super::execution_state::ExecutionState;
use super::next_pc::Cpsr;
use super::sys::{ArmWord, Regset, read_regset, read_word, write_regset};
use crate::{Error, Result};

/// `struct user_pt_regs`: x0 to x30, sp, pc and pstate, in the order of our register numbers.
const GENERAL_SIZE: usize = 34 * 8;
/// `struct user_fpsimd_state`: v0 to v31, fpsr, fpcr and padding.
const FLOATING_POINT_SIZE: usize = 33 * 16;

/// The 32-bit `struct pt_regs`: r0 to r15, cpsr and the first argument of a system call.
const ARM_GENERAL_SIZE: usize = 18 * 4;
/// `struct user_vfp`: d0 to d31 and fpscr.
const VFP_SIZE: usize = 32 * 8 + 4;

fn read_set(thread: ThreadId, set: Regset, state: ExecutionState) -> nix::Result<Vec<u8>> {
    match (set, state) {
        (Regset::General, ExecutionState::AArch32) => read_regset::<ARM_GENERAL_SIZE>(thread, set).map(Vec::from),
        (Regset::General, ExecutionState::AArch64) => read_regset::<GENERAL_SIZE>(thread, set).map(Vec::from),
        (Regset::FloatingPoint, _) => read_regset::<FLOATING_POINT_SIZE>(thread, set).map(Vec::from),
        (Regset::Vfp, _) => read_regset::<VFP_SIZE>(thread, set).map(Vec::from),
        (Regset::PointerAuthenticationMasks, _) => read_regset::<16>(thread, set).map(Vec::from),
        // The one set left is the thread pointer.
        _ if cfg!(target_arch = "arm") => {
            read_word(thread, ArmWord::ThreadPointer).map(|word| word.to_le_bytes().into())
        }
        (_, ExecutionState::AArch32) => read_regset::<4>(thread, set).map(Vec::from),
        (_, ExecutionState::AArch64) => read_regset::<8>(thread, set).map(Vec::from),
    }
}

/// The registers of a set, each with the bytes that hold it.
type Places = Vec<(Register, Range<usize>)>;

/// Returns each register set of an execution state, with its registers.
fn layout(state: ExecutionState) -> Vec<(Regset, Places)> {
    let slot = |register, index: u16, size: usize| (register, usize::from(index) * size..usize::from(index + 1) * size);
    if state == ExecutionState::AArch32 {
        return vec![
            (Regset::General, (0..=arm::CPSR.0).map(|n| slot(Register(n), n, 4)).collect()),
            (Regset::Vfp, (0..32).map(|n| slot(arm::d(n), n, 8)).chain([slot(arm::FPSCR, 64, 4)]).collect()),
            (Regset::ThreadPointer, vec![slot(arm::TPIDRURO, 0, 4)]),
        ];
    }
    let special = [slot(aarch64::SP, 31, 8), slot(aarch64::PC, 32, 8), slot(aarch64::CPSR, 66, 4)];
    let status = [slot(aarch64::FPSR, 128, 4), slot(aarch64::FPCR, 129, 4)];
    vec![
        (Regset::General, (0..31).map(|n| slot(aarch64::x(n), n, 8)).chain(special).collect()),
        (Regset::FloatingPoint, (0..32).map(|n| slot(aarch64::v(n), n, 16)).chain(status).collect()),
        (Regset::ThreadPointer, vec![slot(aarch64::TPIDR, 0, 8)]),
        (Regset::PointerAuthenticationMasks, vec![slot(aarch64::PAUTH_DMASK, 0, 8), slot(aarch64::PAUTH_CMASK, 1, 8)]),
    ]
}

/// Reads every register. The sets that the core lacks are left unavailable.
pub fn read(thread: ThreadId, state: ExecutionState) -> Result<Registers> {
    let mut registers = Registers::default();
    for (set, places) in layout(state) {
        let bytes = match (read_set(thread, set, state), set) {
            (Ok(bytes), _) => bytes,
            (Err(cause), Regset::General) => return Err(access_error(thread, cause)),
            (Err(_), _) => continue,
        };
        for (register, range) in places {
            let mut value = [0; 16];
            value[..range.len()].copy_from_slice(&bytes[range]);
            registers.set(register, u128::from_le_bytes(value));
        }
    }
    if state == ExecutionState::AArch32 {
        registers.set(arm::PC, pc(thread, state).map_err(|cause| access_error(thread, cause))?.0);
    }
    Ok(registers)
}

pub fn write(thread: ThreadId, state: ExecutionState, register: Register, value: u128) -> Result<()> {
    let find = |(set, places): (_, Places)| Some((set, places.into_iter().find(|(other, _)| *other == register)?.1));
    let (set, range) = layout(state).into_iter().find_map(find).ok_or(Error::Unsupported)?;
    let mut bytes = read_set(thread, set, state).map_err(|cause| access_error(thread, cause))?;
    let value = &value.to_le_bytes()[..range.len()];
    // The debugger writes back registers that it has not changed. The masks are read-only, and a write to a vector
    // register clears the rest of the SVE state.
    if bytes[range.clone()] == *value {
        return Ok(());
    }
    bytes[range].copy_from_slice(value);
    write_regset(thread, set, &bytes).map_err(|cause| access_error(thread, cause))
}

fn access_error(thread: ThreadId, cause: nix::Error) -> Error {
    BoardError::Registers(thread, cause).into()
}

pub fn pc(thread: ThreadId, state: ExecutionState) -> nix::Result<Address> {
    if state == ExecutionState::AArch32 {
        return AArch32Registers::read(thread).map(|registers| registers.pc());
    }
    AArch64Registers::read(thread).map(|registers| Address(registers.pc))
}

/// Returns the architecture of a thread. Only the kernel knows whether it has pointer authentication.
pub fn architecture(thread: ThreadId, state: ExecutionState) -> Architecture {
    match state {
        ExecutionState::AArch32 => Architecture::Arm,
        ExecutionState::AArch64 => Architecture::AArch64 {
            pointer_authentication: read_set(thread, Regset::PointerAuthenticationMasks, state).is_ok(),
        },
    }
}

/// Returns the length of a thread's SVE vectors in bytes, if the core has those.
pub fn vector_length(thread: ThreadId) -> Option<u64> {
    let header = read_regset::<16>(thread, Regset::Sve).ok()?;
    Some(u16::from_le_bytes([header[8], header[9]]).into())
}

/// Makes the next single step execute an instruction. A step over a system call leaves PSTATE.SS clear, so the next
/// would trap at once; the kernel sets it again when the registers are written.
pub fn prepare_step(thread: ThreadId, state: ExecutionState) -> nix::Result<()> {
    write_regset(thread, Regset::General, &read_set(thread, Regset::General, state)?)
}

/// The general registers of a 64-bit thread.
#[derive(Clone, Copy)]
pub struct AArch64Registers {
    /// x0 to x30, and then sp.
    pub x: [u64; 32],
    pub pc: u64,
    pstate: u64,
}

impl AArch64Registers {
    pub fn read(thread: ThreadId) -> nix::Result<Self> {
        let bytes = read_regset::<GENERAL_SIZE>(thread, Regset::General)?;
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        Ok(Self { x: std::array::from_fn(word), pc: word(32), pstate: word(33) })
    }

    pub fn write(&self, thread: ThreadId) -> nix::Result<()> {
        let bytes: Vec<u8> = self.x.into_iter().chain([self.pc, self.pstate]).flat_map(u64::to_le_bytes).collect();
        write_regset(thread, Regset::General, &bytes)
    }

    /// Returns the arguments of the system call that the thread is entering.
    pub fn arguments(&self) -> [u64; 6] {
        std::array::from_fn(|index| self.x[index])
    }

    /// Returns the number of that call. The kernel looks at the low half of x8 alone.
    pub fn call_number(&self) -> u64 {
        u64::from(self.x[8] as u32)
    }
}

/// The general registers of a 32-bit thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct AArch32Registers {
    pub r: [u32; 16],
    pub cpsr: Cpsr,
}

impl AArch32Registers {
    pub fn read(thread: ThreadId) -> nix::Result<Self> {
        let bytes = read_regset::<ARM_GENERAL_SIZE>(thread, Regset::General)?;
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        // At the start of a T32 signal handler, the kernel leaves bit 0 of the pc set.
        let r = std::array::from_fn(|number| word(number) & !u32::from(number == 15));
        Ok(Self { r, cpsr: Cpsr(word(16)) })
    }

    pub fn write(&self, thread: ThreadId) -> nix::Result<()> {
        let bytes: Vec<u8> = self.r.into_iter().chain([self.cpsr.0]).flat_map(u32::to_le_bytes).collect();
        write_regset(thread, Regset::General, &bytes)
    }

    pub fn pc(&self) -> Address {
        Address(self.r[15].into())
    }
}
