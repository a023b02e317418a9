//! Finds system calls in a history by their instructions alone, with no values.

use std::collections::HashSet;
use std::ops::Range;

use etmdb_core::Address;
use etmdb_decode::isa::{P0Options, a64};
use etmdb_history::{Cursor, Direction, Histories, History, Position};
use etmdb_image::AddressSpace;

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

/// The SVC instructions of all the code that some histories ran with.
pub struct SyscallSites {
    /// The address and number of each. The C library's `syscall` has no number, and may make any call.
    sites: Vec<(Address, Option<u64>)>,
}

impl SyscallSites {
    pub fn new(histories: &Histories) -> Self {
        let (mut sites, mut seen) = (Vec::new(), HashSet::new());
        for space in histories.iter().flat_map(|(_, history)| history.spaces()) {
            for module in space.modules().iter() {
                if !seen.insert(module.key()) {
                    continue;
                }
                for segment in module.image.headers.segments.iter().filter(|segment| segment.executable) {
                    let words = module.image.bytes[segment.file_range.clone()].as_chunks().0.iter().zip(0..);
                    for (_, index) in words.filter(|&(&word, _)| u32::from_le_bytes(word) == SVC_0) {
                        let address = module.loaded(segment.address) + index * a64::INSTRUCTION_SIZE;
                        let number = syscall_number_at(space, address);
                        if number.is_some() || space.function(address).is_some_and(|own| own.name() == "syscall") {
                            sites.push((address, number));
                        }
                    }
                }
            }
        }
        sites.sort_unstable();
        Self { sites }
    }

    /// Returns the addresses of the sites that always make one call.
    pub fn only(&self, number: u64) -> Vec<Address> {
        self.sites.iter().filter(|site| site.1 == Some(number)).map(|&(address, _)| address).collect()
    }

    /// Returns the first or the last of some positions at which one of these calls may be made. A gap may hide any.
    pub fn find(
        &self,
        cursor: &mut Cursor,
        (history, positions): (&History, Range<Position>),
        direction: Direction,
        numbers: &[u64],
    ) -> Option<Position> {
        let wanted = self.sites.iter().filter(|(_, number)| number.is_none_or(|number| numbers.contains(&number)));
        let addresses: Vec<Address> = wanted.map(|&(address, _)| address).collect();
        let call = cursor.find(history, positions.clone(), direction, &addresses);
        let gaps = history.gaps_between(positions.start, positions.end).map(|(after, _)| after - 1);
        let found = gaps.chain(call).filter(|position| positions.contains(position));
        if direction == Direction::Forward { found.min() } else { found.max() }
    }
}
