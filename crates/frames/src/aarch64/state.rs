//! What an A64 instruction does to sp, x29 and x30, and to the slots in which the last two are saved.

use etmdb_decode::isa::a64::{field, signed_field};
use etmdb_image::Saved;

use crate::shape::{Layout, Shape, Tracked};

const FP: u32 = 29;
pub const LR: u32 = 30;
/// The number of the stack pointer in an opcode.
pub const SP: u32 = 31;

/// What x29 holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FramePointer {
    /// The caller's value.
    Inherited,
    /// The CFA plus this.
    At(i64),
    /// Anything else.
    Unknown,
}

/// The frame just before one instruction. Offsets are from the CFA, which is sp at the function's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    /// The offset of the stack pointer.
    pub sp: Option<i64>,
    /// What x29 holds.
    pub fp: FramePointer,
    /// Where the caller's x29 is.
    pub saved_fp: Saved,
    /// Where the return address is.
    pub saved_lr: Saved,
    /// Whether x30 still holds the return address, which it may do after that has been saved.
    pub lr_is_intact: bool,
    /// Whether the return address may have been signed, in x30 and in its slot.
    pub lr_is_signed: bool,
}

impl Layout for State {
    #[inline]
    fn shape(&self) -> Shape {
        let points = if let FramePointer::At(offset) = self.fp { Some(offset) } else { None };
        let fp = Tracked { saved: self.saved_fp, is_intact: self.fp == FramePointer::Inherited, points };
        let lr = Tracked { saved: self.saved_lr, is_intact: self.lr_is_intact, points: None };
        Shape { sp: self.sp, inside: 0, registers: [fp, Tracked::UNKNOWN, lr] }
    }
}

impl State {
    /// The state at a function's first instruction.
    pub const ENTRY: Self = Self {
        sp: Some(0),
        fp: FramePointer::Inherited,
        saved_fp: Saved::InPlace,
        saved_lr: Saved::InPlace,
        lr_is_intact: true,
        lr_is_signed: false,
    };
    /// The state of a frame of which nothing is known.
    pub const UNKNOWN: Self = Self {
        sp: None,
        fp: FramePointer::Unknown,
        saved_fp: Saved::Elsewhere,
        saved_lr: Saved::Elsewhere,
        lr_is_intact: false,
        lr_is_signed: false,
    };

    /// Returns what is true on both of two paths.
    pub(crate) fn meet(self, other: Self) -> Self {
        let saved = |a, b| if a == b { a } else { Saved::Elsewhere };
        Self {
            sp: if self.sp == other.sp { self.sp } else { None },
            fp: if self.fp == other.fp { self.fp } else { FramePointer::Unknown },
            saved_fp: saved(self.saved_fp, other.saved_fp),
            saved_lr: saved(self.saved_lr, other.saved_lr),
            lr_is_intact: self.lr_is_intact && other.lr_is_intact,
            lr_is_signed: self.lr_is_signed || other.lr_is_signed,
        }
    }

    /// Returns the offset that a register holds, if that is known.
    fn value(&self, register: u32) -> Option<i64> {
        match (register, self.fp) {
            (SP, _) => self.sp,
            (FP, FramePointer::At(offset)) => Some(offset),
            _ => None,
        }
    }

    /// Gives a register an offset, or an unknown value. Here register 31 is sp.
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

    /// Gives a register an unknown value. Here register 31 is the zero register.
    pub(crate) fn clobber(&mut self, register: u32) {
        if register != SP {
            self.write(register, None);
        }
    }

    /// Applies a load or store of a whole X register.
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

    /// Applies any instruction but a branch.
    pub(crate) fn execute(&mut self, opcode: u32) {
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

    /// Applies any load or store.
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
                self.clobber(rt2);
                self.clobber(field(opcode, 16, 5));
            }
            return;
        };
        let base = self.value(rn);
        let address = match base {
            Some(base) if is_x => Some(if indexing == 1 { base } else { base + offset }),
            _ => None,
        };
        if !vector {
            for (register, step) in registers.into_iter().flatten().zip([0, 8]) {
                self.transfer(load, register, address.map(|address| address + step));
            }
        }
        if indexing & 1 == 1 {
            self.write(rn, base.map(|base| base + offset));
        }
    }
}
