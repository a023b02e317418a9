//! The signatures and the tags in the top bits of pointers.

use super::opcode::Opcode;
use super::operands::Operands;
use crate::algebra::{Comparison, Op, Word};
use crate::semantics::{Access, Machine};

/// The bit that tells the kernel's addresses from a program's.
const KERNEL_BIT: u32 = 55;
/// The bits that a signature may take in a pointer of the kernel's, whose mask is not known.
const WIDEST_SIGNATURE: u64 = u64::MAX << 36;
const TAG: u64 = 0xf << 56;

/// Whether [`Machine::signature_bits`] gave exactly the bits of a signature in a program's pointers.
fn is_exact(mask: u64) -> bool {
    mask != 0 && mask >> KERNEL_BIT & 1 == 0
}

fn with_unknown_bits<M: Machine>(m: &mut M, pointer: M::Value, mask: u64) -> M::Value {
    if mask == 0 {
        return pointer;
    }
    let bits = m.unknown(64);
    m.merge(pointer, bits, M::Value::of(mask))
}

/// Returns a pointer after it has been signed or authenticated. A core need not trap when authentication fails.
pub fn with_unknown_signature<M: Machine>(m: &mut M, pointer: M::Value) -> M::Value {
    let mask = m.signature_bits();
    if !is_exact(mask) {
        return with_unknown_bits(m, pointer, mask);
    }
    let (is_kernel, signature) = (m.field(pointer, KERNEL_BIT, 1), m.unknown(64));
    let mask = m.select(is_kernel, M::Value::of(WIDEST_SIGNATURE), M::Value::of(mask));
    m.merge(pointer, signature, mask)
}

/// Returns a pointer after XPAC, or after an authentication that must have succeeded.
pub fn stripped<M: Machine>(m: &mut M, pointer: M::Value) -> M::Value {
    let mask = m.signature_bits();
    if !is_exact(mask) {
        return with_unknown_bits(m, pointer, mask);
    }
    // The kernel's pointers are filled with ones instead.
    let is_kernel = m.field(pointer, KERNEL_BIT, 1);
    let filling = m.call(|is_kernel, _, _| (is_kernel == 0).then_some(0), [is_kernel, M::Value::ZERO, M::Value::ZERO]);
    let (address, filling) = (m.op_with(Op::And, pointer, !mask), m.op_with(Op::And, filling, WIDEST_SIGNATURE));
    m.op(Op::Or, address, filling)
}

/// Runs ADDG or SUBG. The new tag depends on which ones the kernel excludes.
pub fn add_with_tag<M: Machine>(m: &mut M, i: Opcode) {
    let offset = u64::from(16 * i.bits(21, 16));
    let pointer = m.x_or_sp(i.rn(), 64).plus(if i.bit(30) { offset.wrapping_neg() } else { offset });
    let pointer = with_unknown_bits(m, pointer, TAG);
    m.set_x_or_sp(i.rd(), pointer, 64);
}

/// Runs SUBP, SUBPS, IRG, GMI or PACGA.
pub fn two_sources<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let pointer = m.x_or_sp(i.rn(), 64);
    let result = match i.bits(15, 10) {
        0 => {
            let other = m.x_or_sp(i.rm(), 64);
            let [a, b] = [pointer, other].map(|pointer| m.sign_extend(pointer, 56));
            if i.bit(29) {
                let flags = m.op(Op::Flags(Comparison { subtracts: true, width: 64 }), a, b);
                m.set_flags(flags);
            }
            m.op(Op::Sub, a, b)
        }
        4 => {
            let pointer = with_unknown_bits(m, pointer, TAG);
            m.set_x_or_sp(i.rd(), pointer, 64);
            return Some(());
        }
        5 => {
            let (tag, excluded) = (m.field(pointer, 56, 4), m.x(i.rm(), 64));
            let bit = m.op(Op::Lsl, M::Value::of(1), tag);
            m.op(Op::Or, excluded, bit)
        }
        12 => with_unknown_bits(m, M::Value::ZERO, u64::MAX << 32),
        _ => return None,
    };
    m.set_x(i.rd(), result, 64);
    Some(())
}

/// Runs LDG, STG, ST2G, STZG or STZ2G. The tags of memory are not followed.
pub fn transfer_tags<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let mode = i.bits(11, 10);
    if mode == 0 {
        if i.bits(23, 22) != 0b01 {
            return None;
        }
        let pointer = m.x(i.rd(), 64);
        let pointer = with_unknown_bits(m, pointer, TAG);
        m.set_x(i.rd(), pointer, 64);
        return Some(());
    }
    let base = m.x_or_sp(i.rn(), 64);
    let moved = base.plus(i.signed(20, 12) << 4);
    if i.bit(22) {
        let start = if mode == 0b01 { base } else { moved };
        for word in 0..2_u64 << i.bits(23, 23) {
            m.store(Access::new(start.plus(8 * word), 8), M::Value::ZERO);
        }
    }
    if mode & 1 == 1 {
        m.set_x_or_sp(i.rn(), moved, 64);
    }
    Some(())
}
