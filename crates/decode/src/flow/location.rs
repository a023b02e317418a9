//! Addresses as the trace gives them.

use std::fmt;

use etmdb_core::Address;

use crate::isa::Isa;

/// What an M-profile ETMv4 tracer gives as the return address when one handler follows another directly.
pub const TAIL_CHAIN: Address = Address(0xffff_fffe);

/// An address from the trace, with the bit that tells T32 from the other instruction sets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Location {
    pub address: Address,
    pub thumb: bool,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.address, if self.thumb { " IS1" } else { "" })
    }
}

#[inline]
pub(super) fn isa_of(aarch64: bool, thumb: bool) -> Isa {
    match (aarch64, thumb) {
        (true, _) => Isa::A64,
        (false, true) => Isa::T32,
        (false, false) => Isa::A32,
    }
}
