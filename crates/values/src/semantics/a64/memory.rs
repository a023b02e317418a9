//! Loads and stores.

use etmdb_core::Address;

use super::integer::extended_register;
use super::lanes::{Lanes, lane, set_lane, write_duplicated};
use super::opcode::Opcode;
use super::operands::Operands;
use super::transfer::{RegisterTransfer, TransferKind};
use super::{atomic, bulk, pointer};
use crate::algebra::{Op, Word};
use crate::semantics::{Access, Machine, Reg};

/// Forgets what a load or store that is not modelled may write, such as one that moves 64 bytes.
pub fn unmodelled<M: Machine>(m: &mut M, i: Opcode) {
    for n in 0..8 {
        m.forget_x((i.rd() + n) % 32);
    }
    for n in [i.ra(), i.rm()] {
        m.forget_x(n);
    }
    for n in [i.rd(), i.ra()] {
        m.forget_v(n);
    }
    for register in [Reg::x(i.rn()), Reg::NZCV] {
        m.forget(register);
    }
    m.clobber_memory();
}

/// Runs an instruction of the class "Loads and Stores".
pub fn execute<M: Machine>(m: &mut M, i: Opcode, pc: Address) -> Option<()> {
    match (i.bits(29, 28), i.bit(24)) {
        (0b00, _) if i.bit(26) => structures(m, i)?,
        (0b00, false) => atomic::exclusive_or_ordered(m, i),
        (0b01, false) => {
            RegisterTransfer::by_opc(i, true)?.run(m, i.rd(), M::Value::of((pc + (i.signed(23, 5) << 2)).0), false)
        }
        // LDAPUR and STLUR.
        (0b01, true) if i.is(0x0420_0c00, 0) => {
            indexed(m, i, RegisterTransfer::single(i), &[i.rd()], i.signed(20, 12), 0b00)
        }
        (0b01, true) if i.is(0xfb20_0c00, 0x1900_0400) => bulk::execute(m, i)?,
        (0b01, true) if i.is(0xff20_0c00, 0x1920_0000) => atomic::on_pair(m, i)?,
        (0b01, true) if i.is(0xff20_0000, 0xd920_0000) => pointer::transfer_tags(m, i)?,
        (0b01, true) if i.is(0x0020_0c00, 0x0000_0800) => ordered(m, i)?,
        // STGP, which stores a tag as well.
        (0b10, _) if i.is(0xfe40_0000, 0x6800_0000) => {
            let transfer = RegisterTransfer { size: 8, kind: TransferKind::Store, is_vector: false };
            indexed(m, i, transfer, &[i.rd(), i.ra()], i.signed(21, 15) << 4, i.bits(24, 23));
        }
        (0b10, _) => {
            let transfer = RegisterTransfer::by_opc(i, i.bit(22))?;
            let offset = i.signed(21, 15).wrapping_mul(transfer.size.into());
            indexed(m, i, transfer, &[i.rd(), i.ra()], offset, i.bits(24, 23));
        }
        (0b11, _) => single(m, i)?,
        _ => return None,
    }
    Some(())
}

fn single<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let transfer = RegisterTransfer::single(i);
    match (i.bit(24), i.bit(21), i.bits(11, 10)) {
        (true, ..) => indexed(m, i, transfer, &[i.rd()], (i.bits(21, 10) * transfer.size).into(), 0b00),
        (false, false, mode) => indexed(m, i, transfer, &[i.rd()], i.signed(20, 12), mode),
        (false, true, 0b10) => {
            let offset = extended_register(m, i, if i.bit(12) { transfer.size.ilog2() } else { 0 });
            let base = m.x_or_sp(i.rn(), 64);
            let address = m.op(Op::Add, base, offset);
            transfer.run(m, i.rd(), address, false);
        }
        (false, true, 0b00) if !i.bit(26) => atomic::operation(m, i)?,
        // LDRAA and LDRAB. They fault if authentication fails.
        _ if i.is(0xff20_0400, 0xf820_0400) => {
            let base = m.x_or_sp(i.rn(), 64);
            let address = pointer::stripped(m, base).plus((i.signed(22, 22) << 9 | u64::from(i.bits(20, 12))) << 3);
            let value = m.load(Access::new(address, 8));
            m.set_x(i.rd(), value, 64);
            if i.bit(11) {
                m.set_x_or_sp(i.rn(), address, 64);
            }
        }
        _ => return None,
    }
    Some(())
}

/// Runs the ordered accesses of LRCPC3 that have an offset, a pair of registers, or a base that moves.
fn ordered<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    if i.bit(26) {
        indexed(m, i, RegisterTransfer::single(i), &[i.rd()], i.signed(20, 12), 0b00);
        return Some(());
    }
    let (registers, moves): (&[u32], _) = match i.0 {
        _ if i.is(0xbfa0_ec00, 0x9900_0800) => (&[i.rd(), i.rm()], !i.bit(12)),
        _ if i.is(0xbfbf_fc00, 0x9980_0800) => (&[i.rd()], true),
        _ => return None,
    };
    let size = 1 << i.bits(31, 30);
    let step = u64::from(size) * registers.len() as u64 * u64::from(moves);
    let (kind, offset, mode) =
        if i.bit(22) { (TransferKind::Load, step, 0b01) } else { (TransferKind::Store, step.wrapping_neg(), 0b11) };
    indexed(
        m,
        i,
        RegisterTransfer { size, kind, is_vector: false },
        registers,
        offset,
        if moves { mode } else { 0b00 },
    );
    Some(())
}

/// Transfers registers at a base plus a constant offset.
///
/// A `mode` of 0b01 adds the offset to the base afterwards, and 0b11 beforehand. The others leave the base alone.
fn indexed<M: Machine>(m: &mut M, i: Opcode, transfer: RegisterTransfer, registers: &[u32], offset: u64, mode: u32) {
    let base = m.x_or_sp(i.rn(), 64);
    let start = if mode == 0b01 { base } else { base.plus(offset) };
    for (index, &register) in (0..).zip(registers) {
        transfer.run(m, register, start.plus(index * u64::from(transfer.size)), i.rn() == 31);
    }
    if mode & 1 == 1 {
        m.set_x_or_sp(i.rn(), base.plus(offset), 64);
    }
}

/// Runs LD1 to LD4 and ST1 to ST4.
fn structures<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let base = m.x_or_sp(i.rn(), 64);
    let mut moved = 0;
    let mut next = |bits: u32| {
        moved += u64::from(bits / 8);
        Access::new(base.plus(moved - u64::from(bits / 8)), bits / 8)
    };
    let register = |index: u32| (i.rd() + index) % 32;
    let move_lane = |m: &mut M, register, size, index, access| {
        if i.bit(22) {
            let value = m.load(access);
            set_lane(m, register, size, index, value);
        } else {
            let value = lane(m, register, size, index);
            m.store(access, value);
        }
    };
    if i.bit(24) {
        let (registers, index) = (i.bits(13, 13) << 1 | i.bits(21, 21), i.bits(30, 30) << 3 | i.bits(12, 10));
        let scale = match i.bits(15, 14) {
            0b10 => 2 + i.bits(10, 10),
            0b11 => i.bits(11, 10),
            scale => scale,
        };
        for n in (0..=registers).map(register) {
            let access = next(8 << scale);
            if i.bits(15, 14) == 0b11 {
                let value = m.load(access);
                write_duplicated(m, Lanes::new(i, 8 << scale), n, value);
            } else {
                move_lane(m, n, 8 << scale, index >> scale, access);
            }
        }
    } else {
        let (registers, size) = match i.bits(15, 12) {
            0b0000 => (4, Some(8 << i.bits(11, 10))),
            0b0100 => (3, Some(8 << i.bits(11, 10))),
            0b1000 => (2, Some(8 << i.bits(11, 10))),
            0b0010 => (4, None),
            0b0110 => (3, None),
            0b1010 => (2, None),
            0b0111 => (1, None),
            _ => return None,
        };
        let lanes = Lanes::new(i, size.unwrap_or(64));
        if i.bit(22) {
            for n in 0..registers {
                m.set_v(register(n), [M::Value::ZERO; 2]);
            }
        }
        for element in 0..registers * lanes.count {
            // Only structures of several elements are interleaved.
            let (n, index) = match size {
                Some(_) => (element % registers, element / registers),
                None => (element / lanes.count, element % lanes.count),
            };
            move_lane(m, register(n), lanes.size, index, next(lanes.size));
        }
    }
    if i.bit(23) {
        let offset = if i.rm() == 31 { M::Value::of(moved) } else { m.x(i.rm(), 64) };
        let after = m.op(Op::Add, base, offset);
        m.set_x_or_sp(i.rn(), after, 64);
    }
    Some(())
}
