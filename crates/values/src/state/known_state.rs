//! All that is known at the edge of a window.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use etmdb_capture::ProcessState;
use etmdb_core::aarch64::{CPSR, FPCR, FPSR, TPIDR};
use etmdb_core::{Address, Register, Registers, ThreadId, aarch64};
use etmdb_image::AddressSpace;
use rangemap::RangeSet;

use super::memory::Memory;
use super::page_counter::PageCounter;
use super::segments::loaded_ranges;
use crate::algebra::KnownBits;
use crate::semantics::{Reg, RegisterFile};

/// The registers and memory that are known at one moment. It is cheap to clone.
#[derive(Clone)]
pub struct State {
    pub threads: BTreeMap<ThreadId, Rc<RegisterFile<KnownBits>>>,
    pub memory: Memory,
    /// The addresses that something outside the timeline may write at any time.
    pub volatile: RangeSet<u64>,
}

impl State {
    pub fn unknown(page_counter: &PageCounter) -> Self {
        Self { threads: BTreeMap::new(), memory: Memory::unknown(page_counter), volatile: RangeSet::new() }
    }

    /// Returns a state with the memory of a process whose code is `space`. The caller adds the threads.
    pub fn of(process: &Arc<ProcessState>, space: &AddressSpace, page_counter: &PageCounter) -> Self {
        let areas = || process.areas.iter().filter(|area| !area.range.is_empty());
        let range = |area: &etmdb_image::Area| area.range.start.0..area.range.end.0;
        // Only the loader's read-only data is trusted to stay so. A JIT changes protections all the time.
        let read_only: RangeSet<u64> = areas().filter(|area| !area.writable && !area.shared).map(range).collect();
        let read_only = read_only.intersection(&loaded_ranges(space)).collect();
        let process = process.clone();
        let read = move |address, buffer: &mut [Option<u8>]| {
            let mut bytes = vec![0; buffer.len()];
            let length = (process.read)(Address(address), &mut bytes);
            for (out, &byte) in buffer.iter_mut().zip(&bytes[..length]) {
                *out = Some(byte);
            }
        };
        Self { memory: Memory::of(read, read_only, page_counter), ..Self::unknown(page_counter) }
    }
}

/// The bits of `cpsr` that [`Reg::PSTATE`] holds: all but NZCV, BTYPE, and SS, which is the debugger's own.
const LASTING_STATE: u128 = 0x0fff_ffff & !(0b11 << 10 | 1 << 21);

/// Pairs each of the debugger's registers with the [`Reg`] that holds all of it.
fn whole_registers() -> impl Iterator<Item = (Register, Reg)> {
    (0..32).map(|n| (Register(n as u16), Reg::x(n))).chain([(FPCR, Reg::FPCR), (FPSR, Reg::FPSR), (TPIDR, Reg::TPIDR)])
}

/// Returns the registers that one of the debugger's is made from.
pub fn parts_of(register: Register) -> Vec<Reg> {
    let halves = (0..32).flat_map(|n| [0, 1].map(|half| (aarch64::v(n as u16), Reg::v(n, half))));
    let all = whole_registers().chain(halves).chain([(CPSR, Reg::NZCV), (CPSR, Reg::PSTATE)]);
    all.filter(|&(theirs, _)| theirs == register).map(|(_, own)| own).collect()
}

/// Converts a debugger's registers. Those that it lacks are unknown.
pub fn to_register_file(registers: &Registers) -> RegisterFile<KnownBits> {
    let mut file = [KnownBits::UNKNOWN; Reg::COUNT];
    let mut set = |own: Reg, value: Option<u128>| {
        file[own.index()] = value.map_or(KnownBits::UNKNOWN, |value| KnownBits::exactly(value as u64))
    };
    for (register, own) in whole_registers() {
        set(own, registers.get(register));
    }
    set(Reg::NZCV, registers.get(CPSR).map(|cpsr| cpsr >> 28 & 15));
    set(Reg::PSTATE, registers.get(CPSR).map(|cpsr| cpsr & LASTING_STATE));
    for (n, half) in (0..32).flat_map(|n| [(n, 0), (n, 1)]) {
        set(Reg::v(n, half), registers.get(aarch64::v(n as u16)).map(|value| value >> (64 * half)));
    }
    file
}

/// Converts to a debugger's registers. A register is available only if all of it is known.
///
/// `cpsr` is left to [`to_cpsr`], since it also depends on the previous instruction.
pub fn to_registers(file: &RegisterFile<KnownBits>) -> Registers {
    let mut registers = Registers::default();
    let get = |own: Reg| file[own.index()].exact().map(u128::from);
    let whole = whole_registers().map(|(register, own)| (register, get(own)));
    let halves = |n| Some(get(Reg::v(n, 1))? << 64 | get(Reg::v(n, 0))?);
    for (register, value) in whole.chain((0..32).map(|n| (aarch64::v(n as u16), halves(n)))) {
        if let Some(value) = value {
            registers.set(register, value);
        }
    }
    registers
}

/// Returns `cpsr` at a place where BTYPE is zero, if the rest of it is known.
pub fn to_cpsr(file: &RegisterFile<KnownBits>) -> Option<u64> {
    Some(file[Reg::NZCV.index()].exact()? << 28 | file[Reg::PSTATE.index()].exact()?)
}
