//! Data processing on the general registers.

use etmdb_core::Address;

use super::lanes::{Pick, pick};
use super::opcode::Opcode;
use super::operands::Operands;
use super::pointer;
use crate::algebra::{Comparison, Function, Op, Word, ones};
use crate::semantics::{Machine, Reg};

/// Forgets what a data-processing instruction that is not modelled may write.
pub fn unmodelled<M: Machine>(m: &mut M, i: Opcode) {
    // Number 31 may be sp. Some that authenticate imply x17 or x30.
    for register in [Reg::x(i.rd()), Reg::NZCV] {
        m.forget(register);
    }
    if i.is(0x7f80_0000, 0x7380_0000) || i.is(0x7fff_0000, 0x5ac1_0000) {
        for register in [Reg::x(17), Reg::LR] {
            m.forget(register);
        }
    }
}

/// Runs an instruction of the class "Data Processing -- Immediate".
pub fn with_immediate<M: Machine>(m: &mut M, i: Opcode, pc: Address) -> Option<()> {
    let width = i.width();
    match i.bits(25, 23) {
        0b000 | 0b001 => {
            let offset = i.signed(23, 5) << 2 | u64::from(i.bits(30, 29));
            let address = if i.bit(31) { Address(pc.0 & !0xfff) + (offset << 12) } else { pc + offset };
            m.set_x(i.rd(), M::Value::of(address.0), 64);
        }
        0b010 => {
            let operand = m.x_or_sp(i.rn(), width);
            let result = add_or_subtract(m, i, operand, M::Value::of((i.bits(21, 10) << (12 * i.bits(22, 22))).into()));
            set_unless_flags(m, i, result, i.bit(29));
        }
        0b011 if i.is(0xbfc0_c000, 0x9180_0000) => pointer::add_with_tag(m, i),
        0b011 if i.is(0x7ff0_0000, 0x11c0_0000) => {
            let which = Pick { is_signed: !i.bit(18), is_least: i.bit(19) };
            let immediate = if which.is_signed { i.signed(17, 10) & ones(width) } else { i.bits(17, 10).into() };
            let value = m.x(i.rn(), width);
            let result = pick(m, which, value, M::Value::of(immediate), width);
            m.set_x(i.rd(), result, width);
        }
        0b100 => {
            let mask = bit_mask(i)?;
            let result = logical(m, i, M::Value::of(mask));
            set_unless_flags(m, i, result, i.bits(30, 29) == 0b11);
        }
        0b101 => {
            let (shift, immediate) = (16 * i.bits(22, 21), u64::from(i.bits(20, 5)));
            let result = match i.bits(30, 29) {
                0b00 => M::Value::of(!(immediate << shift)),
                0b10 => M::Value::of(immediate << shift),
                _ => {
                    let old = m.x(i.rd(), 64);
                    m.insert(old, M::Value::of(immediate), shift, 16)
                }
            };
            m.set_x(i.rd(), result, width);
        }
        0b110 if i.bits(21, 16).max(i.bits(15, 10)) < width => bitfield(m, i),
        0b111 if i.bits(30, 29) == 0 => {
            let (high, low) = (m.x(i.rn(), width), m.x(i.rm(), width));
            let result = extract(m, high, low, M::Value::of(i.bits(15, 10).into()), width);
            m.set_x(i.rd(), result, width);
        }
        _ => return None,
    }
    Some(())
}

/// Runs an instruction of the class "Data Processing -- Register".
pub fn with_registers<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let width = i.width();
    let result = match (i.bit(28), i.bits(24, 21)) {
        (false, 0b0000..=0b0111) => {
            let operand = shifted_register(m, i);
            let operand = if i.bit(21) { m.op_with(Op::Xor, operand, ones(width)) } else { operand };
            logical(m, i, operand)
        }
        (false, _) if !i.bit(21) => {
            let (a, b) = (m.x(i.rn(), width), shifted_register(m, i));
            add_or_subtract(m, i, a, b)
        }
        (false, _) => {
            let (a, b) = (m.x_or_sp(i.rn(), width), extended_register(m, i, i.bits(12, 10)));
            let b = m.truncate(b, width);
            let result = add_or_subtract(m, i, a, b);
            set_unless_flags(m, i, result, i.bit(29));
            return Some(());
        }
        (true, 0b0000) if i.bits(15, 10) == 0 => with_carry(m, i),
        (true, 0b0000) => return move_to_flags(m, i),
        (true, 0b0010) => {
            let b = if i.bit(11) { M::Value::of(i.rm().into()) } else { m.x(i.rm(), width) };
            let (a, holds) = (m.x(i.rn(), width), m.holds(i.bits(15, 12)));
            let compared = m.op(Op::Flags(Comparison { subtracts: i.bit(30), width: width as u8 }), a, b);
            let flags = m.select(holds, compared, M::Value::of(i.bits(3, 0).into()));
            m.set_flags(flags);
            return Some(());
        }
        (true, 0b0100) => {
            let (a, b, holds) = (m.x(i.rn(), width), m.x(i.rm(), width), m.holds(i.bits(15, 12)));
            let b = if i.bit(30) { m.op_with(Op::Xor, b, u64::MAX) } else { b };
            let b = m.truncate(b.plus(i.bit(10).into()), width);
            m.select(holds, a, b)
        }
        (true, 0b0110) if !i.bit(30) && matches!(i.bits(15, 10), 0 | 4 | 5 | 12) => return pointer::two_sources(m, i),
        (true, 0b0110) if i.bit(29) => return None,
        (true, 0b0110) if i.bit(30) => one_source(m, i)?,
        (true, 0b0110) => two_sources(m, i)?,
        (true, 0b1000..) => three_sources(m, i)?,
        _ => return None,
    };
    m.set_x(i.rd(), result, width);
    Some(())
}

/// Writes Rd. Number 31 is sp, unless the instruction sets the flags.
fn set_unless_flags<M: Machine>(m: &mut M, i: Opcode, result: M::Value, sets_flags: bool) {
    if sets_flags { m.set_x(i.rd(), result, i.width()) } else { m.set_x_or_sp(i.rd(), result, i.width()) }
}

fn add_or_subtract<M: Machine>(m: &mut M, i: Opcode, a: M::Value, b: M::Value) -> M::Value {
    let subtracts = i.bit(30);
    if i.bit(29) {
        let flags = m.op(Op::Flags(Comparison { subtracts, width: i.width() as u8 }), a, b);
        m.set(Reg::NZCV, flags);
        if i.rd() == 31 {
            return M::Value::ZERO;
        }
    }
    m.op(if subtracts { Op::Sub } else { Op::Add }, a, b)
}

fn with_carry<M: Machine>(m: &mut M, i: Opcode) -> M::Value {
    let width = i.width();
    let (a, b, flags) = (m.x(i.rn(), width), m.x(i.rm(), width), m.get(Reg::NZCV));
    let (b, carry) = (if i.bit(30) { m.op_with(Op::Xor, b, ones(width)) } else { b }, m.field(flags, 1, 1));
    if i.bit(29) {
        // With a carry in, the sum is a difference with the complement.
        let complement = m.op_with(Op::Xor, b, ones(width));
        let [without, with] = [(false, b), (true, complement)]
            .map(|(subtracts, b)| m.op(Op::Flags(Comparison { subtracts, width: width as u8 }), a, b));
        let flags = m.select(carry, with, without);
        m.set_flags(flags);
    }
    let sum = m.op(Op::Add, a, b);
    m.op(Op::Add, sum, carry)
}

/// Runs RMIF, SETF8 or SETF16.
fn move_to_flags<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let (value, old) = (m.x(i.rn(), 64), m.get(Reg::NZCV));
    let new = if i.is(0xffe0_7c10, 0xba00_0400) {
        extract(m, value, value, M::Value::of(i.bits(20, 15).into()), 64)
    } else if i.is(0xffff_bc1f, 0x3a00_080d) {
        let width = 8 << i.bits(14, 14);
        let evaluate = |value: u64, width: u64, _| {
            let sign = value >> (width - 1) & 1;
            Some(sign << 3 | u64::from(value & ones(width as u32) == 0) << 2 | (sign ^ value >> width))
        };
        let value = m.truncate(value, width + 1);
        m.call(evaluate, [value, M::Value::of(width.into()), M::Value::ZERO])
    } else {
        return None;
    };
    let flags = m.merge(old, new, M::Value::of(i.bits(3, 0).into()));
    m.set_flags(flags);
    Some(())
}

fn logical<M: Machine>(m: &mut M, i: Opcode, b: M::Value) -> M::Value {
    let a = m.x(i.rn(), i.width());
    let result = m.op([Op::And, Op::Or, Op::Xor, Op::And][i.bits(30, 29) as usize], a, b);
    if i.bits(30, 29) == 0b11 {
        // Adding zero sets N and Z, and clears C and V.
        let flags = m.op(Op::Flags(Comparison { subtracts: false, width: i.width() as u8 }), result, M::Value::ZERO);
        m.set(Reg::NZCV, flags);
    }
    result
}

/// Returns the immediate of a logical instruction: a run of ones, rotated within an element that repeats.
fn bit_mask(i: Opcode) -> Option<u64> {
    let size = 1 << (i.bits(22, 22) << 6 | !i.bits(15, 10) & 0x3f).checked_ilog2()?;
    let (run, rotation) = (ones(i.bits(15, 10) % size + 1), i.bits(21, 16) % size);
    let repeated = run.wrapping_mul(u64::MAX / ones(size));
    Some(repeated.rotate_right(rotation) & ones(i.width()))
}

fn bitfield<M: Machine>(m: &mut M, i: Opcode) {
    let (width, immr, imms) = (i.width(), i.bits(21, 16), i.bits(15, 10));
    let (from, to, length) = if imms >= immr { (immr, 0, imms - immr + 1) } else { (0, width - immr, imms + 1) };
    let source = m.x(i.rn(), 64);
    let field = m.op_with(Op::Lsr, source, from);
    let result = if i.bits(30, 29) == 0b01 {
        let old = m.x(i.rd(), 64);
        m.insert(old, field, to, length)
    } else {
        let field = m.extend(field, length, i.bits(30, 29) == 0b00);
        m.op_with(Op::Lsl, field, to)
    };
    m.set_x(i.rd(), result, width);
}

/// Returns `width` bits of `high:low`, from bit `amount` up.
fn extract<M: Machine>(m: &mut M, high: M::Value, low: M::Value, amount: M::Value, width: u32) -> M::Value {
    // In two steps, since one shift cannot be by the whole width.
    let (rest, high) = (m.op_with(Op::Xor, amount, width - 1), m.op_with(Op::Lsl, high, 1_u32));
    let (high, low) = (m.op(Op::Lsl, high, rest), m.op(Op::Lsr, low, amount));
    m.op(Op::Or, high, low)
}

fn shift<M: Machine>(m: &mut M, kind: u32, value: M::Value, amount: M::Value, width: u32) -> M::Value {
    let result = match kind {
        _ if amount == M::Value::ZERO => return value,
        0b00 => m.op(Op::Lsl, value, amount),
        0b01 => m.op(Op::Lsr, value, amount),
        0b10 => {
            let value = m.sign_extend(value, width);
            m.op(Op::Asr, value, amount)
        }
        _ => extract(m, value, value, amount, width),
    };
    m.truncate(result, width)
}

fn shifted_register<M: Machine>(m: &mut M, i: Opcode) -> M::Value {
    let value = m.x(i.rm(), i.width());
    shift(m, i.bits(23, 22), value, M::Value::of(i.bits(15, 10).into()), i.width())
}

/// Returns Rm, extended as the `option` field says, and shifted left.
pub fn extended_register<M: Machine>(m: &mut M, i: Opcode, shift: u32) -> M::Value {
    let value = m.x(i.rm(), 64);
    let value = m.extend(value, 8 << i.bits(14, 13), i.bit(15));
    m.op_with(Op::Lsl, value, shift)
}

fn one_source<M: Machine>(m: &mut M, i: Opcode) -> Option<M::Value> {
    let width = i.width();
    let function: Function = match (i.rm(), i.bits(15, 10)) {
        (0, 0) => |a, width, _| Some(a.reverse_bits() >> (64 - width)),
        (0, container @ 1..=3) => {
            let value = m.x(i.rn(), width);
            return Some(reverse(m, value, 8, 8 << container));
        }
        (0, 4) => |a, width, _| Some(u64::from(a.leading_zeros()) + width - 64),
        (0, 5) => |a, width, _| Some(leading_sign_bits(a, width as u32).into()),
        (0, 6) => |a, width, _| Some(u64::from(a.trailing_zeros()).min(width)),
        (0, 7) => |a, _, _| Some(a.count_ones().into()),
        (0, 8) => |a, width, _| Some(if a >> (width - 1) == 1 { a.wrapping_neg() } else { a }),
        // PACIA to XPACD.
        (1, 0..=17) => {
            let old = m.x(i.rd(), 64);
            return Some(if i.bit(14) { pointer::stripped(m, old) } else { pointer::with_unknown_signature(m, old) });
        }
        _ => return None,
    };
    let value = m.x(i.rn(), width);
    let result = m.call(function, [value, M::Value::of(width.into()), M::Value::ZERO]);
    Some(if i.bit(12) { m.truncate(result, 7) } else { result })
}

/// Returns how many bits below the top one of `width` are the same as it.
pub fn leading_sign_bits(value: u64, width: u32) -> u32 {
    ((value ^ value >> 1) & ones(width - 1)).leading_zeros() + width - 65
}

/// Reverses the order of the elements within each container. Sizes are in bits.
pub fn reverse<M: Machine>(m: &mut M, mut value: M::Value, mut element: u32, container: u32) -> M::Value {
    while element < container {
        let (down, up) = (m.op_with(Op::Lsr, value, element), m.op_with(Op::Lsl, value, element));
        value = m.merge(up, down, M::Value::of(u64::MAX / ones(2 * element) * ones(element)));
        element *= 2;
    }
    value
}

fn two_sources<M: Machine>(m: &mut M, i: Opcode) -> Option<M::Value> {
    let (width, kind) = (i.width(), i.bits(15, 10));
    let (a, b) = (m.x(i.rn(), width), m.x(i.rm(), width));
    Some(match kind {
        0b000010 => m.call_rising(|a, b, _| Some(a.checked_div(b).unwrap_or(0)), a, b),
        0b000011 => {
            let (a, b) = (m.sign_extend(a, width), m.sign_extend(b, width));
            m.call_rising(|a, b, _| Some(if b == 0 { 0 } else { (a as i64).wrapping_div(b as i64) as u64 }), a, b)
        }
        0b001000..=0b001011 => {
            let amount = m.op_with(Op::And, b, width - 1);
            shift(m, kind & 3, a, amount, width)
        }
        0b011000..=0b011011 => pick(m, Pick { is_signed: !i.bit(10), is_least: i.bit(11) }, a, b, width),
        0b010000..=0b010111 => {
            let (sum, data, size) = (m.x(i.rn(), 32), m.x(i.rm(), 8 << (kind & 3)), 8_u64 << (kind & 3));
            let polynomial = if kind & 4 == 0 { 0xedb8_8320 } else { 0x82f6_3b78 };
            let divide = |bits, polynomial, size| {
                Some((0..size).fold(bits, |bits: u64, _| (bits >> 1) ^ (polynomial * (bits & 1))))
            };
            let bits = m.op(Op::Xor, sum, data);
            m.call(divide, [bits, M::Value::of(polynomial), M::Value::of(size)])
        }
        _ => return None,
    })
}

fn three_sources<M: Machine>(m: &mut M, i: Opcode) -> Option<M::Value> {
    let (a, b) = (m.x(i.rn(), 64), m.x(i.rm(), 64));
    let (a, b) = match i.bits(23, 21) {
        0b000 => (a, b),
        0b001 | 0b101 => (m.extend(a, 32, !i.bit(23)), m.extend(b, 32, !i.bit(23))),
        0b010 => {
            return Some(m.call_rising(|a, b, _| Some(((a as i64 as i128 * b as i64 as i128) >> 64) as u64), a, b));
        }
        0b110 => return Some(m.call_rising(|a, b, _| Some(((u128::from(a) * u128::from(b)) >> 64) as u64), a, b)),
        _ => return None,
    };
    let (addend, product) = (m.x(i.ra(), 64), m.op(Op::Mul, a, b));
    Some(m.op(if i.bit(15) { Op::Sub } else { Op::Add }, addend, product))
}
