//! Advanced SIMD on integers, lane by lane: the moves, the comparisons of glibc's string functions, and plain
//! arithmetic.

use super::float_operation;
use super::integer::reverse;
use super::lanes::{
    EQ, GE, GT, HI, HS, LE, LT, Lanes, Pick, concatenated, lane, mask_if, pick, set_lane, write_duplicated,
    write_narrow,
};
use super::opcode::Opcode;
use super::operands::Operands;
use crate::algebra::{Op, Word, ones};
use crate::semantics::Machine;

/// Runs an Advanced SIMD instruction, if it is one of these.
pub fn execute<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    if i.is(0x0fe0_8400, 0x0e00_0400) {
        copy(m, i)
    } else if i.is(0x1ff8_0400, 0x0f00_0400) {
        modified_immediate(m, i)
    } else if i.is(0x0f80_0400, 0x0f00_0400) {
        shift_by_immediate(m, i)
    } else if i.is(0x1f20_fc00, 0x0e20_1c00) {
        logical(m, i)
    } else if i.is(0x0f20_0400, 0x0e20_0400) {
        three_same(m, i)
    } else if i.is(0x1f20_0c00, 0x0e20_0000) {
        three_different(m, i)
    } else if i.is(0x0f3e_0c00, 0x0e20_0800) {
        two_registers(m, i)
    } else if i.is(0x0f3e_0c00, 0x0e30_0800) {
        across_lanes(m, i)
    } else if i.is(0x3f20_8c00, 0x0e00_0800) {
        permute(m, i)
    } else if i.is(0x3fe0_8400, 0x2e00_0000) {
        let lanes = Lanes::new(i, 8);
        lanes.write(m, i.rd(), |m, index| concatenated(m, i, lanes, index + i.bits(14, 11)));
        Some(())
    } else if i.is(0x3fe0_8c00, 0x0e00_0000) {
        table(m, i)
    } else {
        None
    }
}

fn size(i: Opcode) -> u32 {
    8 << i.bits(23, 22)
}

fn copy<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let scale @ 0..4 = i.rm().trailing_zeros() else { return None };
    let (size, index) = (8 << scale, i.rm() >> (scale + 1));
    let (is_element, kind) = (i.bit(29), i.bits(14, 11));
    let value = match (is_element, kind) {
        (true, _) => lane(m, i.rn(), size, kind >> scale),
        (_, 0b0001 | 0b0011) => m.x(i.rn(), size),
        _ => lane(m, i.rn(), size, index),
    };
    match (is_element, kind) {
        (true, _) | (_, 0b0011) => set_lane(m, i.rd(), size, index, value),
        (_, 0b0000 | 0b0001) => write_duplicated(m, Lanes::new(i, size), i.rd(), value),
        _ => {
            let value = m.extend(value, size, kind == 0b0101);
            m.set_x(i.rd(), value, 32 << i.bits(30, 30));
        }
    }
    Some(())
}

fn modified_immediate<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let (byte, cmode, op) = (u64::from(i.bits(18, 16) << 5 | i.rn()), i.bits(15, 12), i.bit(29));
    let (element, size) = match (cmode, op) {
        (15, false) if i.bit(11) => (float_operation::immediate(byte, 16), 16),
        _ if i.bit(11) => return None,
        (0..=7, _) => (byte << (8 * (cmode / 2)), 32),
        (8..=11, _) => (byte << (8 * (cmode / 2 % 2)), 16),
        (12 | 13, _) => (((byte + 1) << (8 * (cmode - 11))) - 1, 32),
        (14, false) => (byte, 8),
        (14, true) => ((0..8).map(|bit| ((byte >> bit & 1) * 0xff) << (8 * bit)).sum(), 64),
        (_, false) => (float_operation::immediate(byte, 32), 32),
        (_, true) => (float_operation::immediate(byte, 64), 64),
    };
    let repeated = element * (u64::MAX / ones(size));
    let immediate = if op && cmode < 14 { !repeated } else { repeated };
    Lanes::new(i, 64).write(m, i.rd(), |m, half| match cmode {
        ..12 if cmode & 1 == 1 => {
            let old = lane(m, i.rd(), 64, half);
            m.op_with(if op { Op::And } else { Op::Or }, old, immediate)
        }
        _ => M::Value::of(immediate),
    });
    Some(())
}

/// Writes elements that are half as wide as their sources: to the low half of Vd or, if `Q` is set, to the high.
fn narrow<M: Machine>(m: &mut M, i: Opcode, size: u32, element: impl FnMut(&mut M, u32) -> M::Value) {
    let [new, _] = Lanes { size, count: 64 / size }.join(m, element);
    write_narrow(m, i, new);
}

/// Returns an element of the half that `Q` selects, extended as `U` says.
fn widened<M: Machine>(m: &mut M, i: Opcode, register: u32, size: u32, index: u32) -> M::Value {
    let value = lane(m, register, size, index + i.bits(30, 30) * 64 / size);
    m.extend(value, size, !i.bit(29))
}

fn shift_by_immediate<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let size = 8 << i.bits(22, 19).checked_ilog2()?;
    let (left, right, is_signed) = (i.bits(22, 16) - size, 2 * size - i.bits(22, 16), !i.bit(29));
    let lanes = Lanes::new(i, size);
    match i.bits(15, 11) {
        kind @ (0b00000 | 0b00010) => lanes.write(m, i.rd(), |m, index| {
            let value = lane(m, i.rn(), size, index);
            let value = m.extend(value, size, is_signed);
            // In two steps, since it may be by all 64 bits.
            let op = if is_signed { Op::Asr } else { Op::Lsr };
            let value = [1, right - 1].into_iter().fold(value, |value, amount| m.op_with(op, value, amount));
            let addend = if kind == 0 { M::Value::ZERO } else { lane(m, i.rd(), size, index) };
            m.op(Op::Add, value, addend)
        }),
        0b01010 if is_signed => lanes.write(m, i.rd(), |m, index| {
            let value = lane(m, i.rn(), size, index);
            m.op_with(Op::Lsl, value, left)
        }),
        0b10000 if is_signed && !i.bit(28) => narrow(m, i, size, |m, index| {
            let value = lane(m, i.rn(), 2 * size, index);
            m.op_with(Op::Lsr, value, right)
        }),
        0b10100 => Lanes { size: 2 * size, count: 64 / size }.write(m, i.rd(), |m, index| {
            let value = widened(m, i, i.rn(), size, index);
            m.op_with(Op::Lsl, value, left)
        }),
        _ => return None,
    }
    Some(())
}

fn logical<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    Lanes::new(i, 64).write(m, i.rd(), |m, half| {
        let [d, a, b] = [i.rd(), i.rn(), i.rm()].map(|register| lane(m, register, 64, half));
        match (i.bit(29), i.bits(23, 22)) {
            (false, 0b00) => m.op(Op::And, a, b),
            (false, 0b01) => m.merge(a, M::Value::ZERO, b),
            (false, 0b10) => m.op(Op::Or, a, b),
            (false, _) => m.merge(M::Value::of(u64::MAX), a, b),
            (true, 0b00) => m.op(Op::Xor, a, b),
            (true, 0b01) => m.merge(b, a, d),
            (true, 0b10) => m.merge(d, a, b),
            (true, _) => m.merge(a, d, b),
        }
    });
    Some(())
}

fn three_same<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let (lanes, kind, u) = (Lanes::new(i, size(i)), i.bits(15, 11), i.bit(29));
    if !matches!((kind, u), (6 | 7 | 12 | 13 | 16..=18 | 20 | 21, _) | (19 | 23, false)) {
        return None;
    }
    let size = lanes.size;
    lanes.write(m, i.rd(), |m, index| {
        let sources = if kind >= 20 { [2 * index, 2 * index + 1] } else { [index, index + lanes.count] };
        let [a, b] = sources.map(|index| concatenated(m, i, lanes, index));
        match (kind, u) {
            (6, _) => mask_if(m, if u { HI } else { GT }, a, b, size),
            (7, _) => mask_if(m, if u { HS } else { GE }, a, b, size),
            (12 | 13 | 20 | 21, _) => pick(m, Pick { is_signed: !u, is_least: kind & 1 == 1 }, a, b, size),
            (16, true) => m.op(Op::Sub, a, b),
            (16 | 23, _) => m.op(Op::Add, a, b),
            (17, true) => mask_if(m, EQ, a, b, size),
            (17, false) => {
                let common = m.op(Op::And, a, b);
                mask_if(m, HI, common, M::Value::ZERO, size)
            }
            _ => {
                let addend = if kind == 18 { lane(m, i.rd(), size, index) } else { M::Value::ZERO };
                let product = m.op(Op::Mul, a, b);
                m.op(if u { Op::Sub } else { Op::Add }, addend, product)
            }
        }
    });
    Some(())
}

fn three_different<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let (size, kind) = (size(i), i.bits(15, 12));
    let op = if kind & 2 == 0 { Op::Add } else { Op::Sub };
    match (kind, i.bit(29)) {
        _ if size == 64 => return None,
        (4 | 6, false) => narrow(m, i, size, |m, index| {
            let [a, b] = [i.rn(), i.rm()].map(|register| lane(m, register, 2 * size, index));
            let result = m.op(op, a, b);
            m.op_with(Op::Lsr, result, size)
        }),
        (0..=3 | 8 | 10 | 12, _) => Lanes { size: 2 * size, count: 64 / size }.write(m, i.rd(), |m, index| {
            let a = if kind & 1 == 1 { lane(m, i.rn(), 2 * size, index) } else { widened(m, i, i.rn(), size, index) };
            let b = widened(m, i, i.rm(), size, index);
            let (a, b) = match kind {
                0..=3 => (a, b),
                12 => (M::Value::ZERO, m.op(Op::Mul, a, b)),
                _ => (lane(m, i.rd(), 2 * size, index), m.op(Op::Mul, a, b)),
            };
            m.op(op, a, b)
        }),
        _ => return None,
    }
    Some(())
}

fn two_registers<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let (size, kind, u) = (size(i), i.bits(16, 12), i.bit(29));
    let mut each = |size, result: &dyn Fn(&mut M, M::Value) -> M::Value| {
        Lanes::new(i, size).write(m, i.rd(), |m, index| {
            let value = lane(m, i.rn(), size, index);
            result(m, value)
        });
    };
    match (kind, u) {
        (0, _) | (1, false) => each(64, &|m, value| reverse(m, value, size, 64 >> (2 * kind + u32::from(u)))),
        (5, false) => each(8, &|m, value| m.call(|byte, _, _| Some(byte.count_ones().into()), [value; 3])),
        (5, true) if size == 8 => each(64, &|m, value| m.op_with(Op::Xor, value, u64::MAX)),
        (5, true) => each(64, &|m, value| reverse(m, value, 1, 8)),
        (8 | 9, _) | (10, false) => {
            let condition = [GT, GE, EQ, LE, LT][2 * (kind as usize - 8) + usize::from(u)];
            each(size, &|m, value| mask_if(m, condition, value, M::Value::ZERO, size));
        }
        (11, _) => each(size, &|m, value| {
            let negated = m.op(Op::Sub, M::Value::ZERO, value);
            let negated = m.truncate(negated, size);
            if u { negated } else { pick(m, Pick { is_signed: true, is_least: false }, value, negated, size) }
        }),
        (18, false) => narrow(m, i, size, |m, index| lane(m, i.rn(), 2 * size, index)),
        _ => return None,
    }
    Some(())
}

fn across_lanes<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let (size, kind, is_signed) = (size(i), i.bits(16, 12), !i.bit(29));
    if !matches!(kind, 3 | 10 | 26 | 27) {
        return None;
    }
    let mut total = None;
    for index in 0..(64 << i.bits(30, 30)) / size {
        let value = lane(m, i.rn(), size, index);
        let value = m.extend(value, size, kind == 3 && is_signed);
        total = Some(match (total, kind) {
            (None, _) => value,
            (Some(total), 3 | 27) => m.op(Op::Add, total, value),
            (Some(total), _) => pick(m, Pick { is_signed, is_least: kind == 26 }, total, value, size),
        });
    }
    m.set_scalar(i.rd(), total?, if kind == 3 { 2 * size } else { size });
    Some(())
}

fn permute<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let (lanes, part) = (Lanes::new(i, size(i)), i.bits(14, 14));
    lanes.write(m, i.rd(), |m, index| {
        let source = match i.bits(13, 12) {
            0b01 => 2 * index + part,
            0b10 => index % 2 * lanes.count + index / 2 * 2 + part,
            _ => index % 2 * lanes.count + index / 2 + part * lanes.count / 2,
        };
        concatenated(m, i, lanes, source)
    });
    Some(())
}

/// Runs TBL and TBX. A byte whose index is not known by now stays unknown.
fn table<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    Lanes::new(i, 8).write(m, i.rd(), |m, index| {
        let chosen = lane(m, i.rm(), 8, index);
        match m.known_bits(chosen).exact().map(|chosen| chosen as u32) {
            Some(chosen) if chosen / 16 <= i.bits(14, 13) => lane(m, (i.rn() + chosen / 16) % 32, 8, chosen % 16),
            Some(_) if i.bit(12) => lane(m, i.rd(), 8, index),
            Some(_) => M::Value::ZERO,
            None => m.unknown(8),
        }
    });
    Some(())
}
