//! The Advanced SIMD instructions that rearrange elements, half a register at a time.

use super::lanes::Lanes;
use super::opcode::Opcode;
use super::operands::Operands;
use super::packed::{Element, on_words};
use crate::algebra::{Op, Word};
use crate::semantics::{Machine, Reg};

/// Runs an Advanced SIMD instruction, if it is UZP, TRN, ZIP, EXT, TBL or TBX.
pub fn execute<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let half: fn(&mut M, Opcode, u32) -> M::Value = if i.is(0x3f20_8c00, 0x0e00_0800) {
        permute
    } else if i.is(0x3fe0_8400, 0x2e00_0000) {
        extract
    } else if i.is(0x3fe0_8c00, 0x0e00_0000) {
        table
    } else {
        return None;
    };
    let result = [0, 1].map(|index| if index < Lanes::new(i, 64).count { half(m, i, index) } else { M::Value::ZERO });
    m.set_v(i.rd(), result);
    Some(())
}

/// Returns a word of Vm:Vn.
fn word<M: Machine>(m: &mut M, i: Opcode, index: u32) -> M::Value {
    let count = Lanes::new(i, 64).count;
    m.get(Reg::v(if index < count { i.rn() } else { i.rm() }, index % count))
}

fn permute<M: Machine>(m: &mut M, i: Opcode, half: u32) -> M::Value {
    let e = Element { size: 8 << i.bits(23, 22), is_signed: false };
    let (part, count) = (i.bits(14, 14), Lanes::new(i, 64).count);
    if e.size == 64 {
        return word(m, i, half * count + part);
    }
    let (function, sources, which) = match i.bits(13, 12) {
        0b01 => {
            let unzip = on_words!(e, |e, a, b, part| e.collect(|n| e.of_pair(a, b, 2 * n + part as u32)));
            (unzip, [2 * half, 2 * half + 1], part)
        }
        0b10 => {
            let transpose =
                on_words!(e, |e, a, b, part| e.collect(|n| e.get([a, b][n as usize % 2], n & !1 | part as u32)));
            (transpose, [half, half + count], part)
        }
        _ => {
            let zip = on_words!(e, |e, a, b, part| e.collect(|n| e.get([a, b][n as usize % 2] >> (32 * part), n / 2)));
            if count == 2 { (zip, [part, part + 2], half) } else { (zip, [0, 1], part) }
        }
    };
    let [a, b] = sources.map(|index| word(m, i, index));
    m.call(function, [a, b, M::Value::of(which.into())])
}

fn extract<M: Machine>(m: &mut M, i: Opcode, half: u32) -> M::Value {
    let (first, shift) = (half + i.bits(14, 14), 8 * i.bits(13, 11));
    let low = word(m, i, first);
    if shift == 0 {
        return low;
    }
    let high = word(m, i, first + 1);
    let (low, high) = (m.op_with(Op::Lsr, low, shift), m.op_with(Op::Lsl, high, 64 - shift));
    m.op(Op::Or, low, high)
}

fn table<M: Machine>(m: &mut M, i: Opcode, half: u32) -> M::Value {
    const BYTE: Element = Element { size: 8, is_signed: false };
    let (indexes, words) = (m.get(Reg::v(i.rm(), half)), 2 * (i.bits(14, 13) + 1));
    let mut result = M::Value::ZERO;
    if i.bit(12) {
        let keep = |indexes, old, words| {
            Some(BYTE.collect(|n| if BYTE.get(indexes, n) / 8 < i128::from(words) { 0 } else { BYTE.get(old, n) }))
        };
        let old = m.get(Reg::v(i.rd(), half));
        result = m.call(keep, [indexes, old, M::Value::of(words.into())]);
    }
    let look_up = |indexes, word, number: u64| {
        let index = |n| BYTE.get(indexes, n) as u32;
        Some(BYTE.collect(|n| if index(n) / 8 == number as u32 { BYTE.get(word, index(n) % 8) } else { 0 }))
    };
    for number in 0..words {
        let word = m.get(Reg::v((i.rn() + number / 2) % 32, number % 2));
        let found = m.call(look_up, [indexes, word, M::Value::of(number.into())]);
        result = m.op(Op::Or, result, found);
    }
    result
}
