//! Finds the flow of an instruction of any instruction set.
//!
//! `a64` and `aarch32` follow the fields of the architecture's encoding index, and share nothing with the decoder's
//! masks, so that each checks the other.

use etmdb_decode::Place;
use etmdb_decode::isa::Isa;

use super::flow::Flow;
use super::{a64, aarch32};

/// Returns the flow of the instruction that `code` starts with, and its length in halfwords.
pub fn classify(Place { address, isa }: Place, code: &[u16]) -> Option<(Flow, usize)> {
    let word = |high: u16, low: u16| u32::from(high) << 16 | u32::from(low);
    Some(match (isa, code) {
        (Isa::A64, &[low, high, ..]) => (a64::flow(address, word(high, low)), 2),
        (Isa::A32, &[low, high, ..]) => (aarch32::a32(address, word(high, low)), 2),
        (Isa::T32, &[only @ ..aarch32::FIRST_WIDE, ..]) => (aarch32::narrow(address, only.into()), 1),
        (Isa::T32, &[first, second, ..]) => (aarch32::wide(address, word(first, second)), 2),
        _ => return None,
    })
}
