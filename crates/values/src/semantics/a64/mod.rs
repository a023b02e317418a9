//! What each A64 instruction does, in terms of a [`Machine`]. Fields and classes have the Arm manual's names.
//!
//! Each function returns `None` for an instruction that it does not model, before it has changed anything.

mod atomic;
mod control;
mod float;
mod integer;
mod lanes;
mod memory;
mod opcode;
mod operands;
mod scalable;
mod transfer;
mod vector;

use etmdb_core::Address;

pub use self::control::Flow;
pub use self::opcode::Opcode;
pub use self::operands::clobber_everything;
use crate::semantics::Machine;

/// Runs one instruction. Returns where control goes, and whether the instruction is modelled.
///
/// If it is not, all that it may write is now unknown.
pub fn execute<M: Machine>(m: &mut M, opcode: Opcode, pc: Address) -> (Flow<M::Value>, bool) {
    let (modelled, unmodelled): (_, fn(&mut _, _)) = match opcode.bits(28, 25) {
        0b1010 | 0b1011 => match control::execute(m, opcode, pc) {
            Some(flow) => return (flow, true),
            None => (None, control::unmodelled),
        },
        0b1000 | 0b1001 => (integer::with_immediate(m, opcode, pc), integer::unmodelled),
        0b0101 | 0b1101 => (integer::with_registers(m, opcode), integer::unmodelled),
        0b0100 | 0b0110 | 0b1100 | 0b1110 => (memory::execute(m, opcode, pc), memory::unmodelled),
        0b1111 if !opcode.bit(30) => (float::execute(m, opcode), float::unmodelled),
        0b0111 | 0b1111 => (vector::execute(m, opcode), vector::unmodelled),
        0b0010 => (None, scalable::unmodelled),
        _ => (None, |m, _| clobber_everything(m)),
    };
    if modelled.is_none() {
        unmodelled(m, opcode);
    }
    (Flow::Next, modelled.is_some())
}
