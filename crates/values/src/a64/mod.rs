//! What each A64 instruction does, in terms of a [`Machine`]. Fields and classes have the Arm manual's names.
//!
//! Each function returns `None` for an instruction that it does not model, before it has changed anything.

mod atomic;
mod control;
mod float;
mod integer;
mod lanes;
mod memory;
mod scalable;
mod vector;

pub use control::Flow;
use etmdb_core::Address;

use super::algebra::{Bits, Condition, Op, Value, ones};
use super::machine::{Machine, Reg};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode(pub u32);

impl Opcode {
    /// Bits `high` to `low`, inclusive.
    fn bits(self, high: u32, low: u32) -> u32 {
        self.0 >> low & ones(high - low + 1) as u32
    }

    fn bit(self, index: u32) -> bool {
        self.0 >> index & 1 == 1
    }

    fn signed(self, high: u32, low: u32) -> u64 {
        i64::from((self.0 << (31 - high)) as i32 >> (31 - high + low)) as u64
    }

    fn is(self, mask: u32, pattern: u32) -> bool {
        self.0 & mask == pattern
    }

    /// Also Rt.
    fn rd(self) -> u32 {
        self.bits(4, 0)
    }

    fn rn(self) -> u32 {
        self.bits(9, 5)
    }

    /// Also Rt2.
    fn ra(self) -> u32 {
        self.bits(14, 10)
    }

    /// Also Rs.
    fn rm(self) -> u32 {
        self.bits(20, 16)
    }

    /// The width that `sf` selects.
    fn width(self) -> u32 {
        if self.bit(31) { 64 } else { 32 }
    }
}

/// Returns where control goes, and whether the instruction is modelled. If not, all that it may write is now unknown.
pub fn execute(m: &mut impl Machine, opcode: Opcode, pc: Address) -> (Flow, bool) {
    let (modelled, unmodelled): (_, fn(&mut _, _)) = match opcode.bits(28, 25) {
        0b1010 | 0b1011 => match control::execute(m, opcode, pc) {
            Some(flow) => return (flow, true),
            None => (None, control::unmodelled),
        },
        0b1000 | 0b1001 => (integer::with_immediate(m, opcode, pc), integer::unmodelled),
        0b0101 | 0b1101 => (integer::with_registers(m, opcode), integer::unmodelled),
        0b0100 | 0b0110 | 0b1100 | 0b1110 => (memory::execute(m, opcode, pc), memory::unmodelled),
        0b1111 if !opcode.bit(30) => (float::execute(m, opcode), float::unmodelled),
        0b0111 | 0b1111 => (vector::execute(m, opcode), vector::unmodelled),
        0b0010 => (None, scalable::unmodelled),
        _ => (None, |m, _| havoc(m)),
    };
    if modelled.is_none() {
        unmodelled(m, opcode);
    }
    (Flow::Next, modelled.is_some())
}

/// For an instruction of which we know nothing.
pub fn havoc(m: &mut impl Machine) {
    Reg::all().for_each(|register| m.forget(register));
    m.scribble();
}

/// The registers as instructions name them.
trait Operands: Machine {
    /// Number 31 is the zero register.
    fn x(&mut self, n: u32, width: u32) -> Value {
        if n == 31 { Value::ZERO } else { self.x_or_sp(n, width) }
    }

    fn x_or_sp(&mut self, n: u32, width: u32) -> Value {
        let value = self.get(Reg::x(n));
        self.truncate(value, width)
    }

    fn set_x(&mut self, n: u32, value: Value, width: u32) {
        if n != 31 {
            self.set_x_or_sp(n, value, width);
        }
    }

    fn set_x_or_sp(&mut self, n: u32, value: Value, width: u32) {
        let value = self.truncate(value, width);
        self.set(Reg::x(n), value);
    }

    fn forget_x(&mut self, n: u32) {
        if n != 31 {
            self.forget(Reg::x(n));
        }
    }

    fn v(&mut self, n: u32) -> [Value; 2] {
        [0, 1].map(|half| self.get(Reg::v(n, half)))
    }

    fn set_v(&mut self, n: u32, halves: [Value; 2]) {
        (0..).zip(halves).for_each(|(half, value)| self.set(Reg::v(n, half), value));
    }

    fn forget_v(&mut self, n: u32) {
        (0..2).for_each(|half| self.forget(Reg::v(n, half)));
    }

    /// Writing a scalar clears the rest of its register.
    fn set_scalar(&mut self, n: u32, value: Value, width: u32) {
        let value = self.truncate(value, width);
        self.set_v(n, [value, Value::ZERO]);
    }

    fn holds(&mut self, condition: u32) -> Value {
        let flags = self.get(Reg::NZCV);
        self.op(Op::Holds(Condition(condition as u8)), flags, Value::ZERO)
    }

    fn set_flags(&mut self, flags: Value) {
        self.graph().learn(flags, Bits::at_most(15));
        self.set(Reg::NZCV, flags);
    }

    /// A pointer after it has been signed, authenticated or stripped.
    fn resigned(&mut self, pointer: Value) -> Value {
        let (mask, signature) = (self.signature_bits(), self.unknown(64));
        if mask == 0 { pointer } else { self.merge(pointer, signature, Value::of(mask)) }
    }
}

impl<M: Machine> Operands for M {}
