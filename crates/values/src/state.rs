//! All that is known at the edge of a window.

use std::collections::BTreeMap;
use std::rc::Rc;

use etmdb_capture::ProcessState;
use etmdb_core::aarch64::{
    CPSR, FPCR, TPIDR, {self},
};
use etmdb_core::{Register, Registers, ThreadId};
use etmdb_image::AddressSpace;
use rangemap::RangeSet;

use super::algebra::Bits;
use super::machine::{Reg, RegisterFile};
use super::memory::{Memory, Tally};

#[derive(Clone)]
pub struct State {
    pub threads: BTreeMap<ThreadId, Rc<RegisterFile<Bits>>>,
    pub memory: Memory,
    /// What something outside the timeline may write at any time.
    pub volatile: RangeSet<u64>,
}

impl State {
    pub fn unknown(tally: &Tally) -> Self {
        Self { threads: BTreeMap::new(), memory: Memory::unknown(tally), volatile: RangeSet::new() }
    }

    /// The memory of a process whose code is `space`. The caller adds the threads.
    pub fn of(process: &Rc<ProcessState>, space: &AddressSpace, tally: &Tally) -> Self {
        let areas = || process.areas.iter().filter(|area| !area.range.is_empty());
        let range = |area: &etmdb_image::Area| area.range.start.0..area.range.end.0;
        // Only the loader's read-only data is trusted to stay so. A JIT changes its mind all the time.
        let read_only: RangeSet<u64> = areas().filter(|area| !area.writable && !area.shared).map(range).collect();
        let read_only = read_only.intersection(&globals(space)).collect();
        Self { memory: Memory::of(process.clone(), read_only, tally), ..Self::unknown(tally) }
    }
}

/// Where the ELF files are loaded.
pub fn globals(space: &AddressSpace) -> RangeSet<u64> {
    let ranges = space.modules().iter().flat_map(|module| {
        let loaded = |address: u64| address.wrapping_add(module.bias);
        let segments = module.image.headers.segments.iter();
        segments
            .map(move |segment| loaded(segment.address)..loaded(segment.address).saturating_add(segment.memory_size))
    });
    ranges.filter(|range| !range.is_empty()).collect()
}

/// GDB's registers that are one of ours. Of `cpsr` we follow only the flags, so it is not among them.
fn whole_registers() -> impl Iterator<Item = (Register, Reg)> {
    (0..32).map(|n| (Register(n as u16), Reg::x(n))).chain([(FPCR, Reg::FPCR), (TPIDR, Reg::TPIDR)])
}

pub fn from_registers(registers: &Registers) -> RegisterFile<Bits> {
    let mut file = [Bits::UNKNOWN; Reg::COUNT];
    let mut set = |own: Reg, value: Option<u128>| {
        file[own.index()] = value.map_or(Bits::UNKNOWN, |value| Bits::exactly(value as u64))
    };
    whole_registers().for_each(|(register, own)| set(own, registers.get(register)));
    set(Reg::NZCV, registers.get(CPSR).map(|cpsr| cpsr >> 28 & 15));
    for (n, half) in (0..32).flat_map(|n| [(n, 0), (n, 1)]) {
        set(Reg::v(n, half), registers.get(aarch64::v(n as u16)).map(|value| value >> (64 * half)));
    }
    file
}

/// A register is available only if all of it is known.
pub fn to_registers(file: &RegisterFile<Bits>) -> Registers {
    let mut registers = Registers::default();
    let get = |own: Reg| file[own.index()].exact().map(u128::from);
    let whole = whole_registers().map(|(register, own)| (register, get(own)));
    let halves = |n| Some(get(Reg::v(n, 1))? << 64 | get(Reg::v(n, 0))?);
    for (register, value) in whole.chain((0..32).map(|n| (aarch64::v(n as u16), halves(n)))) {
        value.inspect(|&value| registers.set(register, value));
    }
    registers
}
