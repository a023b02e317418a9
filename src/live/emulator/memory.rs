//! The program's memory, picked out from QEMU's own. The two share a process, and the same addresses.

use super::stub::Stub;
use crate::image::{Address, AddressSpace, Area};
use crate::live::areas::areas;
use crate::live::maps::page_size;

pub fn guest_areas(pid: u32, stub: &mut Stub, code: &AddressSpace) -> Vec<Area> {
    let page = page_size();
    let mut is_guest = |address: Address| stub.read_memory(address, &mut [0]) == 1;
    let own_part = |mut area: Area| {
        let (mut low, mut high) = (area.range.start, area.range.end - page);
        let (starts_in_guest, ends_in_guest) = (is_guest(low), is_guest(high));
        if starts_in_guest != ends_in_guest {
            // The kernel has merged a mapping of the program's with a neighbour of QEMU's.
            while high - low > page {
                let middle = low + (high - low) / page / 2 * page;
                *(if is_guest(middle) == starts_in_guest { &mut low } else { &mut high }) = middle;
            }
            *(if starts_in_guest { &mut area.range.end } else { &mut area.range.start }) = high;
        }
        // To the host, the program's code is only data.
        area.executable = code.modules().iter().any(|module| {
            let mut segments = module.image.headers.segments.iter().filter(|segment| segment.executable);
            segments.any(|segment| area.range.contains(&(Address(segment.address) + module.bias)))
        });
        (starts_in_guest || ends_in_guest).then_some(area)
    };
    areas(pid).into_iter().filter_map(own_part).collect()
}
