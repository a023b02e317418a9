//! What a function's own instructions do to sp, x29 and x30, along every path through it.

use std::collections::VecDeque;
use std::ops::Range;

use etmdb_core::Address;
use etmdb_decode::Exit;
use etmdb_decode::isa::P0Options;
use etmdb_decode::isa::a64::{
    INSTRUCTION_SIZE, field, signed_field, {self},
};
use etmdb_image::{AddressSpace, Saved};
use rustc_hash::FxHashMap;

const FP: u32 = 29;
const LR: u32 = 30;
const SP: u32 = 31;

/// What x29 holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FramePointer {
    /// The caller's value.
    Inherited,
    /// The CFA plus this.
    At(i64),
    Unknown,
}

/// The frame just before one instruction. Offsets are from the CFA, which is sp at the function's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct State {
    pub sp: Option<i64>,
    pub fp: FramePointer,
    pub saved_fp: Saved,
    pub saved_lr: Saved,
    /// Whether x30 still holds the return address, which it may do after that has been saved.
    pub lr_is_intact: bool,
    /// Whether the return address may have been signed, in x30 and in its slot.
    pub lr_is_signed: bool,
}

impl State {
    pub const ENTRY: Self = Self {
        sp: Some(0),
        fp: FramePointer::Inherited,
        saved_fp: Saved::InPlace,
        saved_lr: Saved::InPlace,
        lr_is_intact: true,
        lr_is_signed: false,
    };

    /// What is true on both paths.
    fn meet(self, other: Self) -> Self {
        let saved = |a, b| if a == b { a } else { Saved::Elsewhere };
        Self {
            sp: self.sp.filter(|_| self.sp == other.sp),
            fp: if self.fp == other.fp { self.fp } else { FramePointer::Unknown },
            saved_fp: saved(self.saved_fp, other.saved_fp),
            saved_lr: saved(self.saved_lr, other.saved_lr),
            lr_is_intact: self.lr_is_intact && other.lr_is_intact,
            lr_is_signed: self.lr_is_signed || other.lr_is_signed,
        }
    }

    fn value(&self, register: u32) -> Option<i64> {
        match (register, self.fp) {
            (SP, _) => self.sp,
            (FP, FramePointer::At(offset)) => Some(offset),
            _ => None,
        }
    }

    /// Here register 31 is sp.
    fn write(&mut self, register: u32, value: Option<i64>) {
        let overwrite = |saved: &mut Saved| *saved = if *saved == Saved::InPlace { Saved::Elsewhere } else { *saved };
        match register {
            SP => self.sp = value,
            FP => {
                self.fp = value.map_or(FramePointer::Unknown, FramePointer::At);
                overwrite(&mut self.saved_fp);
            }
            LR => {
                self.lr_is_intact = false;
                overwrite(&mut self.saved_lr);
            }
            _ => {}
        }
    }

    /// Here register 31 is the zero register.
    fn clobber(&mut self, register: u32) {
        if register != SP {
            self.write(register, None);
        }
    }

    /// A load or store of a whole X register.
    fn transfer(&mut self, load: bool, register: u32, address: Option<i64>) {
        let saved = match register {
            FP => &mut self.saved_fp,
            LR => &mut self.saved_lr,
            _ => return,
        };
        match (load, *saved, address) {
            (false, Saved::InPlace, Some(address)) => *saved = Saved::At(address),
            (false, ..) => {}
            (true, Saved::At(slot), Some(address)) if slot == address => {
                *saved = Saved::InPlace;
                if register == FP {
                    self.fp = FramePointer::Inherited;
                } else {
                    self.lr_is_intact = true;
                }
            }
            (true, ..) => self.clobber(register),
        }
    }

    /// Any instruction but a branch.
    fn execute(&mut self, opcode: u32) {
        let is = |mask: u32, value: u32| opcode & mask == value;
        let (rd, rn) = (field(opcode, 0, 5), field(opcode, 5, 5));
        if is(0xbf80_0000, 0x9100_0000) {
            // ADD and SUB (immediate), which include moves to and from sp.
            let amount = i64::from(field(opcode, 10, 12)) << (12 * field(opcode, 22, 1));
            self.write(
                rd,
                self.value(rn).map(|value| if opcode >> 30 & 1 == 0 { value + amount } else { value - amount }),
            );
        } else if is(0x0a00_0000, 0x0800_0000) {
            self.access(opcode);
        } else if is(0x3f00_0000, 0x1100_0000) // the other forms of ADD and SUB (immediate), ADDG and SUBG
            || is(0x3fe0_0000, 0x0b20_0000) // ADD and SUB (extended register)
            || is(0x1f80_0000, 0x1200_0000) && field(opcode, 29, 2) != 3 // AND, ORR and EOR (immediate)
            || is(0xffe0_fc00, 0x9ac0_1000) // IRG
            || is(0xffa0_f000, 0x0420_5000)
        // ADDVL and ADDPL
        {
            self.write(rd, None);
        } else if is(0x1e00_0000, 0x0e00_0000) {
            // Of the SIMD and floating-point instructions, only conversions and moves write a general register.
            if is(0x5f00_0000, 0x1e00_0000) && (field(opcode, 21, 1) == 0 || field(opcode, 10, 6) == 0)
                || is(0xbfe0_ec00, 0x0e00_2c00)
            {
                self.clobber(rd);
            }
        } else if is(0xffff_ff1f, 0xd503_231f) {
            // PACIASP, AUTIASP, and their forms with key B or with zero.
            self.lr_is_signed = field(opcode, 7, 1) == 0;
        } else if !is(0xffff_f01f, 0xd503_201f) && !is(0x3fe0_0000, 0x3a40_0000) {
            // Hints and conditional compares have no destination.
            self.clobber(rd);
        }
    }

    fn access(&mut self, opcode: u32) {
        let is = |mask: u32, value: u32| opcode & mask == value;
        let (rt, rn, rt2) = (field(opcode, 0, 5), field(opcode, 5, 5), field(opcode, 10, 5));
        let vector = field(opcode, 26, 1) == 1;
        let size = field(opcode, 30, 2);
        // The offset, the indexing (1 is after and 3 is before), whether it loads, and the general registers.
        let (offset, indexing, load, is_x, registers) = if is(0x3a00_0000, 0x2800_0000) {
            let load = field(opcode, 22, 1) == 1;
            let scale = match (vector, size) {
                (true, _) => 2 + size,
                (false, 1) if !load => 4, // STGP
                (false, _) => 2 + (size >> 1),
            };
            (signed_field(opcode, 15, 7) << scale, field(opcode, 23, 2), load, size == 2, [Some(rt), Some(rt2)])
        } else if is(0x3b20_0000, 0x3800_0000) {
            (signed_field(opcode, 12, 9), field(opcode, 10, 2), field(opcode, 22, 2) != 0, size == 3, [Some(rt), None])
        } else if is(0x3b00_0000, 0x3900_0000) {
            (i64::from(field(opcode, 10, 12)) << size, 0, field(opcode, 22, 2) != 0, size == 3, [Some(rt), None])
        } else {
            // Exclusives, atomics, register offsets, structures and tags: assume the worst of each field.
            let writes_back =
                is(0xbe80_0000, 0x0c80_0000) || is(0xff20_0400, 0xd920_0400) || is(0xff20_0c00, 0xf820_0c00);
            if writes_back {
                self.write(rn, None);
            }
            if !vector {
                self.clobber(rt);
            }
            if is(0x3f00_0000, 0x0800_0000) {
                [rt2, field(opcode, 16, 5)].into_iter().for_each(|register| self.clobber(register));
            }
            return;
        };
        let base = self.value(rn);
        let address = base.map(|base| if indexing == 1 { base } else { base + offset }).filter(|_| is_x);
        for (register, step) in registers.into_iter().flatten().zip([0, 8]).filter(|_| !vector) {
            self.transfer(load, register, address.map(|address| address + step));
        }
        if indexing & 1 == 1 {
            self.write(rn, base.map(|base| base + offset));
        }
    }
}

/// The state at each instruction that can be reached.
pub(super) struct Analysis {
    states: FxHashMap<Address, State>,
}

impl Analysis {
    /// Stops the analysis of code that has no known bounds.
    const LIMIT: usize = 1 << 18;

    /// Follows branches from `entry`, within `bounds` if the function has any.
    pub fn new(space: &AddressSpace, entry: Address, state: State, bounds: Option<Range<Address>>) -> Self {
        let mut states: FxHashMap<Address, State> = FxHashMap::default();
        let mut work = vec![(entry, state)];
        // These are followed only where nothing else leads. A call may never return, and the trace alone knows the
        // targets of a jump table.
        let mut after_calls = VecDeque::new();
        let mut at_tables: Option<State> = None;
        let mut unreached = bounds.iter().flat_map(|bounds| (bounds.start.0..bounds.end.0).step_by(4).map(Address));
        while states.len() < Self::LIMIT {
            let is_new = |address: &Address| !states.contains_key(address);
            let next = work
                .pop()
                .or_else(|| std::iter::from_fn(|| after_calls.pop_front()).find(|(address, _)| is_new(address)));
            let is_case = |address: &Address| is_new(address) && !space.word(*address).is_some_and(is_padding);
            let Some((address, state)) = next.or_else(|| {
                at_tables.and_then(|state| {
                    Some((unreached.find(is_case).filter(|&case| !starts_frame(space, case))?, state))
                })
            }) else {
                break;
            };
            let inside = bounds.as_ref().is_none_or(|bounds| bounds.contains(&address));
            let Some(opcode) = space.word(address).filter(|_| inside) else { continue };
            let mut state = states.get(&address).map_or(state, |old| old.meet(state));
            if states.insert(address, state) == Some(state) {
                continue;
            }
            let following = address + INSTRUCTION_SIZE;
            match a64::classify(opcode, address, P0Options::default()) {
                None => {
                    state.execute(opcode);
                    work.push((following, state));
                }
                Some(p0) if p0.exit == Exit::Call => {
                    state.clobber(LR);
                    after_calls.extend((!starts_frame(space, following)).then_some((following, state)));
                }
                // With no frame left, it is a tail call.
                Some(p0) if p0.exit == Exit::Jump && p0.target.is_none() && state.sp != Some(0) => {
                    at_tables = Some(at_tables.map_or(state, |other| other.meet(state)));
                }
                Some(p0) => {
                    work.extend(p0.target.into_iter().chain(p0.conditional.then_some(following)).map(|to| (to, state)))
                }
            }
        }
        Self { states }
    }

    pub fn into_states(self) -> impl Iterator<Item = (u64, State)> {
        self.states.into_iter().map(|(address, state)| (address.0, state))
    }

    pub fn at(&self, address: Address) -> Option<State> {
        self.states.get(&address).copied()
    }
}

const NOP: u32 = 0xd503_201f;

pub(super) fn is_padding(opcode: u32) -> bool {
    opcode == NOP || opcode == 0
}

/// PACIASP, PACIBSP or a push of x29 and x30. A function that has made its frame does none of these again.
fn starts_frame(space: &AddressSpace, address: Address) -> bool {
    space.word(address).is_some_and(|opcode| opcode & 0xffff_ffbf == 0xd503_233f || opcode & 0xffe0_7fff == 0xa9a0_7bfd)
}

/// Where GDB's own scan of a prologue stops: at the first instruction that a prologue would not have, or at `pc`.
pub(super) fn end_of_gdb_scan(space: &AddressSpace, start: Address, pc: Address) -> Address {
    let understood = |opcode: u32| {
        let is = |mask: u32, value: u32| opcode & mask == value;
        let arithmetic = is(0x1f80_0000, 0x1100_0000) || is(0x1fe0_0000, 0x0b20_0000) && field(opcode, 0, 5) == SP;
        let constant = is(0x9f00_0000, 0x9000_0000) || is(0x7f80_0000, 0x5280_0000);
        let store = is(0x3a40_0000, 0x2800_0000) || is(0x3a40_0000, 0x3800_0000);
        arithmetic || constant || store || is(0x7fe0_ffe0, 0x2a00_03e0) || is(0xffff_f01f, NOP)
    };
    let mut addresses = (start.0..pc.0).step_by(4).map(Address);
    addresses.find(|&address| !space.word(address).is_some_and(understood)).unwrap_or(pc)
}
