//! Runs the operations of the [`Fpu`] on a machine's values, with its FPCR and FPSR.

use std::cmp::Ordering;

use crate::algebra::{Function, Op, Word, ones};
use crate::semantics::fpu::{ALTERNATE_BEHAVIOUR, FLUSH_HALF, FixedPoint, Fpu, Rounding};
use crate::semantics::{Machine, Reg};

/// An operation in one format. Both functions take its two operands and FPCR.
#[derive(Clone, Copy)]
pub struct FloatOperation {
    pub result: Function,
    /// Returns the flags to set in FPSR.
    pub raised: Function,
}

/// Makes a [`FloatOperation`] for numbers of `$size` bits, from a function of an [`Fpu`] and two operands.
macro_rules! float_operation {
    ($size:expr, $operation:expr) => {{
        use $crate::semantics::a64::float_operation::FloatOperation;
        use $crate::semantics::fpu::Fpu;
        #[inline(always)]
        fn run(size: u32, a: u64, b: u64, control: u64) -> Option<(u64, u64)> {
            let operation: fn(&mut Fpu, u64, u64) -> u64 = $operation;
            Fpu::run(size, control, |unit| operation(unit, a, b))
        }
        fn sized<const SIZE: u32>() -> FloatOperation {
            FloatOperation {
                result: |a, b, control| Some(run(SIZE, a, b, control)?.0),
                raised: |a, b, control| Some(run(SIZE, a, b, control)?.1),
            }
        }
        match $size {
            16 => sized::<16>(),
            32 => sized::<32>(),
            _ => sized::<64>(),
        }
    }};
}
pub(super) use float_operation;

impl FloatOperation {
    /// Returns the result, and updates FPSR.
    pub fn run<M: Machine>(self, m: &mut M, a: M::Value, b: M::Value) -> M::Value {
        let control = m.get(Reg::FPCR);
        self.call(m, [a, b, control])
    }

    /// Runs an operation whose second operand is a constant that says how.
    pub fn run_with<M: Machine>(self, m: &mut M, a: M::Value, parameter: u64) -> M::Value {
        self.run(m, a, M::Value::of(parameter))
    }

    fn call<M: Machine>(self, m: &mut M, operands: [M::Value; 3]) -> M::Value {
        let (result, raised) = (m.call(self.result, operands), m.call(self.raised, operands));
        raise(m, raised);
        result
    }

    /// Returns FMAX, FMIN, FMAXNM or FMINNM.
    pub fn extreme(size: u32, is_least: bool, prefers_numbers: bool) -> Self {
        match (is_least, prefers_numbers) {
            (false, false) => float_operation!(size, |unit, a, b| unit.extreme(a, b, Ordering::Greater)),
            (true, false) => float_operation!(size, |unit, a, b| unit.extreme(a, b, Ordering::Less)),
            (false, true) => float_operation!(size, |unit, a, b| unit.extreme_number(a, b, Ordering::Greater)),
            (true, true) => float_operation!(size, |unit, a, b| unit.extreme_number(a, b, Ordering::Less)),
        }
    }

    /// Returns FRINT and its parameter. `kind` is the number of a [`Rounding`], or 6 for FRINTX.
    pub fn round_to_integral(size: u32, kind: u32) -> (Self, u64) {
        match kind {
            6 => (float_operation!(size, Fpu::round_to_integral_exact), 0),
            _ => (float_operation!(size, Fpu::round_to_integral), kind.into()),
        }
    }

    /// Returns FRINT32 or FRINT64, and its parameter.
    pub fn round_to_range(size: u32, is_64: bool, is_to_zero: bool) -> (Self, u64) {
        let rounding = if is_to_zero { Rounding::TO_ZERO } else { Rounding::AS_FPCR };
        let range = FixedPoint { width: if is_64 { 64 } else { 32 }, is_signed: true, fraction_bits: 0, rounding };
        (float_operation!(size, Fpu::round_to_range), range.encode())
    }

    /// Returns a conversion from or to a fixed-point number, and its parameter.
    pub fn fixed_point(size: u32, fixed: FixedPoint, is_to_float: bool) -> (Self, u64) {
        match is_to_float {
            true => (float_operation!(size, Fpu::fixed_to_float), fixed.encode()),
            false => (float_operation!(size, Fpu::float_to_fixed), fixed.encode()),
        }
    }

    /// Returns FCVT from a format of `size` bits. Its parameter is the size of the result.
    pub fn convert(size: u32) -> Self {
        float_operation!(size, Fpu::convert)
    }
}

/// Sets cumulative flags in FPSR.
pub fn raise<M: Machine>(m: &mut M, flags: M::Value) {
    let old = m.get(Reg::FPSR);
    let new = m.op(Op::Or, old, flags);
    m.set(Reg::FPSR, new);
}

/// Whether FPCR is known to ask for the alternate behaviour, in which even the other lanes of a result may differ.
pub fn is_alternate<M: Machine>(m: &mut M) -> bool {
    let control = m.get(Reg::FPCR);
    m.known_bits(control).value & ALTERNATE_BEHAVIOUR != 0
}

/// Flips the sign of a number if `condition` holds.
pub fn negate_if<M: Machine>(m: &mut M, condition: bool, value: M::Value, size: u32) -> M::Value {
    if condition { m.op_with(Op::Xor, value, 1_u64 << (size - 1)) } else { value }
}

/// Returns the bits of the number that an 8-bit immediate stands for.
pub fn immediate(byte: u64, size: u32) -> u64 {
    let exponent_bits = [5, 8, 11][size.ilog2() as usize - 4];
    let exponent = ones(exponent_bits - 1) + ((byte >> 4 & 7) ^ 4) - 3;
    (((byte >> 7) << exponent_bits | exponent) << 4 | byte & 15) << (size - exponent_bits - 5)
}

/// Returns `a * b + addend`, rounded once, and updates FPSR.
pub fn multiply_add<M: Machine>(m: &mut M, size: u32, [a, b, addend]: [M::Value; 3]) -> M::Value {
    let control = m.get(Reg::FPCR);
    if size < 64 {
        let raised = m.op_with(Op::Lsl, b, 32_u32);
        let factors = m.op(Op::Or, a, raised);
        let operation =
            float_operation!(size, |unit, both, addend| unit.multiply_add(both & ones(32), both >> 32, addend));
        return operation.run(m, factors, addend);
    }
    // Three doubles leave no operand for FPCR, so each of its modes has functions of its own.
    const MODES: [FloatOperation; 16] = {
        macro_rules! modes {
            ($($mode:literal)*) => { [$(double_multiply_add::<$mode>()),*] };
        }
        modes!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    let mode = m.known_bits(control).value >> 22 & 15;
    let if_in_mode =
        |addend, control: u64, mode: u64| (control & !FLUSH_HALF & ones(26) == mode << 22).then_some(addend);
    let addend = m.call(if_in_mode, [addend, control, M::Value::of(mode)]);
    MODES[mode as usize].call(m, [a, b, addend])
}

/// Returns the fused operation on three doubles, for one value of FPCR's DN, FZ and RMode.
const fn double_multiply_add<const MODE: u64>() -> FloatOperation {
    FloatOperation {
        result: |a, b, addend| Some(Fpu::run(64, MODE << 22, |unit| unit.multiply_add(a, b, addend))?.0),
        raised: |a, b, addend| Some(Fpu::run(64, MODE << 22, |unit| unit.multiply_add(a, b, addend))?.1),
    }
}
