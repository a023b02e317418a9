//! The elements of SIMD registers. Sizes are in bits.

use super::opcode::Opcode;
use super::operands::Operands;
use crate::algebra::{Comparison, Condition, Op, Word, ones};
use crate::semantics::{Machine, Reg};

/// Returns one element of a register, zero-extended.
pub fn lane<M: Machine>(m: &mut M, register: u32, size: u32, index: u32) -> M::Value {
    let half = m.get(Reg::v(register, index * size / 64));
    if size == 64 { half } else { m.field(half, index * size % 64, size) }
}

pub fn set_lane<M: Machine>(m: &mut M, register: u32, size: u32, index: u32, value: M::Value) {
    let half = Reg::v(register, index * size / 64);
    let mut new = value;
    if size < 64 {
        let old = m.get(half);
        new = m.insert(old, value, index * size % 64, size);
    }
    m.set(half, new);
    m.clear_beyond_v(register);
}

/// Returns the four 32-bit elements of a register.
pub fn words<M: Machine>(m: &mut M, register: u32) -> [M::Value; 4] {
    [0, 1, 2, 3].map(|index| lane(m, register, 32, index))
}

/// Returns an element of Vm:Vn.
pub fn concatenated<M: Machine>(m: &mut M, i: Opcode, lanes: Lanes, index: u32) -> M::Value {
    lane(m, if index < lanes.count { i.rn() } else { i.rm() }, lanes.size, index % lanes.count)
}

/// Returns the element of Vm that an instruction "by element" names.
pub fn indexed_element<M: Machine>(m: &mut M, i: Opcode, size: u32) -> M::Value {
    let index = i.bits(11, 11) << 2 | i.bits(21, 20);
    lane(m, if size == 16 { i.bits(19, 16) } else { i.rm() }, size, index * 16 / size)
}

/// Returns a word that is full of copies of an element, which has no bits beyond its size.
pub fn duplicate<M: Machine>(m: &mut M, element: M::Value, size: u32) -> M::Value {
    m.op_with(Op::Mul, element, u64::MAX / ones(size))
}

/// Writes the same element to each lane of a register.
pub fn write_duplicated<M: Machine>(m: &mut M, lanes: Lanes, register: u32, element: M::Value) {
    if lanes.count == 1 || !m.prefers_whole_words() {
        return lanes.write(m, register, |_, _| element);
    }
    let word = duplicate(m, element, lanes.size);
    m.set_v(register, [word, if lanes.count * lanes.size == 128 { word } else { M::Value::ZERO }]);
}

/// Writes the result of a narrowing instruction: to the low half of Vd or, in its second form, to the high.
pub fn write_narrow<M: Machine>(m: &mut M, i: Opcode, result: M::Value) {
    if i.bit(30) && !i.bit(28) { set_lane(m, i.rd(), 64, 1, result) } else { m.set_v(i.rd(), [result, M::Value::ZERO]) }
}

/// An arrangement, such as 8H.
#[derive(Clone, Copy)]
pub struct Lanes {
    pub size: u32,
    pub count: u32,
}

/// The arrangement 4S.
pub const WORDS: Lanes = Lanes { size: 32, count: 4 };

impl Lanes {
    /// Returns as many lanes as the `Q` field says, or one for a scalar instruction.
    pub fn new(i: Opcode, size: u32) -> Self {
        Self { size, count: if i.bits(28, 25) == 0b1111 { 1 } else { (64 << i.bits(30, 30)) / size } }
    }

    /// Returns both halves of a register whose elements are given by their index. What they do not fill is zero.
    pub fn join<M: Machine>(self, m: &mut M, mut element: impl FnMut(&mut M, u32) -> M::Value) -> [M::Value; 2] {
        let mut halves = [M::Value::ZERO; 2];
        for index in 0..self.count {
            let (value, half) = (element(m, index), &mut halves[(index * self.size / 64) as usize]);
            let value = m.truncate(value, self.size);
            let value = m.op_with(Op::Lsl, value, index * self.size % 64);
            *half = m.op(Op::Or, *half, value);
        }
        halves
    }

    /// Writes a register whose elements are given by their index.
    pub fn write<M: Machine>(self, m: &mut M, register: u32, element: impl FnMut(&mut M, u32) -> M::Value) {
        let halves = self.join(m, element);
        m.set_v(register, halves);
    }
}

pub const EQ: Condition = Condition(0);
pub const HS: Condition = Condition(2);
pub const HI: Condition = Condition(8);
pub const GE: Condition = Condition(10);
pub const LT: Condition = Condition(11);
pub const GT: Condition = Condition(12);
pub const LE: Condition = Condition(13);

fn compare<M: Machine>(m: &mut M, condition: Condition, a: M::Value, b: M::Value, size: u32) -> M::Value {
    let flags = m.op(Op::Flags(Comparison { subtracts: true, width: size as u8 }), a, b);
    m.op(Op::Holds(condition), flags, M::Value::ZERO)
}

/// Returns all ones if the condition holds of `a - b`, and otherwise zero.
pub fn mask_if<M: Machine>(m: &mut M, condition: Condition, a: M::Value, b: M::Value, size: u32) -> M::Value {
    let holds = compare(m, condition, a, b, size);
    m.select(holds, M::Value::of(ones(size)), M::Value::ZERO)
}

/// Which of two elements [`pick`] chooses.
#[derive(Clone, Copy)]
pub struct Pick {
    pub is_signed: bool,
    pub is_least: bool,
}

/// Returns the greater or the lesser of two elements.
pub fn pick<M: Machine>(m: &mut M, which: Pick, a: M::Value, b: M::Value, size: u32) -> M::Value {
    let is_greater = compare(m, if which.is_signed { GT } else { HI }, a, b, size);
    if which.is_least { m.select(is_greater, b, a) } else { m.select(is_greater, a, b) }
}
