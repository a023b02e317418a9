//! What an instruction means to a trace unit.
//!
//! `a64` and `aarch32` follow the fields of the architecture's encoding index, and share nothing with the decoder's
//! masks, so that each checks the other.

use etmdb_core::Address;
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;

use super::{a64, aarch32};

/// How control leaves an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// To the next one, and untraced.
    Sequential,
    /// To the kernel.
    SupervisorCall,
    /// Nowhere: it traps.
    Breakpoint,
    /// ISB has an atom, as if it branched to the next instruction.
    Direct {
        target: Address,
        conditional: bool,
        link: bool,
    },
    Indirect {
        conditional: bool,
        link: bool,
    },
    /// By way of a barrier that QEMU does not end its block at, and so by a path that we cannot trace.
    Unseen,
}

/// The instruction that `code` starts with: its flow, and its length in halfwords.
pub fn flow(Place { address, isa }: Place, code: &[u16]) -> Option<(Flow, usize)> {
    let word = |high: u16, low: u16| u32::from(high) << 16 | u32::from(low);
    Some(match (isa, code) {
        (Isa::A64, &[low, high, ..]) => (a64::flow(address, word(high, low)), 2),
        (Isa::A32, &[low, high, ..]) => (aarch32::a32(address, word(high, low)), 2),
        (Isa::T32, &[only @ ..aarch32::FIRST_WIDE, ..]) => (aarch32::narrow(address, only.into()), 1),
        (Isa::T32, &[first, second, ..]) => (aarch32::wide(address, word(first, second)), 2),
        _ => return None,
    })
}

/// Bits `high` down to `low`.
pub(super) fn bits(opcode: u32, high: u32, low: u32) -> u32 {
    opcode << (31 - high) >> (31 - high + low)
}

pub(super) fn signed_bits(opcode: u32, high: u32, low: u32) -> i64 {
    ((opcode << (31 - high)) as i32 >> (31 - high + low)).into()
}
