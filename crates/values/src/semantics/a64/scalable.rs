//! SVE is not modelled, but glibc's `memcpy` uses it where it exists. So this says what each class can overwrite.

use super::opcode::Opcode;
use super::operands::Operands;
use crate::algebra::Word;
use crate::semantics::{Machine, Reg};

/// The bytes in four registers of the greatest length that the architecture allows.
const LONGEST_STORE: u64 = 4 * 256;

/// Forgets what an SVE instruction may write.
pub fn unmodelled<M: Machine>(m: &mut M, i: Opcode) {
    if i.bits(31, 29) == 0b111 {
        return store(m, i);
    }
    // A load fills up to four registers, whose low bits are the SIMD registers.
    let registers = if i.bit(31) { 4 } else { 1 };
    for n in 0..registers {
        m.forget_v((i.rd() + n) % 32);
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

fn store<M: Machine>(m: &mut M, i: Opcode) {
    // ST1B to ST1D and ST2 to ST4, at a base plus up to eight times the length.
    if i.is(0xfe00_e000, 0xe400_e000) {
        let (base, reach) = (m.x_or_sp(i.rn(), 64), if i.bits(19, 16) == 0 { 0 } else { 8 * LONGEST_STORE });
        m.fill(base.plus(reach.wrapping_neg()), 2 * reach + LONGEST_STORE, false);
    } else {
        m.clobber_memory();
    }
}
