//! Seeded random instructions, with operands that are rich in edge cases.

use proptest::prelude::Rng;
use proptest::test_runner::TestRng;

use super::classes::{Class, Kind};
use crate::algebra::ones;
use crate::semantics::{Reg, RegisterFile};

/// Where one_instruction.c puts the instructions and their data.
pub const PC: u64 = 0x1000_2000;
pub const DATA: u64 = 0x2000_0000;

pub fn initial_word(index: u64) -> u64 {
    (index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub struct Case {
    pub class: Class,
    /// The instruction under test.
    pub opcode: u32,
    /// All the instructions that run.
    pub code: Vec<u32>,
    pub registers: RegisterFile<u64>,
}

fn below(rng: &mut TestRng, end: u64) -> u64 {
    rng.next_u64() % end
}

fn one_of<T: Copy>(rng: &mut TestRng, choices: &[T]) -> T {
    choices[below(rng, choices.len() as u64) as usize]
}

/// Returns a word of elements that each have `size` bits.
fn lanes(rng: &mut TestRng, size: u32, element: fn(&mut TestRng, u32) -> u64) -> u64 {
    (0..64 / size).map(|index| (element(rng, size) & ones(size)) << (index * size)).sum()
}

fn integer(rng: &mut TestRng, size: u32) -> u64 {
    let (any, small) = (rng.next_u64(), below(rng, 3));
    let shift = below(rng, 2 * u64::from(size) + 5).wrapping_sub(u64::from(size) + 2);
    one_of(rng, &[small, !small, 1 << (size - 1), (1 << (size - 1)) + small - 1, shift, any])
}

fn float(rng: &mut TestRng, size: u32) -> u64 {
    let fraction_bits = [10, 23, 52][size.ilog2() as usize - 4];
    let (top, any, near) = (ones(size - fraction_bits - 1), rng.next_u64(), below(rng, 3));
    let bias = top / 2;
    // Where integers and the narrower formats end.
    let limit = one_of(rng, &[15, 16, 23, 31, 32, 52, 63, 64, 127, -14, -24, -126, -149_i64]);
    let limit = bias.saturating_add_signed(limit + near as i64 - 1).min(top);
    let usual = bias - 3 + any % 12;
    let exponent =
        one_of(rng, &[0, near, top, top - near, limit, bias / 2 + near, bias - near, usual, usual, any >> 32 & top]);
    let (any, cut) = (rng.next_u64(), below(rng, fraction_bits.into()));
    let fraction = one_of(rng, &[0, 0, near, !near, 1 << cut, any << cut, any << (fraction_bits - 3), any, any]);
    (below(rng, 2) << (size - 1)) | exponent << fraction_bits | fraction & ones(fraction_bits)
}

fn number(rng: &mut TestRng) -> u64 {
    let any = rng.next_u64();
    match below(rng, 11) {
        0 => any % 3,
        1 => !(any % 3),
        2 => (1_u64 << (any % 8 * 8 + 7)).wrapping_sub(any >> 63),
        3 => any & 0x1f1f_1f1f_1f1f_1f1f & rng.next_u64(),
        kind @ 4..8 => lanes(rng, 8 << (kind - 4), integer),
        8 => any >> below(rng, 64),
        _ => any,
    }
}

impl Case {
    pub fn new(rng: &mut TestRng, class: Class) -> Self {
        let (mask, pattern, kind, _) = class;
        let opcode = rng.next_u32() & !mask | pattern;
        let mut case = Self { class, opcode, code: vec![opcode], registers: [0; Reg::COUNT] };
        // Only the registers that the opcode may name are worth the time of choosing well.
        let (filler, size) = (rng.next_u64(), case.float_size(rng));
        for n in 0..32 {
            let is_named = case.fields().contains(&n) || n == case.fields()[2] % 16;
            for register in [Reg::x(n), Reg::v(n, 0), Reg::v(n, 1)] {
                let value = match kind {
                    _ if !is_named => initial_word(register.0.into()) ^ filler,
                    Kind::Float if register != Reg::x(n) && below(rng, 8) != 0 => lanes(rng, size, float),
                    _ => number(rng),
                };
                case.set(register, value);
            }
        }
        case.set(Reg::NZCV, below(rng, 16));
        case.set(Reg::DCZID, 7);
        case.set(Reg::PSTATE, rng.next_u64() & (3 << 24 | 1 << 12));
        case.set(Reg::FPSR, if below(rng, 8) == 0 { rng.next_u64() & 0x0800_009f } else { 0 });
        match kind {
            Kind::Float => case.choose_modes(rng),
            Kind::Access | Kind::RecentAccess => case.choose_address(rng),
            Kind::Bulk => case.make_bulk(rng),
            Kind::Scalable => case.make_scalable(rng),
            Kind::Plain | Kind::Recent => {}
        }
        case
    }

    /// Returns Rd, Rn, Rm and Ra.
    fn fields(&self) -> [u32; 4] {
        [0, 5, 16, 10].map(|low| self.opcode >> low & 31)
    }

    fn set(&mut self, register: Reg, value: u64) {
        self.registers[register.index()] = value;
    }

    /// Returns the likely size of the instruction's floating-point operands.
    fn float_size(&self, rng: &mut TestRng) -> u32 {
        let size = self.opcode >> 22 & 3;
        if self.opcode & 0x5e00_0000 == 0x1e00_0000 {
            return [32, 64, 64, 16][size as usize];
        }
        one_of(rng, &[16, 16, 32, 64, 32 << (size & 1), 32 << (size & 1)])
    }

    fn choose_modes(&mut self, rng: &mut TestRng) {
        // DN, FZ, RMode and FZ16.
        let control = (rng.next_u64() & 0x03c8_0000) * below(rng, 2);
        self.set(Reg::FPCR, control);
        let [rd, rn, rm, _] = self.fields();
        if self.opcode >> 24 == 0xd5 && below(rng, 2) == 0 {
            self.set(Reg::x(rd), rng.next_u64() & if self.opcode & 0x20 == 0 { 0x07c0_0000 } else { 0x0800_009f });
        } else if below(rng, 8) == 0 {
            // Nearly equal operands cancel.
            self.set(Reg::v(rm, 0), self.registers[Reg::v(rn, 0).index()] ^ below(rng, 2));
        }
    }

    fn choose_address(&mut self, rng: &mut TestRng) {
        let [rt, rn, rm, _] = self.fields();
        // The second is what memory holds there, so that a compare and swap may succeed.
        let choices = [below(rng, 64), initial_word(256)];
        self.set(Reg::x(rm), one_of(rng, &choices));
        self.set(Reg::x(if self.opcode >> 24 == 0xd5 { rt } else { rn }), DATA + 2048 + one_of(rng, &[0, 0, 16, 3]));
        // LDRAA and LDRAB need a signed pointer, and their modifier is zero.
        if self.opcode & 0xff20_0400 == 0xf820_0400 {
            self.code.insert(0, 0xdac1_2be0 | (self.opcode >> 23 & 1) << 10 | rn);
        }
    }

    fn make_bulk(&mut self, rng: &mut TestRng) {
        let [rd, rn, rs, _] = self.fields();
        let stage = if self.opcode >> 22 & 3 == 3 { 14 } else { 22 };
        self.opcode &= !(3 << stage);
        self.code = (0..3).map(|n| self.opcode | n << stage).collect();
        let alignment = one_of(rng, &[u64::MAX, !15]);
        self.set(Reg::x(rd), DATA + 1024 + (below(rng, 1024) & alignment));
        self.set(Reg::x(rs), DATA + 1024 + below(rng, 1024));
        self.set(Reg::x(rn), below(rng, 400) & alignment);
    }

    /// Sets a predicate and a vector before the instruction, and stores that vector with that predicate after it.
    fn make_scalable(&mut self, rng: &mut TestRng) {
        let [rd, rn, rm, ra] = self.fields();
        let is_access = self.opcode >> 31 == 1;
        let (p, z) = (if is_access { ra & 3 } else { rd & 3 }, rd & 7);
        let mut free = (0..31).filter(|n| ![rd, rn, rm].contains(n));
        let [base, count] = [(); 2].map(|()| free.next().unwrap());
        self.set(Reg::x(base), DATA + 100);
        self.set(Reg::x(count), below(rng, 70));
        if is_access {
            self.set(Reg::x(rm), below(rng, 64));
            self.set(Reg::x(rn), DATA + 2048 + below(rng, 16));
        } else if below(rng, 2) == 0 {
            self.set(Reg::x(rm), self.registers[rn as usize].wrapping_add(below(rng, 70)));
        }
        self.code = vec![
            0x2518_e3e0 | p,                                                  // ptrue p.b
            0xa401_a000 | p << 10 | base << 5 | z,                            // ld1b z, p/z, [base, #1, mul vl]
            0x2520_1fe0 | one_of(rng, &[0, 0, 1, 3]) << 22 | count << 16 | p, // whilelo p, xzr, count
            self.opcode,
            0xe400_e000 | p << 10 | base << 5 | z, // st1b z, p, [base]
        ];
    }
}
