//! The registers as instructions name them.

use crate::algebra::{Condition, KnownBits, Op, Word};
use crate::semantics::{Machine, Reg};

/// Forgets all registers and memory, for an instruction of which nothing is known.
pub fn clobber_everything<M: Machine>(m: &mut M) {
    for register in Reg::all() {
        m.forget(register);
    }
    m.clobber_memory();
}

/// Access to any machine's registers by the numbers in an instruction.
pub trait Operands: Machine {
    /// Returns the low `width` bits of a general register. Number 31 is the zero register.
    fn x(&mut self, n: u32, width: u32) -> Self::Value {
        if n == 31 { Self::Value::ZERO } else { self.x_or_sp(n, width) }
    }

    fn x_or_sp(&mut self, n: u32, width: u32) -> Self::Value {
        let value = self.get(Reg::x(n));
        self.truncate(value, width)
    }

    fn set_x(&mut self, n: u32, value: Self::Value, width: u32) {
        if n != 31 {
            self.set_x_or_sp(n, value, width);
        }
    }

    fn set_x_or_sp(&mut self, n: u32, value: Self::Value, width: u32) {
        let value = self.truncate(value, width);
        self.set(Reg::x(n), value);
    }

    fn forget_x(&mut self, n: u32) {
        if n != 31 {
            self.forget(Reg::x(n));
        }
    }

    fn v(&mut self, n: u32) -> [Self::Value; 2] {
        [0, 1].map(|half| self.get(Reg::v(n, half)))
    }

    fn set_v(&mut self, n: u32, halves: [Self::Value; 2]) {
        for (half, value) in (0..).zip(halves) {
            self.set(Reg::v(n, half), value);
        }
        self.clear_beyond_v(n);
    }

    /// Zeroes the rest of the Z register that a SIMD register is part of, as each write to the latter does.
    fn clear_beyond_v(&mut self, n: u32) {
        if let Some(is_long) = Reg::z_is_long(n) {
            self.set(is_long, Self::Value::ZERO);
        }
    }

    /// Forgets a SIMD register, and the rest of its Z register.
    fn forget_v(&mut self, n: u32) {
        for register in [Reg::v(n, 0), Reg::v(n, 1)].into_iter().chain(Reg::z_is_long(n)) {
            self.forget(register);
        }
    }

    /// Forgets the predicates, and what the Z registers hold beyond the SIMD registers.
    fn forget_scalable(&mut self) {
        for register in (0..Reg::PREDICATES).filter_map(Reg::p).chain((0..32).map_while(Reg::z_is_long)) {
            self.forget(register);
        }
    }

    /// Forgets all the vector registers, the predicates and FPSR.
    fn forget_vectors(&mut self) {
        for n in 0..32 {
            self.forget_v(n);
        }
        self.forget_scalable();
        self.forget(Reg::FPSR);
    }

    /// Writes a scalar to a SIMD register, which clears the rest of it.
    fn set_scalar(&mut self, n: u32, value: Self::Value, width: u32) {
        let value = self.truncate(value, width);
        self.set_v(n, [value, Self::Value::ZERO]);
    }

    /// Returns 1 if a condition holds of the flags, and otherwise 0.
    fn holds(&mut self, condition: u32) -> Self::Value {
        let flags = self.get(Reg::NZCV);
        self.op(Op::Holds(Condition(condition as u8)), flags, Self::Value::ZERO)
    }

    fn set_flags(&mut self, flags: Self::Value) {
        self.assume(flags, KnownBits::at_most(15));
        self.set(Reg::NZCV, flags);
    }
}

impl<M: Machine> Operands for M {}
