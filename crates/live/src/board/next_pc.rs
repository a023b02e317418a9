//! Where an A32 or T32 instruction will send a thread, worked out from its registers.

use etmdb_core::Address;
use etmdb_decode::isa::{Isa, Opcode, P0Options};
use etmdb_decode::{Exit, Place};
use etmdb_image::AddressSpace;

/// The longest run from a load-exclusive to its store that is looked for.
const EXCLUSIVE_REACH: usize = 16;
/// How much code from the pc on a [`ThreadState`] needs.
pub const CODE_SIZE: usize = 4 * (EXCLUSIVE_REACH + 4);
/// The condition AL.
const ALWAYS: u32 = 0xe;

fn field(bits: u32, low: u32, width: u32) -> u32 {
    bits >> low & ((1 << width) - 1)
}

/// The value of the AArch32 status register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpsr(pub u32);

impl Cpsr {
    pub fn isa(self) -> Isa {
        if self.0 & etmdb_core::arm::CPSR_THUMB != 0 { Isa::T32 } else { Isa::A32 }
    }

    /// Returns ITSTATE: a condition, and then a mask that is zero outside an IT block.
    pub fn it_state(self) -> u32 {
        field(self.0, 10, 6) << 2 | field(self.0, 25, 2)
    }

    pub fn with_it_state(self, state: u32) -> Self {
        Self(self.0 & !(0x3f << 10 | 3 << 25) | state >> 2 << 10 | (state & 3) << 25)
    }

    /// Returns the same status with other NZCV flags.
    pub fn with_flags(self, flags: u32) -> Self {
        Self(self.0 & !(0xf << 28) | flags << 28)
    }

    /// Whether the flags meet a condition code.
    pub fn passes(self, condition: u32) -> bool {
        let [n, z, c, v] = [31, 30, 29, 28].map(|bit| self.0 >> bit & 1 != 0);
        let holds = [z, c, n, v, c && !z, n == v, n == v && !z];
        holds.get(condition as usize >> 1).is_none_or(|&holds| holds != (condition & 1 != 0))
    }
}

/// Returns ITSTATE after an instruction.
pub fn it_state_after(state: u32, opcode: Opcode) -> u32 {
    match state & 7 {
        _ if is_it(opcode) => opcode.bits & 0xff,
        0 => 0,
        _ => state & 0xe0 | state << 1 & 0x1f,
    }
}

pub fn is_it(opcode: Opcode) -> bool {
    opcode.size == 2 && opcode.bits >> 8 == 0xbf && opcode.bits & 0xf != 0
}

/// Where a thread goes after one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextPc {
    At(Place),
    /// The instruction loads the pc from this word.
    Loaded(Address),
    SystemCall,
}

/// Returns the place that BX would branch to. Bit 0 of the address chooses T32.
pub fn interworking(address: u32) -> Place {
    Place { address: Address((address & !1).into()), isa: if address & 1 != 0 { Isa::T32 } else { Isa::A32 } }
}

/// The registers, code and memory of a stopped 32-bit thread.
pub struct ThreadState<'a> {
    pub registers: [u32; 16],
    pub cpsr: Cpsr,
    pub code: &'a AddressSpace,
    /// Reads so many bytes as a number.
    pub read: &'a dyn Fn(Address, usize) -> Option<u32>,
}

impl ThreadState<'_> {
    pub fn pc(&self) -> Place {
        Place { address: Address(self.registers[15].into()), isa: self.cpsr.isa() }
    }

    pub fn opcode(&self) -> Option<Opcode> {
        self.cpsr.isa().fetch(self.code, self.pc().address)
    }

    /// Returns where `opcode`, the instruction at the pc, will send the thread. If the instruction is going to fault,
    /// the answer does not matter.
    pub fn next_pc(&self, opcode: Opcode) -> NextPc {
        let Place { address, isa } = self.pc();
        let next = NextPc::At(Place { address: address + opcode.size, isa });
        if !self.passes(opcode) {
            return next;
        }
        let is_svc = if isa == Isa::A32 { opcode.bits >> 24 & 0xf == 0xf } else { opcode.bits >> 8 == 0xdf };
        match isa.classify(self.code, opcode, address, P0Options::default()) {
            None if is_svc => NextPc::SystemCall,
            Some(p0) if p0.exit != Exit::ExceptionReturn => match (p0.target, isa, opcode.size) {
                (Some(target), ..) => NextPc::At(Place { address: target, isa: exchanged(isa, p0.exchanges) }),
                (None, Isa::T32, 2) => self.narrow_target(opcode.bits),
                (None, Isa::T32, _) => self.wide_target(opcode.bits).unwrap_or(next),
                (None, ..) => self.a32_target(opcode.bits),
            },
            _ => next,
        }
    }

    /// Returns the places at which the thread can leave the code from here to a store-exclusive, if it is at a
    /// load-exclusive.
    pub fn exits_of_exclusive(&self) -> Option<Vec<Place>> {
        let Place { address: start, isa } = self.pc();
        if !isa.is_load_exclusive(self.opcode()?.bits) {
            return None;
        }
        let mut address = start;
        let mut it_state = self.cpsr.it_state();
        let mut has_stored = false;
        let mut exits = Vec::new();
        for _ in 0..EXCLUSIVE_REACH {
            let opcode = isa.fetch(self.code, address)?;
            if let Some(p0) = isa.classify(self.code, opcode, address, P0Options::default()) {
                if p0.exit == Exit::Call {
                    return None;
                }
                exits.push(p0.target?);
            }
            has_stored |= isa.is_exclusive(opcode.bits) && !isa.is_load_exclusive(opcode.bits);
            address = address + opcode.size;
            it_state = it_state_after(it_state, opcode);
            // A trap inside an IT block might be skipped.
            if has_stored && it_state == 0 {
                exits.retain(|exit| !(start..=address).contains(exit));
                return Some(exits.into_iter().chain([address]).map(|address| Place { address, isa }).collect());
            }
        }
        None
    }

    /// Whether the instruction at the pc will meet its condition.
    fn passes(&self, Opcode { bits, size }: Opcode) -> bool {
        let it_state = self.cpsr.it_state();
        self.cpsr.passes(match (self.cpsr.isa(), size) {
            (Isa::A32, _) => bits >> 28,
            _ if it_state & 0xf != 0 => it_state >> 4,
            // CBZ and CBNZ
            (_, 2) if bits & 0xf500 == 0xb100 => return (self.register(bits & 7) != 0) == (bits & 1 << 11 != 0),
            (_, 2) if bits >> 12 == 0xd => field(bits, 8, 4),
            (_, 4) if bits & 0xf800_d000 == 0xf000_8000 => field(bits, 22, 4),
            _ => ALWAYS,
        })
    }

    /// Returns a register as an operand, in which the pc is two instructions ahead.
    fn register(&self, number: u32) -> u32 {
        let ahead = if number == 15 { 2 * self.cpsr.isa().alignment() as u32 } else { 0 };
        self.registers[number as usize].wrapping_add(ahead)
    }

    fn a32_target(&self, bits: u32) -> NextPc {
        let is_set = |bit: u32| bits >> bit & 1 != 0;
        let base = self.register(field(bits, 16, 4));
        match field(bits, 25, 3) {
            // LDM, which loads the pc from the highest address.
            0b100 if is_set(23) => loaded(base, 4 * ((bits & 0x7fff).count_ones() + u32::from(is_set(24))), true),
            0b100 => loaded(base, 4 * u32::from(is_set(24)), false),
            // LDR
            0b010 | 0b011 if !is_set(24) => loaded(base, 0, true),
            0b010 => loaded(base, bits & 0xfff, is_set(23)),
            0b011 => loaded(base, self.shifted(bits), is_set(23)),
            // BX, BXJ and BLX
            _ if field(bits, 20, 8) == 0x12 => NextPc::At(interworking(self.register(bits & 0xf))),
            0b001 => self.computed(bits, base, (bits & 0xff).rotate_right(2 * field(bits, 8, 4))),
            _ => self.computed(bits, base, self.shifted(bits)),
        }
    }

    /// Returns an operand that is a register shifted by a constant. No instruction that writes the pc can shift by a
    /// register.
    fn shifted(&self, bits: u32) -> u32 {
        let value = self.register(bits & 0xf);
        match (field(bits, 5, 2), field(bits, 7, 5)) {
            (0, amount) => value << amount,
            (1, 0) => 0,
            (1, amount) => value >> amount,
            (2, amount) => (value as i32 >> if amount == 0 { 31 } else { amount }) as u32,
            (_, 0) => self.carry() << 31 | value >> 1,
            (_, amount) => value.rotate_right(amount),
        }
    }

    fn carry(&self) -> u32 {
        field(self.cpsr.0, 29, 1)
    }

    /// Returns the target of an A32 data-processing instruction with these operands.
    fn computed(&self, bits: u32, first: u32, second: u32) -> NextPc {
        let add = |a: u32, b: u32, carry: u32| a.wrapping_add(b).wrapping_add(carry);
        NextPc::At(interworking(match field(bits, 21, 4) {
            0x0 => first & second,
            0x1 => first ^ second,
            0x2 => add(first, !second, 1),
            0x3 => add(second, !first, 1),
            0x4 => add(first, second, 0),
            0x5 => add(first, second, self.carry()),
            0x6 => add(first, !second, self.carry()),
            0x7 => add(second, !first, self.carry()),
            0xc => first | second,
            0xd => second,
            0xe => first & !second,
            _ => !second,
        }))
    }

    fn narrow_target(&self, bits: u32) -> NextPc {
        let operand = self.register(field(bits, 3, 4));
        match bits >> 8 {
            0xbd => loaded(self.register(13), 4 * (bits & 0xff).count_ones(), true), // POP
            0x44 => NextPc::At(interworking(self.register(15).wrapping_add(operand) | 1)), // ADD
            0x46 => NextPc::At(interworking(operand | 1)),                           // MOV
            _ => NextPc::At(interworking(operand)),                                  // BX, BLX
        }
    }

    fn wide_target(&self, bits: u32) -> Option<NextPc> {
        let is_set = |bit: u32| bits >> bit & 1 != 0;
        let (base, index) = (self.register(field(bits, 16, 4)), self.register(bits & 0xf));
        Some(match bits >> 20 {
            // TBB and TBH
            0xe8d => {
                let size = 1 + field(bits, 4, 1);
                let entry = (self.read)(Address(base.wrapping_add(index.wrapping_mul(size)).into()), size as usize)?;
                NextPc::At(interworking(self.register(15).wrapping_add(2 * entry) | 1))
            }
            // LDM and LDMDB
            0xe89 | 0xe8b => loaded(base, 4 * (bits & 0x7fff).count_ones(), true),
            0xe91 | 0xe93 => loaded(base, 4, false),
            // LDR: a literal, a long offset, a register, and a short offset before or after the load.
            0xf85 | 0xf8d if field(bits, 16, 4) == 15 => loaded(base & !3, bits & 0xfff, is_set(23)),
            0xf8d => loaded(base, bits & 0xfff, true),
            0xf85 if !is_set(11) => loaded(base, index << field(bits, 4, 2), true),
            0xf85 => loaded(base, if is_set(10) { bits & 0xff } else { 0 }, is_set(9)),
            // BXJ
            _ => NextPc::At(interworking(base)),
        })
    }
}

fn loaded(base: u32, offset: u32, is_added: bool) -> NextPc {
    NextPc::Loaded(Address(if is_added { base.wrapping_add(offset) } else { base.wrapping_sub(offset) }.into()))
}

fn exchanged(isa: Isa, exchanges: bool) -> Isa {
    if (isa == Isa::T32) != exchanges { Isa::T32 } else { Isa::A32 }
}
