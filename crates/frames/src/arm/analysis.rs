//! The frame at each instruction of a function: as it really is, and as GDB's scan of the prologue takes it to be.

use std::collections::VecDeque;
use std::ops::Range;

use capstone::arch::arm::ArchMode;
use capstone::prelude::*;
use etmdb_core::Address;
use etmdb_decode::isa::{
    Isa, Opcode, P0, P0Options, {self},
};
use etmdb_decode::{Exit, Place};
use etmdb_image::AddressSpace;
use rustc_hash::FxHashMap;

use super::state::{LR, State};

pub(super) type States = FxHashMap<Address, State>;

struct Instruction {
    opcode: Opcode,
    p0: Option<P0>,
    conditional: bool,
    name: String,
    operands: String,
}

struct Reader<'a> {
    space: &'a AddressSpace,
    isa: Isa,
    capstone: Capstone,
}

impl<'a> Reader<'a> {
    fn new(space: &'a AddressSpace, isa: Isa) -> Option<Self> {
        let mode = if isa == Isa::T32 { ArchMode::Thumb } else { ArchMode::Arm };
        Some(Self { space, isa, capstone: Capstone::new().arm().mode(mode).build().ok()? })
    }

    fn at(&self, address: Address) -> Option<Instruction> {
        let opcode = self.isa.fetch(self.space, address)?;
        let bytes = self.space.bytes_at(address).get(..opcode.size as usize)?;
        let decoded = self.capstone.disasm_count(bytes, address.0, 1).ok()?;
        let conditional = match self.isa {
            Isa::T32 => isa::it_before(self.space, address).is_some(),
            _ => opcode.bits >> 28 < 0xe,
        };
        Some(Instruction {
            opcode,
            p0: self.isa.classify(self.space, opcode, address, P0Options::default()),
            conditional,
            name: self.capstone.insn_name(decoded.first()?.id())?,
            operands: decoded.first()?.op_str()?.into(),
        })
    }

    /// The targets of a switch whose table follows it.
    fn cases(&self, branch: &Instruction, end: Address) -> Vec<Address> {
        let mut cases = Vec::new();
        if branch.name.starts_with("tb") && branch.operands.starts_with("[pc") {
            let width = if branch.name == "tbh" { 2 } else { 1 };
            let (mut entry, mut first_case) = (end, end + 0x400);
            let mut bytes = [0; 2];
            while entry < first_case && self.space.read(entry, &mut bytes[..width]) == width {
                let case = end + 2 * u64::from(u16::from_le_bytes(bytes));
                entry = entry + width as u64;
                // An odd number of bytes is padded with a zero.
                if case >= entry {
                    first_case = first_case.min(case);
                    cases.push(case);
                }
            }
        } else if branch.name == "add" && branch.operands.starts_with("pc, pc") && self.isa == Isa::A32 {
            let is_branch = |address: &Address| self.space.word(*address).is_some_and(|opcode| opcode >> 24 == 0xea);
            cases.extend((1..).map(|index| end + 4 * index).take_while(is_branch));
        }
        cases
    }
}

/// Follows branches from `entry`, within `bounds` if the function has any.
pub(super) fn analyse(space: &AddressSpace, entry: Place, bounds: Option<Range<Address>>) -> States {
    // Stops the analysis of code that has no known bounds.
    const LIMIT: usize = 1 << 15;
    let mut states = States::default();
    let Some(reader) = Reader::new(space, entry.isa) else { return states };
    let mut work = vec![(entry.address, State::ENTRY)];
    // These are followed only where nothing else leads, since a call may never return.
    let mut after_calls = VecDeque::new();
    while let Some((address, state)) = work.pop().or_else(|| {
        let new = std::iter::from_fn(|| after_calls.pop_front()).find(|(address, _)| !states.contains_key(address));
        new.filter(|_| states.len() < LIMIT)
    }) {
        let inside = bounds.as_ref().map_or(states.len() < 2 * LIMIT, |bounds| bounds.contains(&address));
        let Some(instruction) = inside.then(|| reader.at(address)).flatten() else { continue };
        let before = states.get(&address).map_or(state, |old| old.meet(state));
        if states.insert(address, before) == Some(before) {
            continue;
        }
        let (following, mut after) = (address + instruction.opcode.size, before);
        match instruction.p0 {
            Some(p0) if p0.exit == Exit::Call => {
                after.write(LR, None);
                after_calls.push_back((following, after));
            }
            Some(p0) => {
                let targets = p0.target.into_iter().chain(p0.conditional.then_some(following));
                work.extend(targets.chain(reader.cases(&instruction, following)).map(|target| (target, before)));
            }
            None => {
                after.execute(&instruction.name, &instruction.operands);
                let exit = (instruction.conditional && after.sp != before.sp).then(|| reader.at(following)).flatten();
                match exit.filter(|exit| exit.conditional && exit.p0.is_some_and(|p0| p0.exit != Exit::Call)) {
                    // A conditional epilogue: what comes after it has seen neither instruction.
                    Some(exit) => {
                        states.insert(following, before.meet(after));
                        work.push((following + exit.opcode.size, before));
                    }
                    None => work.push((following, if instruction.conditional { before.meet(after) } else { after })),
                }
            }
        }
    }
    states
}

/// GDB reads up to 64 bytes, and stops at `pc`, at a branch and at anything that undoes the frame.
pub(super) fn as_gdb_scans(space: &AddressSpace, entry: Place, pc: Address) -> Option<State> {
    let reader = Reader::new(space, entry.isa)?;
    let (mut address, mut state) = (entry.address, State::ENTRY);
    while address < pc.min(entry.address + 64) {
        let instruction = reader.at(address)?;
        let mut after = state;
        // It does not know the floating-point instructions.
        if !instruction.name.starts_with('v') {
            after.execute(&instruction.name, &instruction.operands);
        }
        if instruction.p0.is_some_and(|p0| p0.exit != Exit::Fall) || after.sp > state.sp {
            break;
        }
        (address, state) = (address + instruction.opcode.size, after);
    }
    Some(state)
}

/// Whether GDB takes sp to be the CFA, as it does between an instruction that raises sp and the return.
pub(super) fn gdb_sees_epilogue(space: &AddressSpace, pc: Place, entry: Address) -> bool {
    if pc.address - entry < 4 {
        return false;
    }
    let (Some(previous), Some(here)) = (space.word(pc.address - 4), pc.isa.fetch(space, pc.address)) else {
        return false;
    };
    if pc.isa == Isa::A32 {
        let any = |opcode: u32, forms: &[(u32, u32)]| forms.iter().any(|&(mask, value)| opcode & mask == value);
        let pop = (0x0fff_0000, 0x08bd_0000);
        let returns = any(here.bits, &[(0x0fff_fff0, 0x012f_ff10), (0x0fff_fff0, 0x01a0_f000)])
            || any(here.bits, &[pop]) && here.bits & 0xc000 != 0;
        let arithmetic = [(0x0df0_f000, 0x0080_d000), (0x0df0_f000, 0x0040_d000), (0x0fff_fff0, 0x01a0_d000)];
        return returns && (any(previous, &arithmetic) || any(previous, &[pop, (0x0fff_0000, 0x049d_0000)]));
    }
    let narrow = |bits: u32| bits == 0x46bd || bits & 0xff80 == 0xb000 || bits & 0xfe00 == 0xbc00;
    let wide =
        |bits: u32| bits >> 16 == 0xe8bd || bits & 0xffff_0f00 == 0xf85d_0b00 || bits & 0xffbf_0e00 == 0xecbd_0a00;
    let mut address = pc.address;
    while let Some(Opcode { bits, size }) = pc.isa.fetch(space, address) {
        let raises_sp = if size == 2 { narrow(bits) } else { wide(bits) };
        let branches = pc.isa.classify(space, Opcode { bits, size }, address, P0Options::default()).is_some();
        if branches && raises_sp || bits & !0x7f == 0x4700 || bits == 0x46f7 {
            return narrow(previous >> 16) || wide(previous.rotate_left(16));
        } else if !raises_sp {
            break;
        }
        address = address + size;
    }
    false
}
