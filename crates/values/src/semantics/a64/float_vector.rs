//! Advanced SIMD on floating-point numbers, in its vector and scalar forms.

use super::float_operation::{FloatOperation, float_operation, is_alternate, multiply_add, negate_if};
use super::lanes::{Lanes, concatenated, indexed_element, lane, write_narrow};
use super::opcode::Opcode;
use super::operands::Operands;
use crate::algebra::{Op, Word, ones};
use crate::semantics::Machine;
use crate::semantics::fpu::{FixedPoint, Rounding, reciprocal_estimate, reciprocal_root_estimate};

/// Runs an instruction of one class, on numbers of a size.
type Class<M> = fn(&mut M, Opcode, u32) -> Option<()>;

/// Runs an Advanced SIMD instruction, if it is on floating-point numbers.
pub fn execute<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let single_or_double = 32 << i.bits(22, 22);
    let (class, size): (Class<M>, _) = if i.is(0x0f20_c400, 0x0e20_c400) {
        (three_same, single_or_double)
    } else if i.is(0x0f60_c400, 0x0e40_0400) {
        (three_same, 16)
    } else if i.is(0x0f3e_0c00, 0x0e20_0800) && matches!(i.bits(16, 12), 12..=15 | 22..) {
        (two_registers, single_or_double)
    } else if i.is(0x0f7e_0c00, 0x0e78_0800) {
        (two_registers, 16)
    } else if i.is(0x0f3f_cc00, 0x0e30_c800) {
        (across_lanes, if i.bit(29) { single_or_double } else { 16 })
    } else if i.is(0x0f80_e400, 0x0f00_e400) && i.bits(22, 20) != 0 {
        (fixed_point, 16 << i.bits(22, 20).ilog2())
    } else if i.is(0x3f00_9400, 0x2f00_1000) || i.is(0x3f20_c400, 0x2e00_c400) {
        (complex, 8 << i.bits(23, 22))
    } else if i.is(0x0f00_3400, 0x0f00_1000) && i.bits(15, 14) != 3 && i.bits(23, 22) != 1 {
        (by_element, if i.bit(23) { single_or_double } else { 16 })
    } else {
        return None;
    };
    if size == 8 || is_alternate(m) { None } else { class(m, i, size) }
}

fn three_same<M: Machine>(m: &mut M, i: Opcode, size: u32) -> Option<()> {
    let (lanes, kind, u, is_second) = (Lanes::new(i, size), i.bits(13, 11), i.bit(29), i.bit(23));
    let operation = match (kind, u, is_second) {
        (1, false, _) => {
            accumulate(m, i, lanes, is_second, |m, index| lane(m, i.rm(), size, index));
            return Some(());
        }
        (0 | 6, ..) => FloatOperation::extreme(size, is_second, kind == 0),
        (2, _, false) => float_operation!(size, Fpu::add),
        (2, false, true) => float_operation!(size, Fpu::subtract),
        (2, true, true) => float_operation!(size, |unit, a, b| unit.subtract(a, b) & !unit.sign()),
        (3, _, false) => product(size, !u),
        (4, false, false) => float_operation!(size, Fpu::equal),
        (4, true, false) => float_operation!(size, Fpu::at_least),
        (4, true, true) => float_operation!(size, Fpu::greater),
        (5, true, false) => float_operation!(size, |unit, a, b| unit.at_least(a & !unit.sign(), b & !unit.sign())),
        (5, true, true) => float_operation!(size, |unit, a, b| unit.greater(a & !unit.sign(), b & !unit.sign())),
        (7, false, false) => float_operation!(size, Fpu::reciprocal_step),
        (7, false, true) => float_operation!(size, Fpu::reciprocal_root_step),
        (7, true, false) => float_operation!(size, Fpu::divide),
        _ => return None,
    };
    let is_pairwise = u && matches!((kind, is_second), (0 | 6, _) | (2, false));
    lanes.write(m, i.rd(), |m, index| {
        let sources = if is_pairwise { [2 * index, 2 * index + 1] } else { [index, index + lanes.count] };
        let [a, b] = sources.map(|index| concatenated(m, i, lanes, index));
        operation.run(m, a, b)
    });
    Some(())
}

/// Returns FMUL or FMULX.
fn product(size: u32, is_extended: bool) -> FloatOperation {
    if is_extended { float_operation!(size, Fpu::multiply_extended) } else { float_operation!(size, Fpu::multiply) }
}

/// Runs FMLA or FMLS.
fn accumulate<M: Machine>(
    m: &mut M,
    i: Opcode,
    lanes: Lanes,
    subtracts: bool,
    factor: impl Fn(&mut M, u32) -> M::Value,
) {
    lanes.write(m, i.rd(), |m, index| {
        let [a, addend] = [i.rn(), i.rd()].map(|register| lane(m, register, lanes.size, index));
        let operands = [negate_if(m, subtracts, a, lanes.size), factor(m, index), addend];
        multiply_add(m, lanes.size, operands)
    });
}

fn by_element<M: Machine>(m: &mut M, i: Opcode, size: u32) -> Option<()> {
    let (lanes, b) = (Lanes::new(i, size), indexed_element(m, i, size));
    match (i.bit(15), i.bit(29)) {
        (false, false) => accumulate(m, i, lanes, i.bit(14), |_, _| b),
        (false, true) => return None,
        (true, is_extended) => lanes.write(m, i.rd(), |m, index| {
            let a = lane(m, i.rn(), size, index);
            product(size, is_extended).run(m, a, b)
        }),
    }
    Some(())
}

/// Runs FCMLA and FCADD. The even lanes are the real parts.
fn complex<M: Machine>(m: &mut M, i: Opcode, size: u32) -> Option<()> {
    let is_indexed = i.bit(24);
    if size == 64 && (is_indexed || !i.bit(30)) || !is_indexed && i.bit(13) && i.bit(11) {
        return None;
    }
    let is_addition = !is_indexed && i.bit(13);
    // In quarter turns.
    let rotation = match (is_indexed, is_addition) {
        (true, _) => i.bits(14, 13),
        (_, true) => 2 * i.bits(12, 12) + 1,
        _ => i.bits(12, 11),
    };
    let chosen = if size == 16 { i.bits(11, 11) << 1 | i.bits(21, 21) } else { i.bits(11, 11) };
    Lanes::new(i, size).write(m, i.rd(), |m, index| {
        let (pair, part) = (if is_indexed { 2 * chosen } else { index & !1 }, index & 1);
        let b = lane(m, i.rm(), size, pair + (part ^ rotation & 1));
        let b = negate_if(m, if part == 0 { matches!(rotation, 1 | 2) } else { rotation >= 2 }, b, size);
        if is_addition {
            let a = lane(m, i.rn(), size, index);
            return float_operation!(size, Fpu::add).run(m, a, b);
        }
        let operands = [lane(m, i.rn(), size, index & !1 | rotation & 1), b, lane(m, i.rd(), size, index)];
        multiply_add(m, size, operands)
    });
    Some(())
}

/// Runs an operation with a parameter on each lane of Vn.
fn each<M: Machine>(m: &mut M, i: Opcode, size: u32, (operation, parameter): (FloatOperation, u64)) {
    Lanes::new(i, size).write(m, i.rd(), |m, index| {
        let a = lane(m, i.rn(), size, index);
        operation.run_with(m, a, parameter)
    });
}

fn fixed_point<M: Machine>(m: &mut M, i: Opcode, size: u32) -> Option<()> {
    // After a scalar FCVTZS of a half, QEMU 7.2 extends the sign, and a core does not.
    if i.is(0xfff0_fc00, 0x5f10_fc00) {
        return None;
    }
    let fraction_bits = 2 * size - i.bits(22, 16);
    let fixed = FixedPoint { width: size, is_signed: !i.bit(29), fraction_bits, rounding: Rounding::TO_ZERO };
    let kind @ (0 | 3) = i.bits(12, 11) else { return None };
    each(m, i, size, FloatOperation::fixed_point(size, fixed, kind == 0));
    Some(())
}

fn two_registers<M: Machine>(m: &mut M, i: Opcode, size: u32) -> Option<()> {
    let (kind, u, is_second) = (i.bits(16, 12), i.bit(29), i.bit(23));
    let integer = |rounding| FixedPoint { width: size, is_signed: !u, fraction_bits: 0, rounding };
    let rmode = i.bits(12, 12) << 1 | i.bits(23, 23);
    let operation = match (kind, u, is_second) {
        (12, false, true) => (float_operation!(size, Fpu::greater), 0),
        (12, true, true) => (float_operation!(size, Fpu::at_least), 0),
        (13, false, true) => (float_operation!(size, Fpu::equal), 0),
        (13, true, true) => (float_operation!(size, |unit, a, zero| unit.at_least(zero, a)), 0),
        (14, false, true) => (float_operation!(size, |unit, a, zero| unit.greater(zero, a)), 0),
        (15, _, true) => {
            let signs = (u64::MAX / ones(size)) << (size - 1);
            Lanes::new(i, 64).write(m, i.rd(), |m, half| {
                let value = lane(m, i.rn(), 64, half);
                if u { m.op_with(Op::Xor, value, signs) } else { m.op_with(Op::And, value, !signs) }
            });
            return Some(());
        }
        (22 | 23, _, false) if size > 16 => return resize(m, i, size),
        (24 | 25, false, _) => FloatOperation::round_to_integral(size, rmode),
        (24, true, false) => FloatOperation::round_to_integral(size, Rounding::TIES_AWAY.0),
        (25, true, _) => FloatOperation::round_to_integral(size, 6 + u32::from(is_second)),
        (26 | 27, ..) => FloatOperation::fixed_point(size, integer(Rounding(rmode)), false),
        (28, _, false) => FloatOperation::fixed_point(size, integer(Rounding::TIES_AWAY), false),
        (28, false, true) if size == 32 => (float_operation!(32, |_, a, _| unsigned_estimate(a, false)), 0),
        (28, true, true) if size == 32 => (float_operation!(32, |_, a, _| unsigned_estimate(a, true)), 0),
        (29, _, false) => FloatOperation::fixed_point(size, integer(Rounding::AS_FPCR), true),
        (29, false, true) => (float_operation!(size, Fpu::reciprocal), 0),
        (29, true, true) => (float_operation!(size, Fpu::reciprocal_root), 0),
        (30 | 31, _, false) => FloatOperation::round_to_range(size, kind == 31, !u),
        (31, false, true) => (float_operation!(size, Fpu::reciprocal_exponent), 0),
        (31, true, true) => (float_operation!(size, Fpu::square_root), 0),
        _ => return None,
    };
    each(m, i, size, operation);
    Some(())
}

/// Runs URECPE or URSQRTE.
fn unsigned_estimate(a: u64, is_root: bool) -> u64 {
    match (a >> 23, is_root) {
        (scaled @ 256.., false) => reciprocal_estimate(scaled) << 23,
        (scaled @ 128.., true) => reciprocal_root_estimate(scaled) << 23,
        _ => ones(32),
    }
}

/// Runs FCVTN, FCVTXN and FCVTL. `wide` is the size of the wider format.
fn resize<M: Machine>(m: &mut M, i: Opcode, wide: u32) -> Option<()> {
    let (narrow, count) = (wide / 2, if i.bit(28) { 1 } else { 128 / wide });
    let operation = match (i.bit(12), i.bit(29)) {
        (false, false) => FloatOperation::convert(wide),
        (false, true) if wide == 64 => float_operation!(64, Fpu::convert_to_odd),
        (true, false) => {
            Lanes { size: wide, count }.write(m, i.rd(), |m, index| {
                let a = lane(m, i.rn(), narrow, index + i.bits(30, 30) * count);
                FloatOperation::convert(narrow).run_with(m, a, wide.into())
            });
            return Some(());
        }
        _ => return None,
    };
    let [result, _] = Lanes { size: narrow, count }.join(m, |m, index| {
        let a = lane(m, i.rn(), wide, index);
        operation.run_with(m, a, narrow.into())
    });
    write_narrow(m, i, result);
    Some(())
}

/// Reduces a whole vector or, in the scalar forms, a pair.
fn across_lanes<M: Machine>(m: &mut M, i: Opcode, size: u32) -> Option<()> {
    let operation = match i.bits(13, 12) {
        1 => float_operation!(size, Fpu::add),
        kind @ (0 | 3) => FloatOperation::extreme(size, i.bit(23), kind == 0),
        _ => return None,
    };
    let mut count = if i.bit(28) { 2 } else { Lanes::new(i, size).count as usize };
    let mut values = [M::Value::ZERO; 8];
    for (index, value) in (0..).zip(&mut values[..count]) {
        *value = lane(m, i.rn(), size, index);
    }
    while count > 1 {
        count /= 2;
        for index in 0..count {
            values[index] = operation.run(m, values[2 * index], values[2 * index + 1]);
        }
    }
    m.set_scalar(i.rd(), values[0], size);
    Some(())
}
