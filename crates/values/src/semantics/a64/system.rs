//! Hints, barriers, cache maintenance, and the system registers.

use super::opcode::Opcode;
use super::operands::{Operands, clobber_everything};
use super::pointer;
use crate::algebra::{Op, Word};
use crate::semantics::{Machine, Reg};

/// The largest block that DC ZVA can zero.
const LARGEST_BLOCK: u64 = 2048;

// The bits of PSTATE that a program can write, as they lie in `cpsr`.
const SSBS: u32 = 12;
const DIT: u32 = 24;
const TCO: u32 = 25;

/// Forgets what a system instruction that is not modelled may write.
pub fn unmodelled<M: Machine>(m: &mut M, i: Opcode) {
    // Those whose `op1` is 3 are for programs. The kernel's may change the stack pointer, or what addresses mean.
    let is_unprivileged = i.is(0xffc7_0000, 0xd503_0000);
    if i.is(0xfff0_0000, 0xd530_0000) {
        let value = m.system_register(i.bits(19, 5));
        m.set_x(i.rd(), value, 64);
    } else if !is_unprivileged {
        clobber_everything(m);
    } else if i.is(0xffff_f01f, 0xd503_201f) {
        // A hint has no operands, but may come to write these, as some have.
        for n in [16, 17, 30] {
            m.forget_x(n);
        }
    } else if i.is(0xffff_f0ff, 0xd503_407f) || i.is(0xffff_ffe0, 0xd51b_4240) {
        // SMSTART, SMSTOP and MSR SVCR. They change the vector length, which is trusted only while PSTATE is known.
        m.forget_vectors();
        m.forget(Reg::PSTATE);
    } else if i.bits(20, 19) == 0b01 {
        // SYS and SYSL, such as those that push on the guarded control stack.
        if i.bit(21) {
            m.forget_x(i.rd());
        }
        m.clobber_memory();
    } else if i.bits(15, 12) == 4 && i.bits(20, 8) != 0x1b44 {
        // The other fields of PSTATE.
        m.forget(Reg::PSTATE);
    }
}

/// Runs a hint or a system instruction.
pub fn execute<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    match i.0 & !0x1f {
        _ if i.is(0xffff_f01f, 0xd503_201f) => hint(m, i.bits(11, 5))?,
        // Barriers and CLREX, WFET and WFIT.
        _ if i.is(0xffff_f01f, 0xd503_301f) || i.is(0xffff_ffc0, 0xd503_1000) => {}
        // DC ZVA and DC GZVA.
        0xd50b_7420 | 0xd50b_7480 => zero_block(m, i),
        // DC GVA, IC IVAU, the restriction of predictions, and cleaning caches.
        0xd50b_7460 | 0xd50b_7520 | 0xd50b_7380..=0xd50b_73e0 | 0xd50b_7a00..=0xd50b_7ee0 => {}
        0xd500_4000 | 0xd500_4020 | 0xd500_4040 => convert_flags(m, i),
        _ if i.is(0xffff_f01f, 0xd503_401f) => {
            let bit = match i.bits(7, 5) {
                1 => SSBS,
                2 => DIT,
                4 => TCO,
                _ => return None,
            };
            set_state_bit(m, bit, M::Value::of(i.bit(8).into()));
        }
        _ if i.is(0xffd0_0000, 0xd510_0000) => move_system_register(m, i)?,
        _ => return None,
    }
    Some(())
}

fn hint<M: Machine>(m: &mut M, number: u32) -> Option<()> {
    let register = match number {
        7 | 24..=31 => Reg::LR,
        8 | 10 | 12 | 14 => Reg::x(17),
        // From NOP to BTI and PACM.
        0..=39 => return Some(()),
        40 => Reg::x(16),
        _ => return None,
    };
    let old = m.get(register);
    let new = match number {
        7 => pointer::stripped(m, old),
        // CHKFEAT clears the bits of the features that are enabled.
        40 => {
            let disabled = m.unknown(64);
            m.op(Op::And, old, disabled)
        }
        _ => pointer::with_unknown_signature(m, old),
    };
    m.set(register, new);
    Some(())
}

/// Runs CFINV, XAFLAG or AXFLAG.
fn convert_flags<M: Machine>(m: &mut M, i: Opcode) {
    let old = m.get(Reg::NZCV);
    // Each hexadecimal digit is the result for one value of Z, C and V.
    let look_up = |flags: u64, table: u64, _| Some(table >> (4 * (flags & 7)) & 15);
    let new = match i.bits(6, 5) {
        0 => m.op_with(Op::Xor, old, 0b0010_u64),
        1 => m.call(look_up, [old, M::Value::of(0x6633_2288), M::Value::ZERO]),
        _ => m.call(look_up, [old, M::Value::of(0x4644_4240), M::Value::ZERO]),
    };
    m.set_flags(new);
}

/// Forgets PSTATE.SSBS, which the kernel changes when a program asks it to restrict speculation.
pub fn forget_speculation_control<M: Machine>(m: &mut M) {
    let bit = m.unknown(1);
    set_state_bit(m, SSBS, bit);
}

fn set_state_bit<M: Machine>(m: &mut M, bit: u32, value: M::Value) {
    let old = m.get(Reg::PSTATE);
    let new = m.insert(old, value, bit, 1);
    m.set(Reg::PSTATE, new);
}

/// Returns what a register holds after a write. Every core keeps the bits `kept`, and may ignore ones in the others.
fn written<M: Machine>(m: &mut M, value: M::Value, kept: u64) -> M::Value {
    let others = m.op_with(Op::And, value, !kept);
    let taken = m.call(|others, _, _| (others == 0).then_some(0), [others, M::Value::ZERO, M::Value::ZERO]);
    let mask = m.op_with(Op::Or, taken, kept);
    m.op(Op::And, value, mask)
}

fn move_system_register<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let (is_read, name) = (i.bit(21), i.bits(19, 5));
    let (register, shift) = match name {
        0x5e82 => (Reg::TPIDR, 0),
        0x5a10 => (Reg::NZCV, 28),
        0x5a15 => (Reg::PSTATE, DIT),
        0x5a16 => (Reg::PSTATE, SSBS),
        0x5a17 => (Reg::PSTATE, TCO),
        0x5807 => (Reg::DCZID, 0),
        0x5a20 => (Reg::FPCR, 0),
        0x5a21 => (Reg::FPSR, 0),
        _ => return None,
    };
    if is_read {
        let value = m.get(register);
        let value = if register == Reg::PSTATE {
            m.op_with(Op::And, value, 1_u64 << shift)
        } else {
            m.op_with(Op::Lsl, value, shift)
        };
        m.set_x(i.rd(), value, 64);
        return Some(());
    }
    let value = m.x(i.rd(), 64);
    let value = match register {
        Reg::NZCV => m.field(value, shift, 4),
        Reg::PSTATE => {
            let old = m.get(register);
            m.merge(old, value, M::Value::of(1 << shift))
        }
        // The rounding mode, FZ, DN and AHP.
        Reg::FPCR => written(m, value, 0x07c0_0000),
        // The cumulative flags.
        Reg::FPSR => written(m, value, 0x0800_009f),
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
