//! Advanced SIMD between singles and 16-bit numbers: FMLAL, FMLSL, and the instructions for BFloat16.

use super::float_operation::{float_operation, is_alternate, multiply_add, negate_if};
use super::lanes::{Lanes, WORDS, indexed_element, lane, write_narrow};
use super::opcode::Opcode;
use crate::algebra::Op;
use crate::semantics::Machine;

/// Runs an Advanced SIMD instruction, if it is one of these.
pub fn execute<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let is_either = |mask, [first, second]: [u32; 2]| i.is(mask, first) || i.is(mask, second);
    let class: fn(&mut M, Opcode) =
        if is_either(0xbf60_fc00, [0x0e20_ec00, 0x2e20_cc00]) || is_either(0xbfc0_b400, [0x0f80_0000, 0x2f80_8000]) {
            accumulate_halves
        } else if i.is(0xbfe0_fc00, 0x2ec0_fc00) || i.is(0xbfc0_f400, 0x0fc0_f000) {
            accumulate_bfloats
        } else if i.is(0xbfe0_fc00, 0x2e40_fc00) || i.is(0xbfc0_f400, 0x0f40_f000) {
            dot_product
        } else if i.is(0xffe0_fc00, 0x6e40_ec00) {
            matrix_product
        } else if i.is(0xbfff_fc00, 0x0ea1_6800) {
            narrow
        } else {
            return None;
        };
    if is_alternate(m) {
        return None;
    }
    class(m, i);
    Some(())
}

/// Returns an element of Vm: the one that the instruction names, if it does.
fn second_operand<M: Machine>(m: &mut M, i: Opcode, size: u32, index: u32) -> M::Value {
    if i.bit(24) { indexed_element(m, i, size) } else { lane(m, i.rm(), size, index) }
}

/// Runs FMLAL or FMLSL.
fn accumulate_halves<M: Machine>(m: &mut M, i: Opcode) {
    let (lanes, subtracts) = (Lanes::new(i, 32), i.bit(if i.bit(24) { 14 } else { 23 }));
    lanes.write(m, i.rd(), |m, index| {
        let source = index + i.bits(29, 29) * lanes.count;
        let halves = [lane(m, i.rn(), 16, source), second_operand(m, i, 16, source)];
        let [a, b] = halves.map(|half| {
            let single = float_operation!(16, Fpu::widen_half).run_with(m, half, 0);
            m.truncate(single, 32)
        });
        let operands = [negate_if(m, subtracts, a, 32), b, lane(m, i.rd(), 32, index)];
        multiply_add(m, 32, operands)
    });
}

/// Runs BFMLALB or BFMLALT.
fn accumulate_bfloats<M: Machine>(m: &mut M, i: Opcode) {
    WORDS.write(m, i.rd(), |m, index| {
        let source = 2 * index + i.bits(30, 30);
        let factors = [lane(m, i.rn(), 16, source), second_operand(m, i, 16, source)];
        let ([a, b], addend) = (factors.map(|factor| m.op_with(Op::Lsl, factor, 16_u32)), lane(m, i.rd(), 32, index));
        multiply_add(m, 32, [a, b, addend])
    });
}

/// Returns a single plus the products of two pairs.
fn add_products<M: Machine>(m: &mut M, addend: M::Value, a: M::Value, b: M::Value) -> M::Value {
    let raised = m.op_with(Op::Lsl, b, 32_u32);
    let pairs = m.op(Op::Or, a, raised);
    float_operation!(32, Fpu::bfloat_dot_product).run(m, pairs, addend)
}

fn dot_product<M: Machine>(m: &mut M, i: Opcode) {
    Lanes::new(i, 32).write(m, i.rd(), |m, index| {
        let ([addend, a], b) = ([i.rd(), i.rn()].map(|n| lane(m, n, 32, index)), second_operand(m, i, 32, index));
        add_products(m, addend, a, b)
    });
}

fn matrix_product<M: Machine>(m: &mut M, i: Opcode) {
    WORDS.write(m, i.rd(), |m, index| {
        let mut sum = lane(m, i.rd(), 32, index);
        for step in 0..2 {
            let (a, b) = (lane(m, i.rn(), 32, index / 2 * 2 + step), lane(m, i.rm(), 32, index % 2 * 2 + step));
            sum = add_products(m, sum, a, b);
        }
        sum
    });
}

/// Runs BFCVTN.
fn narrow<M: Machine>(m: &mut M, i: Opcode) {
    let [result, _] = Lanes { size: 16, count: 4 }.join(m, |m, index| {
        let single = lane(m, i.rn(), 32, index);
        float_operation!(32, Fpu::convert_to_bfloat).run_with(m, single, 0)
    });
    write_narrow(m, i, result);
}
