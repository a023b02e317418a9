//! The instructions that copy and set memory: a prologue, a main part and an epilogue, one after the other.
//!
//! Each core divides the work among the three in its own way. So the prologue makes the destination and the registers
//! unknown and keeps its operands aside, and the epilogue does all the work.

use super::opcode::Opcode;
use super::operands::Operands;
use crate::algebra::{Word, ones};
use crate::semantics::{BulkSource, BulkWrite, LONGEST_BULK_WRITE, Machine, Reg};

/// The longest operation that no core shortens.
const LONGEST: u64 = ones(55);

/// Runs a part of CPYF, CPY, SET or SETG.
pub fn execute<M: Machine>(m: &mut M, i: Opcode) -> Option<()> {
    let is_set = i.bits(23, 22) == 0b11;
    let stage @ 0..3 = (if is_set { i.bits(15, 14) } else { i.bits(23, 22) }) else { return None };
    if i.rd() == i.rn() || i.rd() == i.rm() || i.rn() == i.rm() {
        return None;
    }
    if stage == 0 {
        for (aside, n) in Reg::BULK_OPERANDS.into_iter().zip([i.rd(), i.rm(), i.rn()]) {
            let value = m.x(n, if is_set && aside == Reg::BULK_OPERANDS[1] { 8 } else { 64 });
            m.set(aside, value);
        }
        m.forget(Reg::NZCV);
    }
    for n in [i.rd(), i.rn()].into_iter().chain((!is_set).then_some(i.rm())) {
        m.forget_x(n);
    }
    let [destination, source, length] = Reg::BULK_OPERANDS.map(|register| m.get(register));
    if stage == 2 {
        m.set_x(i.rn(), M::Value::ZERO, 64);
        // If this was in a signal's handler, it may have interrupted another, whose operands are now lost.
        m.set(Reg::BULK_OPERANDS[2], M::Value::of(u64::MAX));
    }
    let Some(length) = m.known_bits(length).exact().filter(|&length| length <= LONGEST) else {
        m.clobber_memory();
        return Some(());
    };

    let address = |pointer| m.known_bits(pointer).exact().map(|pointer| pointer & ones(56));
    let distance = || Some(address(destination)? as i64 - address(source)? as i64);
    let overlap = distance().map(|distance| if distance.unsigned_abs() < length { distance.signum() } else { 0 });
    let is_forward_only = is_set || !i.bit(26);
    let content = match overlap {
        _ if is_set => BulkSource::Byte(source),
        // CPYF would read what it has written, in pieces of any size.
        None | Some(1) if is_forward_only => BulkSource::Unknown,
        _ => BulkSource::Memory(source),
    };
    let write = BulkWrite { destination, source: content, length };
    let is_copied = matches!(content, BulkSource::Memory(_)) && length <= LONGEST_BULK_WRITE;
    let ends = address(destination).zip(address(source)).filter(|&(to, from)| is_copied && to.abs_diff(from) < length);
    let shared = ends.map(|(to, from)| to.max(from)..to.min(from) + length);
    match stage {
        0 => {
            if let Some(shared) = shared {
                m.set_aside(shared);
            }
            m.begin_bulk_write(write);
        }
        1 => {}
        _ => {
            if let Some(shared) = shared {
                m.put_back(shared);
            }
            m.end_bulk_write(write);
            // CPY may go either way, unless the ranges overlap.
            let advance = match overlap {
                _ if is_forward_only => length,
                Some(-1) => length,
                Some(1) => 0,
                _ => return Some(()),
            };
            m.set_x(i.rd(), destination.plus(advance), 64);
            if !is_set {
                m.set_x(i.rm(), source.plus(advance), 64);
            }
        }
    }
    Some(())
}
