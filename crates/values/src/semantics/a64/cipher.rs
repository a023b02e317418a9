//! The instructions for the block ciphers AES and SM4.

use super::lanes::{WORDS, words};
use super::opcode::Opcode;
use super::operands::Operands;
use crate::algebra::{Function, Op, Word};
use crate::semantics::Machine;

/// The low bits of the polynomials that define each cipher's field.
const AES_FIELD: u8 = 0x1b;
const SM4_FIELD: u8 = 0xf5;

const fn multiply(mut a: u8, mut b: u8, field: u8) -> u8 {
    let mut product = 0;
    while b != 0 {
        product ^= a * (b & 1);
        a = (a << 1) ^ (field * (a >> 7));
        b >>= 1;
    }
    product
}

/// Returns the inverse of an element, which is its 254th power.
const fn inverse(mut a: u8, field: u8) -> u8 {
    let (mut result, mut step) = (1, 0);
    while step < 7 {
        a = multiply(a, a, field);
        result = multiply(result, a, field);
        step += 1;
    }
    result
}

/// Returns the sum of the rotations of a byte by each amount whose bit is set in `rotations`.
const fn circulant(byte: u8, rotations: u8) -> u8 {
    multiply(byte, rotations, 1)
}

/// AES's substitution, its inverse, and SM4's.
static BOXES: [[u8; 256]; 3] = {
    let (mut boxes, mut byte) = ([[0; 256]; 3], 0);
    while byte < 256 {
        let substitute = circulant(inverse(byte as u8, AES_FIELD), 0x1f) ^ 0x63;
        boxes[0][byte] = substitute;
        boxes[1][substitute as usize] = byte as u8;
        boxes[2][byte] = circulant(inverse(circulant(byte as u8, 0xcb) ^ 0xd3, SM4_FIELD), 0xcb) ^ 0xd3;
        byte += 1;
    }
    boxes
};

/// Returns a half of the state after ShiftRows and SubBytes, or their inverses.
fn substitute<const IS_INVERSE: bool>(low: u64, high: u64, half: u64) -> Option<u64> {
    let state = (u128::from(high) << 64 | u128::from(low)).to_le_bytes();
    let source = |index| (index + 8 * half as usize) * if IS_INVERSE { 13 } else { 5 } % 16;
    Some(u64::from_le_bytes(std::array::from_fn(|n| BOXES[usize::from(IS_INVERSE)][usize::from(state[source(n)])])))
}

/// Multiplies two columns by the matrix whose first row is the bytes of `row`.
fn mix_columns(columns: u64, row: u64, _: u64) -> Option<u64> {
    let (bytes, row) = (columns.to_le_bytes(), row.to_le_bytes());
    let mixed = |n: usize| (0..4).fold(0, |sum, k| sum ^ multiply(bytes[(n & 4) + (n + k) % 4], row[k], AES_FIELD));
    Some(u64::from_le_bytes(std::array::from_fn(mixed)))
}

/// Runs AESE, AESD, AESMC or AESIMC.
pub fn aes<M: Machine>(m: &mut M, i: Opcode) {
    let source = m.v(i.rn());
    let result = if i.bit(13) {
        let row = M::Value::of(if i.bit(12) { 0x090d_0b0e } else { 0x0101_0302 });
        source.map(|columns| m.call(mix_columns, [columns, row, M::Value::ZERO]))
    } else {
        let state = m.v(i.rd());
        let [low, high] = [0, 1].map(|half| m.op(Op::Xor, state[half], source[half]));
        let function: Function = if i.bit(12) { substitute::<true> } else { substitute::<false> };
        [0, 1].map(|half| m.call(function, [low, high, M::Value::of(half)]))
    };
    m.set_v(i.rd(), result);
}

/// Runs four rounds of SM4E or, if `is_key`, of SM4EKEY.
pub fn sm4<M: Machine>(m: &mut M, i: Opcode, is_key: bool) {
    let [mut state, keys] = if is_key { [i.rn(), i.rm()] } else { [i.rd(), i.rn()] }.map(|register| words(m, register));
    let round = |input: u64, oldest: u64, is_key: u64| {
        let word = u32::from_le_bytes((input as u32).to_le_bytes().map(|byte| BOXES[2][usize::from(byte)]));
        let rotations: &[u32] = if is_key == 1 { &[13, 23] } else { &[2, 10, 18, 24] };
        Some(oldest ^ u64::from(rotations.iter().fold(word, |sum, &amount| sum ^ word.rotate_left(amount))))
    };
    for key in keys {
        let input = state[1..].iter().fold(key, |sum, &word| m.op(Op::Xor, sum, word));
        state = [state[1], state[2], state[3], m.call(round, [input, state[0], M::Value::of(is_key.into())])];
    }
    WORDS.write(m, i.rd(), |_, index| state[index as usize]);
}
