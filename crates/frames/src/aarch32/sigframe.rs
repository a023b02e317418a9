//! The frame that Linux pushes for a signal handler.

use etmdb_core::Address;
use etmdb_decode::Place;
use etmdb_image::AddressSpace;

/// Returns the offset of r0 in the `sigcontext`, from the sp of the trampoline at `pc`. r1 to r15 and the CPSR follow.
pub fn registers_offset(space: &AddressSpace, pc: Place) -> u64 {
    const RT_SIGRETURN: u32 = 173;
    const SIGINFO: u64 = 128;
    let starts = [0, 2, 4].map(|back| pc.address - back);
    let start: Option<Address> = starts.into_iter().find(|&start| pc.isa.is_signal_trampoline(space, start));
    let is_rt = start.and_then(|start| pc.isa.fetch(space, start)).is_some_and(|load| load.bits & 0xff == RT_SIGRETURN);
    32 + if is_rt { SIGINFO } else { 0 }
}
