//! Sends each Advanced SIMD instruction to the module that models it.

use super::opcode::Opcode;
use super::operands::Operands;
use super::{cipher, float_mixed, float_vector, hash, packed_permute, packed_vector, vector};
use crate::semantics::{Machine, Reg};

/// Forgets what a SIMD instruction that is not modelled may write.
pub fn unmodelled<M: Machine>(m: &mut M, i: Opcode) {
    // UMOV and SMOV are the only ones that write a general register.
    if i.is(0xbfe0_ec00, 0x0e00_2c00) {
        m.forget_x(i.rd());
    } else {
        m.forget_v(i.rd());
        m.forget(Reg::FPSR);
    }
}

/// Runs an Advanced SIMD instruction.
pub fn execute<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    // Each element that is not known costs several unknowns.
    if m.is_over_budget() {
        return None;
    } else if i.bit(31) || i.is(0xffe0_8c00, 0x5e00_0000) || i.is(0xeffe_0c00, 0x4e28_0800) {
        return cryptography(m, i);
    }
    let packed = |m: &mut M| packed_vector::execute(m, i).or_else(|| packed_permute::execute(m, i));
    let on_integers = match m.prefers_whole_words() {
        true => packed(m).or_else(|| vector::execute(m, i)),
        false => vector::execute(m, i).or_else(|| packed(m)),
    };
    on_integers.or_else(|| float_vector::execute(m, i)).or_else(|| float_mixed::execute(m, i))
}

fn cryptography<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    if i.is(0xffff_cc00, 0x4e28_4800) {
        cipher::aes(m, i);
    } else if i.is(0xffff_fc00, 0xcec0_8400) || i.is(0xffe0_fc00, 0xce60_c800) {
        cipher::sm4(m, i, i.bit(21));
    } else {
        return hash::on_words(m, i).or_else(|| hash::on_doublewords(m, i));
    }
    Some(())
}
