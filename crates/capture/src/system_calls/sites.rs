//! Finds system calls in code, by its instructions alone.

use etmdb_core::Address;
use etmdb_decode::isa::{P0Options, a64};
use etmdb_image::{AddressSpace, Module};

const SVC_0: u32 = 0xd400_0001;

/// Whether the instruction at an address is an SVC.
pub fn is_svc(space: &AddressSpace, address: Address) -> bool {
    space.word(address).is_some_and(|opcode| opcode & 0xffe0_001f == SVC_0)
}

/// Returns the number of the system call at `svc`, if the instructions before it put a constant in x8.
pub fn syscall_number_at(space: &AddressSpace, svc: Address) -> Option<u64> {
    const REACH: u64 = 16;
    for address in (1..=REACH).map(|back| svc - back * a64::INSTRUCTION_SIZE) {
        let opcode = space.word(address)?;
        if opcode & 0x7fe0_001f == 0x5280_0008 {
            return Some(a64::field(opcode, 5, 16).into());
        }
        if a64::field(opcode, 0, 5) == 8 || a64::classify(opcode, address, P0Options::default()).is_some() {
            break;
        }
    }
    None
}

/// Returns the addresses of the words in a module's executable segments that read as `svc #0`.
pub fn svc_sites(module: &Module) -> impl Iterator<Item = Address> {
    let segments = module.image.headers.segments.iter().filter(|segment| segment.executable);
    segments.flat_map(|segment| {
        let words = module.image.bytes[segment.file_range.clone()].as_chunks().0.iter().zip(0..);
        let sites = words.filter(|&(&word, _)| u32::from_le_bytes(word) == SVC_0);
        sites.map(|(_, index)| module.loaded(segment.address) + index * a64::INSTRUCTION_SIZE)
    })
}
