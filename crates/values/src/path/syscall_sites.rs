//! Finds system calls in a history by their instructions alone, with no values.

use std::collections::HashSet;
use std::ops::Range;

use etmdb_capture::system_calls::{svc_sites, syscall_number_at};
use etmdb_core::Address;
use etmdb_history::{Cursor, Direction, Histories, History, Position};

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
                for address in svc_sites(module) {
                    let number = syscall_number_at(space, address);
                    if number.is_some() || space.function(address).is_some_and(|own| own.name() == "syscall") {
                        sites.push((address, number));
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
