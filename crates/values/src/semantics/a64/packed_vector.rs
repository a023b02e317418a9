//! Advanced SIMD arithmetic on integers, half a register at a time.
//!
//! A half of a result is known only if all that it comes from is. `vector` does the commonest of these lane by lane.

use super::integer::leading_sign_bits;
use super::lanes::{duplicate, indexed_element, write_narrow};
use super::opcode::Opcode;
use super::operands::Operands;
use super::packed::{Element, PackedOperation, on_words, polynomial_product, saturating, wrapping};
use crate::algebra::{Function, Op, Word, ones};
use crate::semantics::{Machine, Reg};

/// Runs an Advanced SIMD instruction, if it does arithmetic on integers.
pub fn execute<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let e = Element { size: 8 << i.bits(23, 22), is_signed: !i.bit(29) };
    if i.is(0x0f80_0400, 0x0f00_0400) {
        shift_by_immediate(m, i, e.resized(8 << i.bits(22, 19).checked_ilog2()?))
    } else if i.is(0x0f20_0400, 0x0e20_0400) {
        three_same(m, i, e)
    } else if i.is(0x0f20_8400, 0x0e00_8400) {
        three_same_extra(m, i, e)
    } else if i.is(0x0f20_0c00, 0x0e20_0000) {
        three_different(m, i, e)
    } else if i.is(0x0f3e_0c00, 0x0e20_0800) {
        two_registers(m, i, e)
    } else if i.is(0x0f3e_0c00, 0x0e30_0800) {
        across_lanes(m, i, e)
    } else if i.is(0x0f00_0400, 0x0f00_0000) {
        by_element(m, i, e)
    } else {
        None
    }
}

/// Returns how many halves of a register the instruction acts on.
fn half_count(i: Opcode) -> u32 {
    if i.bit(30) && !i.bit(28) { 2 } else { 1 }
}

/// Returns a half of a register or, for a scalar instruction, its one element.
fn source<M: Machine>(m: &mut M, i: Opcode, register: u32, size: u32, half: u32) -> M::Value {
    let value = m.get(Reg::v(register, half));
    if i.bit(28) { m.truncate(value, size) } else { value }
}

/// Returns the first `count` halves of a result. The rest is zero.
fn halves<M: Machine>(m: &mut M, count: u32, mut half: impl FnMut(&mut M, u32) -> M::Value) -> [M::Value; 2] {
    [half(m, 0), if count == 2 { half(m, 1) } else { M::Value::ZERO }]
}

/// Writes as many halves of Vd as the instruction acts on, or its one element.
fn write<M: Machine>(m: &mut M, i: Opcode, size: u32, half: impl FnMut(&mut M, u32) -> M::Value) {
    let result = halves(m, half_count(i), half);
    if i.bit(28) { m.set_scalar(i.rd(), result[0], size) } else { m.set_v(i.rd(), result) }
}

/// Where an operand comes from.
#[derive(Clone, Copy)]
enum Source<V> {
    Register(u32),
    /// The same word for each half.
    Word(V),
}

impl<V: Word> Source<V> {
    const NONE: Self = Self::Word(V::ZERO);

    /// Returns Vd if `accumulates`, and otherwise zeros.
    fn accumulator(i: Opcode, accumulates: bool) -> Self {
        if accumulates { Self::Register(i.rd()) } else { Self::NONE }
    }

    fn half<M: Machine<Value = V>>(self, m: &mut M, i: Opcode, size: u32, half: u32) -> V {
        match self {
            Self::Register(register) => source(m, i, register, size, half),
            Self::Word(word) => word,
        }
    }

    /// Returns a half of the extended elements of that half of the source which `Q` selects.
    fn widened<M: Machine<Value = V>>(self, m: &mut M, i: Opcode, e: Element, half: u32) -> V {
        let narrow = self.half(m, i, e.size, half_count(i) - 1);
        let widen = on_words!(e, |e, word, shift, _| e.resized(2 * e.size).collect(|n| e.get(word >> shift, n)));
        m.call(widen, [narrow, V::of((32 * half).into()), V::ZERO])
    }
}

/// Runs an operation on Vn and two more operands, whose elements all have one size.
fn same<M: Machine>(m: &mut M, i: Opcode, size: u32, operation: PackedOperation, [b, c]: [Source<M::Value>; 2]) {
    write(m, i, size, |m, half| {
        let operands = [Source::Register(i.rn()), b, c].map(|source| source.half(m, i, size, half));
        operation.run(m, operands)
    });
}

/// Writes the whole of Vd with elements of `size` bits, or its one element.
fn write_long<M: Machine>(m: &mut M, i: Opcode, size: u32, half: impl FnMut(&mut M, u32) -> M::Value) {
    let result = halves(m, 2 - i.bits(28, 28), half);
    if i.bit(28) { m.set_scalar(i.rd(), result[0], size) } else { m.set_v(i.rd(), result) }
}

/// Writes `size` bits of each wide element, from bit `shift` up, to a half of Vd.
fn narrow<M: Machine>(m: &mut M, i: Opcode, size: u32, shift: u32, half: impl FnMut(&mut M, u32) -> M::Value) {
    let [low, high] = halves(m, 2 - i.bits(28, 28), half);
    let pack = on_words!(Element { size, is_signed: false }, |e, low, high, shift| {
        e.collect(|index| e.resized(2 * e.size).of_pair(low, high, index) >> shift)
    });
    let result = m.call(pack, [low, high, M::Value::of(shift.into())]);
    write_narrow(m, i, result);
}

/// Returns the operation that holds wide elements to the range of those half their size.
fn saturating_narrow(wide: Element, is_to_unsigned: bool) -> PackedOperation {
    match is_to_unsigned {
        true => saturating!(wide, |e, a, _, _| a, e.resized(e.size / 2).signed(false)),
        false => saturating!(wide, |e, a, _, _| a, e.resized(e.size / 2)),
    }
}

fn three_same<M: Machine>(m: &mut M, i: Opcode, e: Element) -> Option<()> {
    let (kind, u) = (i.bits(15, 11), i.bit(29));
    let operation = match (kind, u) {
        (0, _) => wrapping!(e, |_, a, b, _| (a + b) >> 1),
        (1 | 5, _) => PackedOperation::saturating_sum(e, kind == 5),
        (2, _) => wrapping!(e, |_, a, b, _| (a + b + 1) >> 1),
        (4, _) => wrapping!(e, |_, a, b, _| (a - b) >> 1),
        (6, _) => wrapping!(e, |_, a, b, _| -i128::from(a > b)),
        (7, _) => wrapping!(e, |_, a, b, _| -i128::from(a >= b)),
        (8..12, _) => PackedOperation::shift(e, i.bit(12), i.bit(11)),
        (12, _) => wrapping!(e, |_, a, b, _| a.max(b)),
        (13, _) => wrapping!(e, |_, a, b, _| a.min(b)),
        (14 | 15, _) => PackedOperation::absolute_difference(e),
        (16, _) => PackedOperation::sum(e, u),
        (17, false) => wrapping!(e, |_, a, b, _| -i128::from(a & b != 0)),
        (17, true) => wrapping!(e, |_, a, b, _| -i128::from(a == b)),
        (18, _) | (19, false) => PackedOperation::multiply_add(e, u),
        (19, true) => wrapping!(e, |_, a, b, _| polynomial_product(a as u64, b as u64) as i128),
        (22, false) if e.size < 64 => PackedOperation::doubling_high(e.size),
        (22, true) if e.size < 64 => PackedOperation::rounding_doubling_high(e.size, false),
        (20 | 21 | 23, _) => {
            pairwise(m, i, e, kind);
            return Some(());
        }
        _ => return None,
    };
    same(m, i, e.size, operation, [Source::Register(i.rm()), Source::accumulator(i, matches!(kind, 15 | 18))]);
    Some(())
}

/// Returns the results for each pair of neighbours in `high:low`.
#[inline(always)]
fn pairs(e: Element, low: u64, high: u64, result: impl Fn(i128, i128) -> i128) -> u64 {
    e.collect(|index| result(e.of_pair(low, high, 2 * index), e.of_pair(low, high, 2 * index + 1)))
}

fn pairwise<M: Machine>(m: &mut M, i: Opcode, e: Element, kind: u32) {
    let function = match kind {
        20 => on_words!(e, |e, low, high, _| pairs(e, low, high, i128::max)),
        21 => on_words!(e, |e, low, high, _| pairs(e, low, high, i128::min)),
        _ => on_words!(e, |e, low, high, _| pairs(e, low, high, |a, b| a + b)),
    };
    let mut reduce = |[low, high]: [Reg; 2]| {
        let operands = [m.get(low), m.get(high), M::Value::ZERO];
        m.call(function, operands)
    };
    let whole = |register| [Reg::v(register, 0), Reg::v(register, 1)];
    let result = if i.bit(30) {
        let first = reduce(whole(i.rn()));
        [first, if i.rm() == i.rn() { first } else { reduce(whole(i.rm())) }]
    } else {
        [reduce([Reg::v(i.rn(), 0), Reg::v(i.rm(), 0)]), M::Value::ZERO]
    };
    m.set_v(i.rd(), result);
}

/// Returns the operation that adds to each 32-bit lane the products of its four pairs of bytes.
fn dot_product(is_first_signed: bool, is_second_signed: bool) -> PackedOperation {
    fn run<const FIRST: bool, const SECOND: bool>(a: u64, b: u64, sums: u64) -> Option<u64> {
        let (word, byte) = (Element { size: 32, is_signed: false }, Element { size: 8, is_signed: FIRST });
        let product = |index| byte.get(a, index) * byte.signed(SECOND).get(b, index);
        Some(word.collect(|index| word.get(sums, index) + (4 * index..4 * index + 4).map(product).sum::<i128>()))
    }
    let all: [[Function; 2]; 2] = [[run::<false, false>, run::<false, true>], [run::<true, false>, run::<true, true>]];
    PackedOperation { result: all[usize::from(is_first_signed)][usize::from(is_second_signed)], raised: None }
}

fn three_same_extra<M: Machine>(m: &mut M, i: Opcode, e: Element) -> Option<()> {
    let operation = match (i.bits(14, 11), i.bit(29), e.size) {
        (0 | 1, true, 16 | 32) => PackedOperation::rounding_doubling_high(e.size, i.bit(11)),
        (2, _, 32) => dot_product(e.is_signed, e.is_signed),
        (3, false, 32) => dot_product(false, true),
        (4, _, 32) | (5, false, 32) => {
            matrix_product(m, i, dot_product(e.is_signed && !i.bit(11), e.is_signed));
            return Some(());
        }
        _ => return None,
    };
    same(m, i, e.size, operation, [Source::Register(i.rm()), Source::Register(i.rd())]);
    Some(())
}

/// Runs SMMLA, UMMLA or USMMLA. Each half of Vn is a row, and each half of Vm a column.
fn matrix_product<M: Machine>(m: &mut M, i: Opcode, dot: PackedOperation) {
    let (rows, columns, old) = (m.v(i.rn()), m.v(i.rm()), m.v(i.rd()));
    let add_pairs = |first, second, old| {
        let word = Element { size: 32, is_signed: false };
        let sums = pairs(word, first, second, |a, b| a + b);
        Some(word.collect(|index| word.get(sums, index) + word.get(old, index)))
    };
    let result = [0, 1].map(|half| {
        let [first, second] = columns.map(|column| dot.run_on(m, rows[half], column));
        m.call(add_pairs, [first, second, old[half]])
    });
    m.set_v(i.rd(), result);
}

fn three_different<M: Machine>(m: &mut M, i: Opcode, e: Element) -> Option<()> {
    let (kind, wide) = (i.bits(15, 12), e.resized(2 * e.size));
    match kind {
        14 if e.size == 64 => {
            let [a, b] = [i.rn(), i.rm()].map(|register| m.get(Reg::v(register, i.bits(30, 30))));
            let product = |a, b, shift: u64| Some((polynomial_product(a, b) >> shift) as u64);
            let result = [0, 64].map(|shift| m.call(product, [a, b, M::Value::of(shift)]));
            m.set_v(i.rd(), result);
        }
        _ if e.size == 64 || kind == 15 => return None,
        4 | 6 => narrow(m, i, e.size, e.size, |m, half| {
            let [a, b] = [i.rn(), i.rm()].map(|register| m.get(Reg::v(register, half)));
            let result = PackedOperation::sum(wide, kind == 6).run_on(m, a, b);
            let rounding = M::Value::of(wide.repeat(1 << (e.size - 1)));
            if i.bit(29) { PackedOperation::sum(wide, false).run_on(m, result, rounding) } else { result }
        }),
        _ => long(m, i, e, kind, Source::Register(i.rm())),
    }
    Some(())
}

/// Runs an instruction that widens its operands. `kind` is its opcode in the class "three different".
fn long<M: Machine>(m: &mut M, i: Opcode, e: Element, kind: u32, second: Source<M::Value>) {
    let e = e.signed(e.is_signed && kind != 14);
    let (wide, first, subtracts) = (e.resized(2 * e.size), Source::Register(i.rn()), kind & 2 != 0);
    write_long(m, i, wide.size, |m, half| {
        let a = if matches!(kind, 1 | 3) { first.half(m, i, wide.size, half) } else { first.widened(m, i, e, half) };
        let b = second.widened(m, i, e, half);
        let old = Source::accumulator(i, matches!(kind, 5 | 8..12)).half(m, i, wide.size, half);
        match kind {
            0..=3 => PackedOperation::sum(wide, subtracts).run_on(m, a, b),
            5 | 7 => PackedOperation::absolute_difference(wide).run(m, [a, b, old]),
            8 | 10 | 12 => PackedOperation::multiply_add(wide, subtracts).run(m, [a, b, old]),
            14 => wrapping!(wide, |_, a, b, _| polynomial_product(a as u64, b as u64) as i128).run_on(m, a, b),
            _ => {
                let product = saturating!(wide, |e, a, b, _| 2 * a * b, e).run_on(m, a, b);
                if kind == 13 {
                    product
                } else {
                    PackedOperation::saturating_sum(wide, subtracts).run_on(m, old, product)
                }
            }
        }
    });
}

fn by_element<M: Machine>(m: &mut M, i: Opcode, e: Element) -> Option<()> {
    let (kind, u) = (i.bits(15, 12), i.bit(29));
    let is_mixed_dot = kind == 15 && !u && !i.bit(22);
    let size @ (16 | 32) = (if is_mixed_dot { 32 } else { e.size }) else { return None };
    let element = indexed_element(m, i, size);
    let b = Source::Word(if i.bit(28) { element } else { duplicate(m, element, size) });
    let (operation, accumulates) = match (kind, u) {
        (0 | 4, true) => (PackedOperation::multiply_add(e, kind == 4), true),
        (8, false) => (PackedOperation::multiply_add(e, false), false),
        (2 | 6 | 10, _) | (3 | 7 | 11, false) => {
            long(m, i, e, 8 + kind / 4 * 2 + kind % 2, b);
            return Some(());
        }
        (12, false) => (PackedOperation::doubling_high(size), false),
        (13, _) | (15, true) => (PackedOperation::rounding_doubling_high(size, kind == 15), u),
        (14, _) if size == 32 => (dot_product(e.is_signed, e.is_signed), true),
        _ if is_mixed_dot => (dot_product(!i.bit(23), i.bit(23)), true),
        _ => return None,
    };
    same(m, i, size, operation, [b, Source::accumulator(i, accumulates)]);
    Some(())
}

fn shift_by_immediate<M: Machine>(m: &mut M, i: Opcode, e: Element) -> Option<()> {
    let (size, kind, u) = (e.size, i.bits(15, 11), i.bit(29));
    let (left, right, wide) = (i.bits(22, 16) - size, 2 * size - i.bits(22, 16), e.resized(2 * size));
    let leftwards = |e: Element| M::Value::of(e.repeat(left.into()));
    let rightwards = |e: Element| M::Value::of(e.repeat(u64::from(right).wrapping_neg()));
    match (kind, u) {
        (0 | 2 | 4 | 6, _) => write(m, i, size, |m, half| {
            let value = source(m, i, i.rn(), size, half);
            let shifted = PackedOperation::shift(e, kind >= 4, false).run_on(m, value, rightwards(e));
            if kind & 2 == 0 {
                return shifted;
            }
            let old = source(m, i, i.rd(), size, half);
            PackedOperation::sum(e, false).run_on(m, old, shifted)
        }),
        // SRI, SHL and SLI.
        (8, true) | (10, _) => write(m, i, size, |m, half| {
            let (op, amount, mask) = match kind {
                8 => (Op::Lsr, right, ones(size - right)),
                _ => (Op::Lsl, left, u64::MAX << left),
            };
            let (value, old) = (source(m, i, i.rn(), size, half), Source::accumulator(i, u).half(m, i, size, half));
            let shifted = m.op_with(op, value, amount);
            m.merge(old, shifted, M::Value::of(e.repeat(mask)))
        }),
        (12, true) => {
            let operation = saturating!(e.signed(true), |e, a, b, _| e.shift(a, b, false), e.signed(false));
            same(m, i, size, operation, [Source::Word(leftwards(e)), Source::NONE]);
        }
        (14, _) => same(m, i, size, PackedOperation::shift(e, false, true), [Source::Word(leftwards(e)), Source::NONE]),
        _ if size == 64 => return None,
        (16, false) => narrow(m, i, size, right, |m, half| m.get(Reg::v(i.rn(), half))),
        (16..20, _) => narrow(m, i, size, 0, |m, half| {
            let (wide, value) = (wide.signed(kind < 18 || !u), source(m, i, i.rn(), wide.size, half));
            let shifted = PackedOperation::shift(wide, i.bit(11), false).run_on(m, value, rightwards(wide));
            if kind == 17 && !u { shifted } else { saturating_narrow(wide, u).run_on(m, shifted, M::Value::ZERO) }
        }),
        (20, _) => shift_long(m, i, e, left),
        _ => return None,
    }
    Some(())
}

fn shift_long<M: Machine>(m: &mut M, i: Opcode, e: Element, left: u32) {
    write_long(m, i, 2 * e.size, |m, half| {
        let value = Source::Register(i.rn()).widened(m, i, e, half);
        if left == 0 {
            return value;
        }
        let shifted = m.op_with(Op::Lsl, value, left);
        m.op_with(Op::And, shifted, e.resized(2 * e.size).repeat(u64::MAX << left))
    });
}

fn two_registers<M: Machine>(m: &mut M, i: Opcode, e: Element) -> Option<()> {
    let (kind, u, signed) = (i.bits(16, 12), i.bit(29), e.signed(true));
    let operation = match (kind, u) {
        (2 | 6, _) if e.size < 64 => {
            let result = on_words!(e, |e, a, _, old| {
                let wide = e.resized(2 * e.size);
                wide.collect(|index| wide.get(old, index) + e.get(a, 2 * index) + e.get(a, 2 * index + 1))
            });
            PackedOperation { result, raised: None }
        }
        // SUQADD and USQADD, whose Vn has the other signedness.
        (3, _) => saturating!(e, |e, a, _, old| old + e.signed(!e.is_signed).value(a as u64), e),
        (4, false) => wrapping!(e, |e, a, _, _| leading_sign_bits(a as u64, e.size).into()),
        (4, true) => wrapping!(e, |e, a, _, _| ((a as u64).leading_zeros() + e.size - 64).into()),
        (5, false) => wrapping!(e.signed(false), |_, a, _, _| (a as u64).count_ones().into()),
        (7, false) => saturating!(signed, |e, a, _, _| a.abs(), e),
        (7, true) => saturating!(signed, |e, a, _, _| -a, e),
        (8, false) => wrapping!(signed, |_, a, _, _| -i128::from(a > 0)),
        (8, true) => wrapping!(signed, |_, a, _, _| -i128::from(a >= 0)),
        (9, false) => wrapping!(signed, |_, a, _, _| -i128::from(a == 0)),
        (9, true) => wrapping!(signed, |_, a, _, _| -i128::from(a <= 0)),
        (10, false) => wrapping!(signed, |_, a, _, _| -i128::from(a < 0)),
        (11, false) => wrapping!(signed, |_, a, _, _| a.abs()),
        (11, true) => wrapping!(signed, |_, a, _, _| -a),
        (18 | 20, _) if e.size < 64 => {
            let wide = Element { size: 2 * e.size, is_signed: kind == 18 || !u };
            narrow(m, i, e.size, 0, |m, half| {
                let value = source(m, i, i.rn(), wide.size, half);
                if kind == 18 && !u { value } else { saturating_narrow(wide, u).run_on(m, value, M::Value::ZERO) }
            });
            return Some(());
        }
        (19, true) if e.size < 64 => {
            shift_long(m, i, e, e.size);
            return Some(());
        }
        _ => return None,
    };
    same(m, i, e.size, operation, [Source::NONE, Source::accumulator(i, matches!(kind, 3 | 6))]);
    Some(())
}

/// Combines the first `count` elements of `high:low`.
#[inline(always)]
fn reduce(e: Element, [low, high, count]: [u64; 3], combine: impl Fn(i128, i128) -> i128) -> u64 {
    (1..count as u32).map(|index| e.of_pair(low, high, index)).fold(e.value(low), combine) as u64
}

fn across_lanes<M: Machine>(m: &mut M, i: Opcode, e: Element) -> Option<()> {
    let kind = i.bits(16, 12);
    let function = match kind {
        3 | 27 => on_words!(e, |e, low, high, count| reduce(e, [low, high, count], |a, b| a + b)),
        10 => on_words!(e, |e, low, high, count| reduce(e, [low, high, count], i128::max)),
        26 => on_words!(e, |e, low, high, count| reduce(e, [low, high, count], i128::min)),
        _ => return None,
    };
    let [low, high] = halves(m, 1 + i.bits(30, 30), |m, half| m.get(Reg::v(i.rn(), half)));
    let result = m.call(function, [low, high, M::Value::of(((64 << i.bits(30, 30)) / e.size).into())]);
    m.set_scalar(i.rd(), result, if kind == 3 { 2 * e.size } else { e.size });
    Some(())
}
