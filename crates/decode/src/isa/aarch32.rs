//! What A32 and T32 have in common.

use etmdb_core::Address;

use super::P0Options;

/// Returns the address `offset` bytes from `base`, in the 32 bits of AArch32.
pub fn aarch32_target(base: Address, offset: i64) -> Address {
    Address(base.offset(offset).0 & u64::from(u32::MAX))
}

/// Whether the MCR in the low 28 bits, which are the same in A32 and T32, is a barrier that has an atom.
pub fn is_cp15_barrier(opcode: u32, options: P0Options) -> bool {
    match opcode & 0x0fff_0fff {
        0x0e07_0f95 => true,
        0x0e07_0f9a | 0x0e07_0fba => options.data_barriers,
        _ => false,
    }
}
