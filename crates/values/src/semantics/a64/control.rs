//! Branches and system calls.

use etmdb_core::Address;

use super::opcode::Opcode;
use super::operands::Operands;
use super::{pointer, system};
use crate::algebra::{Op, Word};
use crate::semantics::{Machine, Reg};

/// Where control goes after an instruction. The trace knows too, and that is how a branch gives its operands away.
#[derive(Clone, Copy)]
pub enum Flow<V> {
    Next,
    /// Control goes to `target` if `taken` is 1.
    Direct {
        taken: V,
        target: Address,
    },
    Indirect(V),
    SystemCall,
}

/// Runs a branch, a hint or a system instruction, and returns where control goes.
pub fn execute<M: Machine>(m: &mut M, i: Opcode, pc: Address) -> Option<Flow<M::Value>> {
    let link = |m: &mut M| m.set(Reg::LR, M::Value::of((pc + 4).0));
    let direct = |taken, high, low| Some(Flow::Direct { taken, target: pc + (i.signed(high, low) << 2) });
    match i.bits(31, 24) {
        0x14..=0x17 => direct(M::Value::of(1), 25, 0),
        0x94..=0x97 => {
            link(m);
            direct(M::Value::of(1), 25, 0)
        }
        0x54 => direct(m.holds(i.bits(3, 0)), 23, 5),
        0x34 | 0x35 | 0xb4 | 0xb5 => {
            let value = m.x(i.rd(), i.width());
            let is_zero = m.op(Op::Equal, value, M::Value::ZERO);
            direct(m.op_with(Op::Xor, is_zero, i.bit(24)), 23, 5)
        }
        0x36 | 0x37 | 0xb6 | 0xb7 => {
            let value = m.x(i.rd(), 64);
            let bit = m.field(value, i.bits(31, 31) << 5 | i.bits(23, 19), 1);
            direct(m.op_with(Op::Xor, bit, !i.bit(24)), 18, 5)
        }
        // BR, BLR and RET, with or without authentication.
        0xd6 | 0xd7 if i.bits(23, 21) <= 0b010 => {
            let target = m.x(if i.bit(22) && i.bit(11) { 30 } else { i.rn() }, 64);
            let target = if i.bit(11) { pointer::with_unknown_signature(m, target) } else { target };
            if i.bit(21) {
                link(m);
            }
            Some(Flow::Indirect(target))
        }
        0xd4 if i.is(0xffe0_001f, 0xd400_0001) => {
            // Some kernels clear the state of SVE, and some keep it.
            m.forget_scalable();
            Some(Flow::SystemCall)
        }
        0xd5 => system::execute(m, i).map(|()| Flow::Next),
        _ => None,
    }
}
