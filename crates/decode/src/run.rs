//! Places in code, and ranges of executed instructions.

use etmdb_core::Address;
use etmdb_image::AddressSpace;

use super::isa::{Exit, Isa};

/// Instructions that executed one after another in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    /// The address of the first instruction.
    pub start: Address,
    /// The address just after the last instruction.
    pub end: Address,
    /// The number of instructions.
    pub count: u32,
    /// Their instruction set.
    pub isa: Isa,
    /// What the last instruction does if it is taken.
    pub exit: Exit,
}

impl Run {
    /// Returns the address of each instruction. `space` is the code that ran, since T32 instructions differ in size.
    #[inline]
    pub fn addresses<'a>(&self, space: &'a AddressSpace) -> impl Iterator<Item = Address> + use<'a> {
        let isa = self.isa;
        std::iter::successors(Some(self.start), move |&address| Some(isa.next(space, address)))
            .take(self.count as usize)
    }

    /// Returns the address of the instruction that has `index` others before it, or else the end.
    #[inline]
    pub fn address_at(&self, space: &AddressSpace, index: u64) -> Address {
        match self.isa {
            _ if index >= self.count.into() => self.end,
            Isa::T32 => (0..index).fold(self.start, |address, _| self.isa.next(space, address)),
            Isa::A64 | Isa::A32 => self.start + 4 * index,
        }
    }

    /// Returns how many instructions come before the one at `address`, if one starts there.
    #[inline]
    pub fn index_of(&self, space: &AddressSpace, address: Address) -> Option<u32> {
        let bytes = address - self.start;
        if bytes >= self.end - self.start {
            return None;
        }
        match self.isa {
            Isa::T32 => self.addresses(space).position(|start| start == address).map(|index| index as u32),
            Isa::A64 | Isa::A32 => bytes.is_multiple_of(4).then_some((bytes / 4) as u32),
        }
    }
}

/// An address in code, with the instruction set in which the core reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    /// The address.
    pub address: Address,
    /// The instruction set.
    pub isa: Isa,
}
