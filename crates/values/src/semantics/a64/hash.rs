//! The instructions for the hashes SHA-1, SHA-2, SHA-3 and SM3.
//!
//! A 32-bit word may carry anything in its upper half, until it is written to a register.

use std::array;

use super::lanes::{WORDS, words};
use super::opcode::Opcode;
use super::operands::Operands;
use crate::algebra::{Op, Word};
use crate::semantics::Machine;

/// Applies an expression to one value, as a number of the type `$word`.
macro_rules! mix {
    ($m:expr, $value:expr, |$x:ident: $word:ty| $result:expr) => {{
        let function = |value: u64, _, _| Some((|$x: $word| $result)(value as $word) as u64);
        $m.call(function, [$value, Word::ZERO, Word::ZERO])
    }};
}

fn choose<M: Machine>(m: &mut M, operands: [M::Value; 3]) -> M::Value {
    m.call(|x, y, z| Some(x & y | !x & z), operands)
}

fn majority<M: Machine>(m: &mut M, operands: [M::Value; 3]) -> M::Value {
    m.call(|x, y, z| Some(x & y | (x | y) & z), operands)
}

fn parity<M: Machine>(m: &mut M, [x, y, z]: [M::Value; 3]) -> M::Value {
    let both = m.op(Op::Xor, x, y);
    m.op(Op::Xor, both, z)
}

fn sum<M: Machine>(m: &mut M, terms: &[M::Value]) -> M::Value {
    terms[1..].iter().fold(terms[0], |sum, &term| m.op(Op::Add, sum, term))
}

/// Rotates a 32-bit word left.
fn rotate<M: Machine>(m: &mut M, word: M::Value, amount: u64) -> M::Value {
    let operands = [word, M::Value::of(amount), M::Value::ZERO];
    m.call(|word, amount, _| Some((word as u32).rotate_left(amount as u32).into()), operands)
}

/// Runs an instruction on 32-bit words, if it is one for SHA-1, SHA-256 or SM3.
pub fn on_words<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let result = if i.is(0xffe0_8c00, 0x5e00_0000) {
        let [d, n, w] = [i.rd(), i.rn(), i.rm()].map(|register| words(m, register));
        match i.bits(14, 12) {
            0 => sha1_rounds(m, d, n[0], w, choose),
            1 => sha1_rounds(m, d, n[0], w, parity),
            2 => sha1_rounds(m, d, n[0], w, majority),
            3 => array::from_fn(|k| parity(m, [[d[2], d[3], n[0], n[1]][k], d[k], w[k]])),
            4 => sha256_rounds(m, d, n, w)[0],
            5 => sha256_rounds(m, n, d, w)[1],
            6 => {
                let mut schedule = [w[2], w[3], d[0], d[1], d[2], d[3]];
                for (k, addend) in [n[1], n[2], n[3], w[0]].into_iter().enumerate() {
                    let mixed = mix!(m, schedule[k], |x: u32| x.rotate_right(17) ^ x.rotate_right(19) ^ x >> 10);
                    schedule[k + 2] = sum(m, &[mixed, d[k], addend]);
                }
                array::from_fn(|k| schedule[k + 2])
            }
            _ => return None,
        }
    } else if i.is(0xffff_fc00, 0x5e28_0800) {
        let n = words(m, i.rn());
        [rotate(m, n[0], 30), M::Value::ZERO, M::Value::ZERO, M::Value::ZERO]
    } else if i.is(0xffff_fc00, 0x5e28_1800) {
        let [d, n] = [i.rd(), i.rn()].map(|register| words(m, register));
        let mut result = [M::Value::ZERO; 4];
        for k in 0..4 {
            let both = m.op(Op::Xor, d[k], if k < 3 { n[k + 1] } else { result[0] });
            result[k] = rotate(m, both, 1);
        }
        result
    } else if i.is(0xffff_fc00, 0x5e28_2800) {
        let [d, n] = [i.rd(), i.rn()].map(|register| words(m, register));
        array::from_fn(|k| {
            let mixed = mix!(m, [d[1], d[2], d[3], n[0]][k], |x: u32| x.rotate_right(7) ^ x.rotate_right(18) ^ x >> 3);
            m.op(Op::Add, mixed, d[k])
        })
    } else {
        sm3(m, i)?
    };
    WORDS.write(m, i.rd(), |_, index| result[index as usize]);
    Some(())
}

fn sha1_rounds<M: Machine>(
    m: &mut M,
    mut x: [M::Value; 4],
    mut y: M::Value,
    schedule: [M::Value; 4],
    function: fn(&mut M, [M::Value; 3]) -> M::Value,
) -> [M::Value; 4] {
    for word in schedule {
        let terms = [y, rotate(m, x[0], 5), function(m, [x[1], x[2], x[3]]), word];
        y = x[3];
        x = [sum(m, &terms), x[0], rotate(m, x[1], 30), x[2]];
    }
    x
}

fn sha256_rounds<M: Machine>(
    m: &mut M,
    mut x: [M::Value; 4],
    mut y: [M::Value; 4],
    schedule: [M::Value; 4],
) -> [[M::Value; 4]; 2] {
    for word in schedule {
        let sigma0 = mix!(m, x[0], |x: u32| x.rotate_right(2) ^ x.rotate_right(13) ^ x.rotate_right(22));
        let sigma1 = mix!(m, y[0], |x: u32| x.rotate_right(6) ^ x.rotate_right(11) ^ x.rotate_right(25));
        let (chosen, most) = (choose(m, [y[0], y[1], y[2]]), majority(m, [x[0], x[1], x[2]]));
        let common = sum(m, &[y[3], sigma1, chosen, word]);
        y = [sum(m, &[common, x[3]]), y[0], y[1], y[2]];
        x = [sum(m, &[common, sigma0, most]), x[0], x[1], x[2]];
    }
    [x, y]
}

fn sm3<M: Machine>(m: &mut M, i: Opcode) -> Option<[M::Value; 4]> {
    let (is_sum, is_round, is_schedule) =
        (i.is(0xffe0_8000, 0xce40_0000), i.is(0xffe0_c000, 0xce40_8000), i.is(0xffe0_f800, 0xce60_c000));
    if !(is_sum || is_round || is_schedule) {
        return None;
    }
    let [d, n, w] = [if is_sum { i.ra() } else { i.rd() }, i.rn(), i.rm()].map(|register| words(m, register));
    let permute = |m: &mut M, word| mix!(m, word, |x: u32| x ^ x.rotate_left(15) ^ x.rotate_left(23));
    let mut result = [M::Value::ZERO; 4];
    if is_sum {
        let terms = [rotate(m, n[3], 12), w[3], d[3]];
        let total = sum(m, &terms);
        result[3] = rotate(m, total, 7);
    } else if is_round {
        let function = [parity, majority, parity, choose][i.bits(11, 10) as usize](m, [d[3], d[2], d[1]]);
        let total = sum(m, &[function, d[0], w[i.bits(13, 12) as usize]]);
        result = if i.bit(11) {
            let total = m.op(Op::Add, total, n[3]);
            [d[1], rotate(m, d[2], 19), d[3], mix!(m, total, |x: u32| x ^ x.rotate_left(9) ^ x.rotate_left(17))]
        } else {
            let rotated = rotate(m, d[3], 12);
            let addend = m.op(Op::Xor, n[3], rotated);
            [d[1], rotate(m, d[2], 9), d[3], m.op(Op::Add, total, addend)]
        };
    } else if i.bit(10) {
        let rotated = w.map(|word| rotate(m, word, 7));
        result = array::from_fn(|k| parity(m, [d[k], n[k], rotated[k]]));
        let first = m.op(Op::Xor, n[0], rotated[0]);
        let first = rotate(m, first, 15);
        let first = permute(m, first);
        result[3] = m.op(Op::Xor, result[3], first);
    } else {
        for k in 0..4 {
            let rotated = rotate(m, if k < 3 { w[k + 1] } else { result[0] }, 15);
            let word = parity(m, [d[k], n[k], rotated]);
            result[k] = permute(m, word);
        }
    }
    Some(result)
}

/// Runs an instruction on 64-bit words, if it is one for SHA-512 or SHA-3.
pub fn on_doublewords<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let (x, y) = (m.v(i.rn()), m.v(if i.bit(23) && i.bit(22) { i.rd() } else { i.rm() }));
    let result = if i.is(0xffc0_8000, 0xce00_0000) {
        let z = m.v(i.ra());
        let function = if i.bit(21) { |x, y, z: u64| Some(x ^ y & !z) } else { |x, y, z| Some(x ^ y ^ z) };
        [0, 1].map(|half| m.call(function, [x[half], y[half], z[half]]))
    } else if i.is(0xffe0_0000, 0xce80_0000) {
        let amount = M::Value::of(i.bits(15, 10).into());
        [0, 1].map(|half| m.call(|x, y, amount| Some((x ^ y).rotate_right(amount as u32)), [x[half], y[half], amount]))
    } else if i.is(0xffe0_fc00, 0xce60_8c00) {
        [0, 1].map(|half| m.call(|x, y, _| Some(x ^ y.rotate_left(1)), [x[half], y[half], M::Value::ZERO]))
    } else if i.is(0xffff_fc00, 0xcec0_8000) {
        [0, 1].map(|half| {
            let mixed = mix!(m, [y[1], x[0]][half], |x: u64| x.rotate_right(1) ^ x.rotate_right(8) ^ x >> 7);
            m.op(Op::Add, y[half], mixed)
        })
    } else if i.is(0xffe0_f000, 0xce60_8000) {
        let old = m.v(i.rd());
        sha512(m, i, old, x, y)
    } else {
        return None;
    };
    m.set_v(i.rd(), result);
    Some(())
}

/// Returns the result of SHA512H, SHA512H2 or SHA512SU1.
fn sha512<M: Machine>(m: &mut M, i: Opcode, old: [M::Value; 2], x: [M::Value; 2], y: [M::Value; 2]) -> [M::Value; 2] {
    if i.bit(11) {
        return [0, 1].map(|half| {
            let mixed = mix!(m, x[half], |x: u64| x.rotate_right(19) ^ x.rotate_right(61) ^ x >> 6);
            sum(m, &[old[half], mixed, y[half]])
        });
    }
    let round = |m: &mut M, operands: [M::Value; 3], old| {
        let (function, sigma) = if i.bit(10) {
            let sigma = mix!(m, operands[0], |x: u64| x.rotate_right(28) ^ x.rotate_right(34) ^ x.rotate_right(39));
            (majority(m, operands), sigma)
        } else {
            let sigma = mix!(m, operands[0], |x: u64| x.rotate_right(14) ^ x.rotate_right(18) ^ x.rotate_right(41));
            (choose(m, operands), sigma)
        };
        sum(m, &[function, sigma, old])
    };
    let first = if i.bit(10) { [y[0], y[1], x[0]] } else { [y[1], x[0], x[1]] };
    let high = round(m, first, old[1]);
    let next = if i.bit(10) { high } else { m.op(Op::Add, high, y[0]) };
    [round(m, [next, first[0], first[1]], old[0]), high]
}
