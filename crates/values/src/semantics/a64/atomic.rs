//! Exclusive, ordered and atomic accesses.

use super::lanes::{Pick, pick};
use super::opcode::Opcode;
use super::operands::Operands;
use super::transfer::{RegisterTransfer, TransferKind};
use crate::algebra::{Op, Word};
use crate::semantics::{Access, Machine};

/// Runs an exclusive access, a load-acquire, a store-release, or a compare and swap.
pub fn exclusive_or_ordered<M: Machine>(m: &mut M, i: Opcode) {
    let address = m.x_or_sp(i.rn(), 64);
    let (is_exclusive, is_pair) = (!i.bit(23), !i.bit(23) && i.bit(21));
    let size = if is_pair { 4 << i.bits(30, 30) } else { 1 << i.bits(31, 30) };
    let accesses = [0, size].map(|offset| Access::new(address.plus(offset.into()), size));
    let accesses = &accesses[..1 + usize::from(is_pair)];
    let registers = accesses.iter().zip([i.rd(), i.ra()]);
    if i.bit(21) && !(is_exclusive && i.bit(31)) {
        compare_and_swap(m, i, accesses);
    } else if is_exclusive && !i.bit(22) {
        // The branch that follows usually shows whether it succeeded.
        let status = m.exclusive_status();
        let succeeds = m.op_with(Op::Xor, status, 1_u64);
        for (&access, register) in registers {
            let value = m.x(register, 8 * size);
            m.store_if(succeeds, access, value);
        }
        m.set_x(i.rm(), status, 32);
    } else {
        let transfer = RegisterTransfer {
            size,
            kind: if i.bit(22) { TransferKind::Load } else { TransferKind::Store },
            is_vector: false,
        };
        for (access, register) in registers {
            transfer.run(m, register, access.address, false);
        }
    }
}

fn compare_and_swap<M: Machine>(m: &mut M, i: Opcode, accesses: &[Access<M::Value>]) {
    let mut is_equal = M::Value::of(1);
    let mut parts = Vec::new();
    for (index, &access) in (0..).zip(accesses) {
        let width = 8 * access.size;
        let (old, expected) = (m.load(access), m.x(i.rm() + index, width));
        let matches = m.op(Op::Equal, old, expected);
        is_equal = m.op(Op::And, is_equal, matches);
        parts.push((access, i.rm() + index, old, m.x(i.rd() + index, width)));
    }
    for (access, register, old, new) in parts {
        m.store_if(is_equal, access, new);
        m.set_x(register, old, 64);
    }
}

/// Runs LDADD to LDUMIN, SWP and LDAPR.
pub fn operation<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let kind @ (0..=8 | 12) = i.bits(15, 12) else { return None };
    let access = Access::new(m.x_or_sp(i.rn(), 64), 1 << i.bits(31, 30));
    let width = 8 * access.size;
    let (old, operand) = (m.load(access), m.x(i.rm(), width));
    let new = match kind {
        0 => Some(m.op(Op::Add, old, operand)),
        1 => Some(m.merge(old, M::Value::ZERO, operand)),
        2 => Some(m.op(Op::Xor, old, operand)),
        3 => Some(m.op(Op::Or, old, operand)),
        4..=7 => Some(pick(m, Pick { is_signed: kind < 6, is_least: kind & 1 == 1 }, old, operand, width)),
        8 => Some(operand),
        _ => None,
    };
    if let Some(new) = new {
        m.store(access, new);
    }
    m.set_x(i.rd(), old, 64);
    Some(())
}

/// Runs LDCLRP, LDSETP and SWPP.
pub fn on_pair<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let kind @ (1 | 3 | 8) = i.bits(15, 12) else { return None };
    let address = m.x_or_sp(i.rn(), 64);
    for (offset, register) in [(0, i.rd()), (8, i.rm())] {
        let access = Access::new(address.plus(offset), 8);
        let (old, operand) = (m.load(access), m.x(register, 64));
        let new = match kind {
            1 => m.merge(old, M::Value::ZERO, operand),
            3 => m.op(Op::Or, old, operand),
            _ => operand,
        };
        m.store(access, new);
        m.set_x(register, old, 64);
    }
    Some(())
}
