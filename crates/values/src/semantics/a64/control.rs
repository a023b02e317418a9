//! Branches, hints and system instructions.

use etmdb_core::Address;

use super::opcode::Opcode;
use super::operands::{Operands, clobber_everything};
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

/// The largest block that DC ZVA can zero.
const LARGEST_BLOCK: u64 = 2048;

/// Forgets what a system instruction that is not modelled may write.
pub fn unmodelled<M: Machine>(m: &mut M, i: Opcode) {
    // MRS.
    if i.is(0xfff0_0000, 0xd530_0000) {
        let value = m.system_register(i.bits(19, 5));
        m.set_x(i.rd(), value, 64);
    } else {
        clobber_everything(m);
    }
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
            let target = if i.bit(11) { m.with_unknown_signature(target) } else { target };
            if i.bit(21) {
                link(m);
            }
            Some(Flow::Indirect(target))
        }
        0xd4 if i.is(0xffe0_001f, 0xd400_0001) => Some(Flow::SystemCall),
        0xd5 => system(m, i).map(|()| Flow::Next),
        _ => None,
    }
}

fn system<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    match i.0 & !0x1f {
        _ if i.is(0xffff_f01f, 0xd503_201f) => hint(m, i.bits(11, 5))?,
        // Barriers and CLREX.
        _ if i.is(0xffff_f01f, 0xd503_301f) => {}
        0xd50b_7420 => zero_block(m, i),
        // Cleaning caches, and IC IVAU.
        0xd50b_7a20 | 0xd50b_7b20 | 0xd50b_7c20 | 0xd50b_7d20 | 0xd50b_7e20 | 0xd50b_7520 => {}
        _ if i.is(0xffd0_0000, 0xd510_0000) => move_system_register(m, i)?,
        _ => return None,
    }
    Some(())
}

fn hint<M: Machine>(m: &mut M, number: u32) -> Option<()> {
    let signed = match number {
        7 | 24..=31 => Reg::LR,
        8 | 10 | 12 | 14 => Reg::x(17),
        // From NOP to BTI. Later hints may come to write registers, as CHKFEAT does.
        0..=38 => return Some(()),
        40 => {
            m.forget(Reg::x(16));
            return Some(());
        }
        _ => return None,
    };
    let pointer = m.get(signed);
    let pointer = m.with_unknown_signature(pointer);
    m.set(signed, pointer);
    Some(())
}

fn move_system_register<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let (is_read, name) = (i.bit(21), i.bits(19, 5));
    let (register, shift) = match name {
        0x5e82 => (Reg::TPIDR, 0_u32),
        0x5a10 => (Reg::NZCV, 28),
        0x5807 => (Reg::DCZID, 0),
        0x5a20 => (Reg::FPCR, 0),
        // FPSR, which we do not follow.
        0x5a21 if !is_read => return Some(()),
        _ => return None,
    };
    if is_read {
        let value = m.get(register);
        let value = m.op_with(Op::Lsl, value, shift);
        m.set_x(i.rd(), value, 64);
        return Some(());
    }
    let value = m.x(i.rd(), 64);
    let value = match register {
        Reg::NZCV => m.field(value, shift, 4),
        // Every core keeps the rounding mode, FZ, DN and AHP. It may ignore ones that are written to the other fields.
        Reg::FPCR => {
            let kept = m.unknown(64);
            let kept = m.op_with(Op::Or, kept, 0x07c0_0000_u64);
            m.op(Op::And, value, kept)
        }
        _ => value,
    };
    m.set(register, value);
    Some(())
}

/// Runs DC ZVA. If the size of a block is not known, the largest is forgotten instead.
fn zero_block<M: Machine>(m: &mut M, i: Opcode) {
    let (address, id) = (m.x(i.rd(), 64), m.get(Reg::DCZID));
    let id = m.known_bits(id);
    let size = (id.known & 0xf == 0xf).then(|| 4 << (id.value & 0xf));
    let length = size.unwrap_or(LARGEST_BLOCK);
    let start = m.op_with(Op::And, address, !(length - 1));
    m.fill(start, length, size.is_some());
}
