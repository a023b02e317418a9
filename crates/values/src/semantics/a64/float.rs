//! Scalar floating point.

use super::float_operation::{
    FloatOperation, float_operation, immediate, is_alternate, multiply_add, negate_if, raise,
};
use super::lanes::{lane, set_lane};
use super::opcode::Opcode;
use super::operands::Operands;
use crate::algebra::{Op, Word};
use crate::semantics::fpu::{FixedPoint, Rounding};
use crate::semantics::{Machine, Reg};

/// Forgets what a floating-point instruction that is not modelled may write.
pub fn unmodelled<M: Machine>(m: &mut M, i: Opcode) {
    m.forget_v(i.rd());
    m.forget(Reg::FPSR);
    if is_conversion(i) {
        m.forget_x(i.rd());
    }
    if !i.bit(24) && i.bits(14, 10) != 0b10000 {
        m.forget(Reg::NZCV);
    }
}

/// Whether the instruction is of the classes that have a general register as an operand.
fn is_conversion(i: Opcode) -> bool {
    !i.bit(24) && (!i.bit(21) || i.bits(15, 10) == 0)
}

/// Returns the size that an `ftype` field selects.
fn size_of_type(ftype: u32) -> Option<u32> {
    [Some(32), Some(64), None, Some(16)][ftype as usize]
}

/// Runs a scalar floating-point instruction.
pub fn execute<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    // FMOV to and from the top half of a register.
    if i.is(0xfffe_fc00, 0x9eae_0000) {
        move_bits(m, i, 64, 1);
        return Some(());
    }
    let size = size_of_type(i.bits(23, 22))?;
    if i.is(0x7f3e_fc00, 0x1e26_0000) {
        move_bits(m, i, size, 0);
        return Some(());
    }
    let result = if i.is(0xff20_1c00, 0x1e20_1000) {
        M::Value::of(immediate(i.bits(20, 13).into(), size))
    } else if i.is(0xff3f_fc00, 0x1e20_4000) {
        lane(m, i.rn(), size, 0)
    } else if i.is(0xff20_0c00, 0x1e20_0c00) {
        let [a, b] = [i.rn(), i.rm()].map(|register| lane(m, register, size, 0));
        let holds = m.holds(i.bits(15, 12));
        m.select(holds, a, b)
    } else if is_alternate(m) {
        return None;
    } else if is_conversion(i) {
        return convert(m, i, size);
    } else if i.bit(24) {
        let [a, b, addend] = [i.rn(), i.rm(), i.ra()].map(|register| lane(m, register, size, 0));
        let operands = [negate_if(m, i.bit(21) != i.bit(15), a, size), b, negate_if(m, i.bit(21), addend, size)];
        multiply_add(m, size, operands)
    } else if i.bits(11, 10) == 0b10 {
        let operation = two_sources(i, size)?;
        let [a, b] = [i.rn(), i.rm()].map(|register| lane(m, register, size, 0));
        operation.run(m, a, b)
    } else if i.bits(14, 10) == 0b10000 {
        return one_source(m, i, size);
    } else {
        compare(m, i, size);
        return Some(());
    };
    m.set_scalar(i.rd(), result, size);
    Some(())
}

fn one_source<M: Machine>(m: &mut M, i: Opcode, size: u32) -> Option<()> {
    // BFCVT, whose operand is a single although its type says otherwise.
    if i.is(0xffff_fc00, 0x1e63_4000) {
        let single = lane(m, i.rn(), 32, 0);
        let result = float_operation!(32, Fpu::convert_to_bfloat).run_with(m, single, 0);
        m.set_scalar(i.rd(), result, 16);
        return Some(());
    }
    let (a, kind) = (lane(m, i.rn(), size, 0), i.bits(20, 15));
    let result_size = if kind & !3 == 4 { size_of_type(kind & 3)? } else { size };
    let (operation, parameter) = match kind {
        1 | 2 => {
            let result = if kind == 1 { m.truncate(a, size - 1) } else { negate_if(m, true, a, size) };
            m.set_scalar(i.rd(), result, size);
            return Some(());
        }
        3 => (float_operation!(size, Fpu::square_root), 0),
        4..8 => (FloatOperation::convert(size), result_size.into()),
        8..16 => FloatOperation::round_to_integral(size, kind & 7),
        16..20 => FloatOperation::round_to_range(size, i.bit(16), !i.bit(15)),
        _ => return None,
    };
    let result = operation.run_with(m, a, parameter);
    m.set_scalar(i.rd(), result, result_size);
    Some(())
}

fn two_sources(i: Opcode, size: u32) -> Option<FloatOperation> {
    Some(match i.bits(15, 12) {
        0 => float_operation!(size, Fpu::multiply),
        1 => float_operation!(size, Fpu::divide),
        2 => float_operation!(size, Fpu::add),
        3 => float_operation!(size, Fpu::subtract),
        4..8 => FloatOperation::extreme(size, i.bit(12), i.bit(13)),
        8 => float_operation!(size, |unit, a, b| unit.multiply(a, b) ^ unit.sign()),
        _ => return None,
    })
}

/// Runs FCMP, FCCMP and their forms that signal.
fn compare<M: Machine>(m: &mut M, i: Opcode, size: u32) {
    let is_conditional = i.bit(10);
    let operation = match i.bit(4) {
        true => float_operation!(size, |unit, a, b| unit.compare(a, b, true)),
        false => float_operation!(size, |unit, a, b| unit.compare(a, b, false)),
    };
    let b = if i.bit(3) && !is_conditional { M::Value::ZERO } else { lane(m, i.rm(), size, 0) };
    let operands = [lane(m, i.rn(), size, 0), b, m.get(Reg::FPCR)];
    let (mut flags, mut raised) = (m.call(operation.result, operands), m.call(operation.raised, operands));
    if is_conditional {
        let holds = m.holds(i.bits(15, 12));
        flags = m.select(holds, flags, M::Value::of(i.bits(3, 0).into()));
        raised = m.select(holds, raised, M::Value::ZERO);
    }
    raise(m, raised);
    m.set_flags(flags);
}

fn move_bits<M: Machine>(m: &mut M, i: Opcode, size: u32, index: u32) {
    let value = if i.bit(16) { m.x(i.rn(), size) } else { lane(m, i.rn(), size, index) };
    match (i.bit(16), index) {
        (false, _) => m.set_x(i.rd(), value, size),
        (true, 0) => m.set_scalar(i.rd(), value, size),
        (true, _) => set_lane(m, i.rd(), size, index, value),
    }
}

/// Converts between a float and an integer or a fixed-point number in a general register.
fn convert<M: Machine>(m: &mut M, i: Opcode, size: u32) -> Option<()> {
    let (rounding, is_to_float) = match (i.bits(20, 19), i.bits(18, 17)) {
        (0b00, 0b01) => (Rounding::AS_FPCR, true),
        (rmode, 0b00) => (Rounding(rmode), false),
        (0b00, 0b10) => (Rounding::TIES_AWAY, false),
        _ if i.is(0xffff_fc00, 0x1e7e_0000) => {
            let float = lane(m, i.rn(), 64, 0);
            let result = float_operation!(64, Fpu::javascript_integer).run_with(m, float, 0);
            let is_exact = m.field(result, 32, 1);
            let flags = m.op_with(Op::Lsl, is_exact, 2_u32);
            m.set_flags(flags);
            m.set_x(i.rd(), result, 32);
            return Some(());
        }
        _ => return None,
    };
    let fraction_bits = if i.bit(21) { 0 } else { 64 - i.bits(15, 10) };
    let fixed = FixedPoint { width: i.width(), is_signed: !i.bit(16), fraction_bits, rounding };
    let (operation, parameter) = FloatOperation::fixed_point(size, fixed, is_to_float);
    let source = if is_to_float { m.x(i.rn(), i.width()) } else { lane(m, i.rn(), size, 0) };
    let result = operation.run_with(m, source, parameter);
    if is_to_float {
        m.set_scalar(i.rd(), result, size)
    } else {
        m.set_x(i.rd(), result, i.width())
    }
    Some(())
}
