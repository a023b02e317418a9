//! Scalar floating point, in single and double precision.
//!
//! The host does the arithmetic. It agrees with the core only while FPCR is as Linux starts it, and not on the bits of
//! a NaN. So other results are unknown.

use super::lanes::{Lanes, lane, set_lane};
use super::opcode::Opcode;
use super::operands::Operands;
use crate::algebra::{Function, Op, Word, ones};
use crate::semantics::{Machine, Reg};

/// Forgets what a floating-point instruction that is not modelled may write.
pub fn unmodelled<M: Machine>(m: &mut M, i: Opcode) {
    m.forget_v(i.rd());
    m.forget_x(i.rd());
    m.forget(Reg::NZCV);
}

/// A [`Function`] of floats in either precision, with a float as its result.
macro_rules! arithmetic {
    ($is_double:expr, |$a:pat_param, $b:pat_param, $c:pat_param| $result:expr) => {
        if $is_double {
            (|a, b, c| {
                let [$a, $b, $c] = [a, b, c].map(f64::from_bits);
                Some($result).filter(|result: &f64| !result.is_nan()).map(f64::to_bits)
            }) as Function
        } else {
            |a, b, c| {
                let [$a, $b, $c] = [a, b, c].map(|bits| f32::from_bits(bits as u32));
                Some($result).filter(|result: &f32| !result.is_nan()).map(|result| result.to_bits().into())
            }
        }
    };
}

/// Returns a float of either width as a double, which is exact.
fn number(bits: u64, width: u64) -> f64 {
    if width == 64 { f64::from_bits(bits) } else { f32::from_bits(bits as u32).into() }
}

/// Returns the host's result if FPCR is zero, and otherwise an unknown.
fn compute<M: Machine>(m: &mut M, function: Function, operands: [M::Value; 3]) -> M::Value {
    let (control, result, other) = (m.get(Reg::FPCR), m.call(function, operands), m.unknown(64));
    let is_default = m.op(Op::Equal, control, M::Value::ZERO);
    m.select(is_default, result, other)
}

/// Returns the bits of the float that an 8-bit immediate stands for.
pub fn immediate(byte: u64, is_double: bool) -> u64 {
    let exponent = ((byte >> 4 & 7) ^ 4) as i32 - 3;
    let value = (16 + (byte & 15)) as f64 / 16.0 * 2_f64.powi(exponent) * if byte & 0x80 == 0 { 1.0 } else { -1.0 };
    if is_double { value.to_bits() } else { (value as f32).to_bits().into() }
}

/// Runs a scalar floating-point instruction.
pub fn execute<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    // FMOV to and from the top half of a register.
    if i.is(0xfffe_fc00, 0x9eae_0000) {
        return move_bits(m, i, 64, 1);
    } else if i.bit(23) {
        return None;
    }
    let is_double = i.bit(22);
    let width = 32 << i.bits(22, 22);
    if !i.bit(24) && (!i.bit(21) || i.bits(15, 10) == 0) {
        return convert(m, i, width);
    }
    let [a, b] = [i.rn(), i.rm()].map(|register| lane(m, register, width, 0));
    let sign = 1_u64 << (width - 1);
    let result = match (i.bit(24), i.bits(11, 10)) {
        (true, _) => {
            let c = lane(m, i.ra(), width, 0);
            let a = m.op_with(Op::Xor, a, sign * u64::from(i.bit(21) != i.bit(15)));
            let c = m.op_with(Op::Xor, c, sign * u64::from(i.bit(21)));
            compute(m, arithmetic!(is_double, |a, b, c| a.mul_add(b, c)), [a, b, c])
        }
        (_, 0b01) => {
            let (holds, compared) = (m.holds(i.bits(15, 12)), compare(m, a, b, width));
            let flags = m.select(holds, compared, M::Value::of(i.bits(3, 0).into()));
            m.set_flags(flags);
            return Some(());
        }
        (_, 0b10) => compute(m, two_sources(i, is_double)?, [a, b, b]),
        (_, 0b11) => {
            let holds = m.holds(i.bits(15, 12));
            m.select(holds, a, b)
        }
        _ if i.bit(12) => M::Value::of(immediate(i.bits(20, 13).into(), is_double)),
        _ if i.bit(13) => {
            let flags = compare(m, a, if i.bit(3) { M::Value::ZERO } else { b }, width);
            m.set_flags(flags);
            return Some(());
        }
        _ => match i.bits(20, 15) {
            0 => a,
            1 => m.op_with(Op::And, a, !sign),
            2 => m.op_with(Op::Xor, a, sign),
            kind @ (4 | 5) => {
                let narrowed: Function = |a, from, _| Some(number(a, from)).filter(|a| !a.is_nan()).map(single_bits);
                let widened: Function = |a, from, _| Some(number(a, from)).filter(|a| !a.is_nan()).map(f64::to_bits);
                let result = compute(m, if kind == 4 { narrowed } else { widened }, [a, M::Value::of(width.into()), a]);
                m.set_scalar(i.rd(), result, 32 << (kind - 4));
                return Some(());
            }
            kind => compute(m, one_source(kind, is_double)?, [a; 3]),
        },
    };
    m.set_scalar(i.rd(), result, width);
    Some(())
}

fn single_bits(value: f64) -> u64 {
    (value as f32).to_bits().into()
}

fn one_source(kind: u32, is_double: bool) -> Option<Function> {
    Some(match kind {
        3 => arithmetic!(is_double, |a, _, _| a.sqrt()),
        8 | 14 | 15 => arithmetic!(is_double, |a, _, _| a.round_ties_even()),
        9 => arithmetic!(is_double, |a, _, _| a.ceil()),
        10 => arithmetic!(is_double, |a, _, _| a.floor()),
        11 => arithmetic!(is_double, |a, _, _| a.trunc()),
        12 => arithmetic!(is_double, |a, _, _| a.round()),
        _ => return None,
    })
}

fn two_sources(i: Opcode, is_double: bool) -> Option<Function> {
    Some(match i.bits(15, 12) {
        0 => arithmetic!(is_double, |a, b, _| a * b),
        1 => arithmetic!(is_double, |a, b, _| a / b),
        2 => arithmetic!(is_double, |a, b, _| a + b),
        3 => arithmetic!(is_double, |a, b, _| a - b),
        // The total order puts +0 above -0, as the core does.
        4 | 6 => {
            arithmetic!(is_double, |a, b, _| if a.partial_cmp(&b).and(Some(a.total_cmp(&b)))?.is_gt() { a } else { b })
        }
        5 | 7 => {
            arithmetic!(is_double, |a, b, _| if a.partial_cmp(&b).and(Some(a.total_cmp(&b)))?.is_lt() { a } else { b })
        }
        8 => arithmetic!(is_double, |a, b, _| -(a * b)),
        _ => return None,
    })
}

fn compare<M: Machine>(m: &mut M, a: M::Value, b: M::Value, width: u32) -> M::Value {
    let flags = |a, b, width| {
        let order = number(a, width).partial_cmp(&number(b, width));
        Some(order.map_or(0b0011, |order| [0b1000, 0b0110, 0b0010][(order as i8 + 1) as usize]))
    };
    compute(m, flags, [a, b, M::Value::of(width.into())])
}

fn move_bits<M: Machine>(m: &mut M, i: Opcode, width: u32, index: u32) -> Option<()> {
    let value = if i.bit(16) { m.x(i.rn(), width) } else { lane(m, i.rn(), width, index) };
    match (i.bit(16), index) {
        (false, _) => m.set_x(i.rd(), value, width),
        (true, 0) => m.set_scalar(i.rd(), value, width),
        (true, _) => set_lane(m, i.rd(), width, index, value),
    }
    Some(())
}

/// A conversion between a float and an integer or a fixed-point number.
#[derive(Clone, Copy)]
struct Conversion {
    float_width: u32,
    integer_width: u32,
    is_signed: bool,
    fraction_bits: u32,
}

impl Conversion {
    fn to_float<M: Machine>(self, m: &mut M, integer: M::Value) -> M::Value {
        let convert = |integer: u64, is_signed: u64, width: u64| {
            let integer = if is_signed == 1 { i128::from(integer as i64) } else { integer.into() };
            Some(if width == 64 { (integer as f64).to_bits() } else { (integer as f32).to_bits().into() })
        };
        let integer = m.extend(integer, self.integer_width, self.is_signed);
        let whole =
            compute(m, convert, [integer, M::Value::of(self.is_signed.into()), M::Value::of(self.float_width.into())]);
        self.scaled(m, whole, -1)
    }

    /// Converts with saturation. `rounding` is that of FRINT, as [`one_source`] numbers them.
    fn to_integer<M: Machine>(self, m: &mut M, float: M::Value, rounding: u32) -> Option<M::Value> {
        let float = self.scaled(m, float, 1);
        let whole = compute(m, one_source(rounding, self.float_width == 64)?, [float; 3]);
        let saturate = |bits: u64, width: u64, greatest: u64| {
            // Only the greatest value of a signed type has an odd number of bits.
            let least = if greatest.count_ones() % 2 == 1 { -i128::from(greatest) - 1 } else { 0 };
            Some((number(bits, width) as i128).clamp(least, greatest.into()) as u64)
        };
        let greatest = ones(self.integer_width - u32::from(self.is_signed));
        Some(m.call(saturate, [whole, M::Value::of(self.float_width.into()), M::Value::of(greatest)]))
    }

    /// Moves the binary point, which is exact.
    fn scaled<M: Machine>(self, m: &mut M, float: M::Value, direction: i32) -> M::Value {
        let (factor, is_double) = (2_f64.powi(direction * self.fraction_bits as i32), self.float_width == 64);
        let factor = M::Value::of(if is_double { factor.to_bits() } else { single_bits(factor) });
        if self.fraction_bits == 0 {
            float
        } else {
            m.call(arithmetic!(is_double, |a, b, _| a * b), [float, factor, factor])
        }
    }
}

fn convert<M: Machine>(m: &mut M, i: Opcode, float_width: u32) -> Option<()> {
    let fraction_bits = if i.bit(21) { 0 } else { 64 - i.bits(15, 10) };
    let conversion = Conversion { float_width, integer_width: i.width(), is_signed: !i.bit(16), fraction_bits };
    let rounding = match (i.bits(20, 19), i.bits(18, 17)) {
        (0b00, 0b11) if float_width == i.width() => return move_bits(m, i, float_width, 0),
        (0b00, 0b01) => {
            let integer = m.x(i.rn(), 64);
            let float = conversion.to_float(m, integer);
            m.set_scalar(i.rd(), float, float_width);
            return Some(());
        }
        (rmode, 0b00) => 8 + rmode,
        (0b00, 0b10) => 12,
        _ => return None,
    };
    let float = lane(m, i.rn(), float_width, 0);
    let integer = conversion.to_integer(m, float, rounding)?;
    m.set_x(i.rd(), integer, i.width());
    Some(())
}

/// Converts each element to a float, or to an integer by rounding towards zero.
pub fn convert_lanes<M: Machine>(m: &mut M, i: Opcode, is_to_float: bool) {
    let width = 32 << i.bits(22, 22);
    let conversion = Conversion { float_width: width, integer_width: width, is_signed: !i.bit(29), fraction_bits: 0 };
    Lanes::new(i, width).write(m, i.rd(), |m, index| {
        let value = lane(m, i.rn(), width, index);
        let result =
            if is_to_float { Some(conversion.to_float(m, value)) } else { conversion.to_integer(m, value, 11) };
        result.unwrap_or_else(|| m.unknown(width))
    });
}
