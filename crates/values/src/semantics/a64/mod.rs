//! What each A64 instruction does, in terms of a [`Machine`]. Fields and classes have the Arm manual's names.
//!
//! Each function returns `None` for an instruction that it does not model, before it has changed anything.

mod atomic;
mod bulk;
mod cipher;
mod control;
mod float;
mod float_mixed;
mod float_operation;
mod float_vector;
mod hash;
mod integer;
mod lanes;
mod memory;
mod opcode;
mod operands;
mod packed;
mod packed_permute;
mod packed_vector;
mod pointer;
mod scalable;
mod simd;
mod system;
mod transfer;
mod vector;

use etmdb_core::Address;

pub use self::control::Flow;
pub use self::opcode::Opcode;
pub use self::operands::clobber_everything;
pub use self::system::forget_speculation_control;
use crate::semantics::Machine;

/// Runs one instruction. Returns where control goes, and whether the instruction is modelled.
///
/// If it is not, all that it may write is now unknown.
pub fn execute<M: Machine>(m: &mut M, opcode: Opcode, pc: Address) -> (Flow<M::Value>, bool) {
    let (modelled, unmodelled): (_, fn(&mut _, _)) = match opcode.bits(28, 25) {
        0b1010 | 0b1011 => match control::execute(m, opcode, pc) {
            Some(flow) => return (flow, true),
            None => (None, system::unmodelled),
        },
        0b1000 | 0b1001 => (integer::with_immediate(m, opcode, pc), integer::unmodelled),
        0b0101 | 0b1101 => (integer::with_registers(m, opcode), integer::unmodelled),
        0b0100 | 0b0110 | 0b1100 | 0b1110 => (memory::execute(m, opcode, pc), memory::unmodelled),
        0b1111 if !opcode.bit(30) => (float::execute(m, opcode), float::unmodelled),
        0b0111 | 0b1111 => (simd::execute(m, opcode), simd::unmodelled),
        0b0010 => (scalable::execute(m, opcode), scalable::unmodelled),
        0b0000 if opcode.bit(31) => (None, scalable::unmodelled_matrix),
        _ => (None, |m, _| clobber_everything(m)),
    };
    if modelled.is_none() {
        unmodelled(m, opcode);
    }
    (Flow::Next, modelled.is_some())
}
