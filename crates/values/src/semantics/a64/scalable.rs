//! The SVE of glibc's `memcpy`, `memmove` and `memset`, and what each other class of SVE and SME can overwrite.

use etmdb_capture::VECTOR_LENGTH;

use super::lanes::duplicate;
use super::opcode::Opcode;
use super::operands::Operands;
use crate::algebra::{Op, Word, ones};
use crate::semantics::{Access, Machine, Reg};

/// The bytes in a register of the greatest length that the architecture allows.
const LONGEST_VECTOR: u64 = 256;

/// Returns the bytes in a vector, if that is known.
fn vector_length<M: Machine>(m: &mut M) -> Option<u64> {
    // Streaming mode has another length, and PSTATE is forgotten on the way into it.
    let (state, length) = (m.get(Reg::PSTATE), m.system_register(VECTOR_LENGTH));
    if m.known_bits(state).known == 0 {
        return None;
    }
    m.known_bits(length).exact().filter(|length| (16..=LONGEST_VECTOR).contains(length))
}

/// Forgets what an SVE instruction may write.
pub fn unmodelled<M: Machine>(m: &mut M, i: Opcode) {
    if i.bits(31, 29) == 0b111 {
        return forget_stored(m, i);
    }
    // A load fills up to four registers, whose low bits are the SIMD registers.
    let registers = if i.bit(31) && !is_byte_transfer(i) { 4 } else { 1 };
    for n in (0..registers).map(|n| (i.rd() + n) % 32) {
        m.forget_v(n);
    }
    if is_byte_transfer(i) {
        return;
    }
    // Some write a pair of predicates, and some name one with three bits.
    for predicate in (0..Reg::PREDICATES).filter_map(Reg::p) {
        m.forget(predicate);
    }
    if i.bits(31, 29) == 0b011 || i.bits(31, 29) == 0b010 {
        m.forget(Reg::FPSR);
    }
    if !i.bit(31) {
        // ADDVL and ADDPL take number 31 for sp.
        if i.is(0xff20_f000, 0x0420_5000) {
            m.forget(Reg::x(i.rd()))
        } else {
            m.forget_x(i.rd())
        }
        m.forget(Reg::NZCV);
    }
}

/// Forgets what an SME instruction may write.
pub fn unmodelled_matrix<M: Machine>(m: &mut M, i: Opcode) {
    m.forget_vectors();
    // MOVT.
    if i.is(0xffff_8fe0, 0xc04c_03e0) {
        m.forget_x(i.rd());
    }
    if i.bit(29) && i.bit(21) {
        m.clobber_memory();
    }
}

fn forget_stored<M: Machine>(m: &mut M, i: Opcode) {
    if is_byte_transfer(i)
        && let Some(length) = vector_length(m)
    {
        let start = address(m, i, length);
        m.fill(start, length, false);
    } else if i.is(0xfe00_e000, 0xe400_e000) {
        // ST1B to ST1D and ST2 to ST4, at a base plus up to eight times what they store.
        let longest = 4 * LONGEST_VECTOR;
        let (base, reach) = (m.x_or_sp(i.rn(), 64), if i.bits(19, 16) == 0 { 0 } else { 8 * longest });
        m.fill(base.plus(reach.wrapping_neg()), 2 * reach + longest, false);
    } else {
        m.clobber_memory();
    }
}

/// Whether the instruction is LD1B or ST1B, on neighbouring bytes.
fn is_byte_transfer(i: Opcode) -> bool {
    i.is(0xfff0_e000, 0xa400_a000) || i.is(0xfff0_e000, 0xe400_e000) || i.is(0xbfe0_e000, 0xa400_4000)
}

/// Runs an SVE instruction.
pub fn execute<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let (length, scale) = (vector_length(m)?, i.bits(23, 22));
    if i.is(0xff20_f800, 0x0420_e000) {
        // CNT, INC and DEC.
        let count = pattern_count(i.bits(9, 5), length >> scale) * u64::from(i.bits(19, 16) + 1);
        let old = if i.bit(20) { m.x(i.rd(), 64) } else { M::Value::ZERO };
        m.set_x(i.rd(), old.plus(if i.bit(10) { count.wrapping_neg() } else { count }), 64);
    } else if i.is(0xffff_f800, 0x04bf_5000) {
        m.set_x(i.rd(), M::Value::of(i.signed(10, 5).wrapping_mul(length)), 64);
    } else if i.is(0xffa0_f800, 0x0420_5000) {
        let sum = m.x_or_sp(i.rm(), 64).plus(i.signed(10, 5).wrapping_mul(length >> (3 * scale)));
        m.set_x_or_sp(i.rd(), sum, 64);
    } else if length > 8 * u64::from(Reg::Z_WORDS) {
        return None;
    } else if i.is(0xff3f_fc10, 0x2518_e000) {
        let count = pattern_count(i.bits(9, 5), length >> scale);
        set_predicate(m, i, M::Value::of(first_elements(count, scale)));
    } else if i.is(0xff20_e410, 0x2520_0400) {
        while_less(m, i, length);
    } else if i.is(0xff3f_fc00, 0x0520_3800) {
        let element = m.x_or_sp(i.rn(), 8 << scale);
        let word = duplicate(m, element, 8 << scale);
        set_z(m, i.rd(), &[word; Reg::Z_WORDS as usize]);
    } else if is_byte_transfer(i) {
        transfer_bytes(m, i, length)?;
    } else {
        return None;
    }
    Some(())
}

/// Returns how many of a vector's elements a pattern such as `VL8` or `ALL` stands for.
fn pattern_count(pattern: u32, elements: u64) -> u64 {
    let count = match pattern {
        0 => 1 << elements.ilog2(),
        1..=8 => pattern.into(),
        9..=13 => 16 << (pattern - 9),
        29 => elements - elements % 4,
        30 => elements - elements % 3,
        31 => elements,
        _ => 0,
    };
    if count <= elements { count } else { 0 }
}

/// Returns the predicate in which the first `count` elements, of `1 << scale` bytes, are active.
fn first_elements(count: u64, scale: u32) -> u64 {
    (u64::MAX / ones(1 << scale)) & ones((count as u32) << scale)
}

fn set_predicate<M: Machine>(m: &mut M, i: Opcode, value: M::Value) {
    if let Some(predicate) = Reg::p(i.bits(3, 0)) {
        m.set(predicate, value);
    }
}

/// Runs WHILELO or WHILELT.
fn while_less<M: Machine>(m: &mut M, i: Opcode, length: u64) {
    let (width, scale) = (32 << i.bits(12, 12), i.bits(23, 22));
    // With their top bits flipped, signed numbers compare as unsigned ones.
    let [first, end] = [i.rn(), i.rm()].map(|n| {
        let value = m.x(n, width);
        m.op_with(Op::Xor, value, u64::from(!i.bit(11)) << (width - 1))
    });
    let elements = M::Value::of(length >> scale);
    let count = m.call(|first, end, elements| Some(end.saturating_sub(first).min(elements)), [first, end, elements]);
    let operands = [count, elements, M::Value::of(scale.into())];
    let predicate = m.call(|count, _, scale| Some(first_elements(count, scale as u32)), operands);
    let test = |count, elements, _| Some(if count == 0 { 0b0100 } else { 0b1000 } | u64::from(count < elements) << 1);
    let flags = m.call(test, operands);
    set_predicate(m, i, predicate);
    m.set_flags(flags);
}

fn set_z<M: Machine>(m: &mut M, n: u32, words: &[M::Value]) {
    m.set_v(n, [words[0], words[1]]);
    if let Some(is_long) = Reg::z_is_long(n) {
        m.set(is_long, M::Value::of(1));
        for (index, &word) in (0..).zip(words).skip(2) {
            m.set(Reg::z(n, index), word);
        }
    }
}

/// Returns 64 bits of a Z register.
fn z<M: Machine>(m: &mut M, n: u32, index: u32) -> M::Value {
    if index < 2 {
        return m.get(Reg::v(n, index));
    }
    let is_long = Reg::z_is_long(n).map(|register| m.get(register));
    match is_long.and_then(|is_long| m.known_bits(is_long).exact()) {
        Some(0) => M::Value::ZERO,
        Some(_) => m.get(Reg::z(n, index)),
        None => m.unknown(64),
    }
}

/// Returns the address of LD1B or ST1B.
fn address<M: Machine>(m: &mut M, i: Opcode, length: u64) -> M::Value {
    let base = m.x_or_sp(i.rn(), 64);
    let offset = if i.bit(15) { M::Value::of(i.signed(19, 16).wrapping_mul(length)) } else { m.x(i.rm(), 64) };
    m.op(Op::Add, base, offset)
}

/// Runs LD1B or ST1B, if its predicate is known.
fn transfer_bytes<M: Machine>(m: &mut M, i: Opcode, length: u64) -> Option<()> {
    let predicate = m.get(Reg::p(i.bits(12, 10))?);
    let mut active = m.known_bits(predicate).exact()? & ones(length as u32);
    let start = address(m, i, length);
    let mut loaded = [M::Value::ZERO; Reg::Z_WORDS as usize];
    while active != 0 {
        // The longest access of a usual size that has only active bytes, all in one word of the register.
        let first = active.trailing_zeros();
        let size = 1 << (active >> first).trailing_ones().min(8 - first % 8).ilog2();
        active &= !(ones(size) << first);
        let (access, word, shift) = (Access::new(start.plus(first.into()), size), first / 8, first % 8 * 8);
        if i.bit(30) {
            let value = z(m, i.rd(), word);
            let value = m.op_with(Op::Lsr, value, shift);
            m.store(access, value);
        } else {
            let value = m.load(access);
            let value = m.op_with(Op::Lsl, value, shift);
            loaded[word as usize] = m.op(Op::Or, loaded[word as usize], value);
        }
    }
    if !i.bit(30) {
        set_z(m, i.rd(), &loaded[..length as usize / 8]);
    }
    Some(())
}
