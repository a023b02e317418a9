//! Judges past values: which registers an instruction needs, and whether those that are known are the true ones.

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::AddAssign;

use capstone::prelude::*;
use etmdb_capture::ProcessState;
use etmdb_core::aarch64::{self, PC, SP, TPIDR};
use etmdb_core::{Address, Register, Registers};
use etmdb_image::CoreContents;

use crate::Location;

/// How many of some values are known.
#[derive(Clone, Copy, Default)]
pub struct Share {
    pub known: u64,
    pub total: u64,
}

impl Share {
    pub fn percent(self) -> f64 {
        100.0 * self.known as f64 / self.total as f64
    }
}

impl AddAssign for Share {
    fn add_assign(&mut self, other: Self) {
        self.known += other.known;
        self.total += other.total;
    }
}

/// Finds the registers that an instruction reads, by Capstone.
pub struct OperandFinder(Capstone, HashMap<u32, Vec<Register>>);

impl OperandFinder {
    pub fn new() -> Self {
        Self(Capstone::new().arm64().mode(arch::arm64::ArchMode::Arm).detail(true).build().unwrap(), HashMap::new())
    }

    pub fn of(&mut self, opcode: u32) -> &[Register] {
        let disassembler = &self.0;
        self.1.entry(opcode).or_insert_with(|| {
            let all = disassembler.disasm_count(&opcode.to_le_bytes(), 0, 1).unwrap();
            let read = all.first().map(|one| disassembler.insn_detail(one).unwrap().regs_read().to_vec());
            let register = |name: String| match (&*name, name.split_at(1)) {
                ("sp" | "wsp", _) => Some(SP),
                ("fp", _) => Some(aarch64::FP),
                ("lr", _) => Some(aarch64::LR),
                (_, ("x" | "w", n)) => n.parse().ok().map(aarch64::x),
                (_, (_, n)) => n.parse().ok().map(aarch64::v),
            };
            read.into_iter().flatten().filter_map(|id| register(disassembler.reg_name(id)?)).collect()
        })
    }
}

/// Returns how many registers are known. Panics if one differs from the truth. `place` starts the message.
pub fn compare_registers(ours: &Registers, truth: &Registers, place: impl Display) -> usize {
    let mut count = 0;
    for register in (0..=TPIDR.0).map(Register) {
        if let (Some(ours), Some(theirs)) = (ours.get(register), truth.get(register)) {
            let pc = truth.get(PC).unwrap();
            assert!(ours == theirs, "{place}, pc {pc:#x}: {register:?} is {theirs:#x}, not {ours:#x}");
            count += 1;
        }
    }
    count
}

/// Returns how much of the writable memory `read` knows. Panics if a byte of that differs from the truth.
pub fn compare_memory(
    mut read: impl FnMut(Location, usize) -> Vec<Option<u8>>,
    truth: &ProcessState,
    place: impl Display,
) -> Share {
    let mut share = Share::default();
    let areas = truth.areas.iter().filter(|area| area.keep == CoreContents::All && area.writable);
    for start in areas.flat_map(|area| (area.range.start.0..area.range.end.0).step_by(4096)).map(Address) {
        let mut theirs = [0; 4096];
        let length = (truth.read)(start, &mut theirs);
        // Most of a stack has never been used.
        if theirs == [0; 4096] && start.0 % (16 << 12) != 0 {
            continue;
        }
        let ours = read(Location::At(start), length);
        let wrong = ours.iter().zip(theirs).position(|(ours, theirs)| ours.is_some_and(|ours| ours != theirs));
        assert_eq!(wrong.map(|offset| start + offset as u64), None, "{place}: a wrong byte");
        share += Share { known: ours.iter().flatten().count() as u64, total: length as u64 };
    }
    share
}
