//! The program's memory, picked out from QEMU's own. The two share a process.

use super::stub::Stub;
use crate::image::{Address, AddressSpace, Area, Keep};
use crate::live::areas::areas;
use crate::live::maps::page_size;

pub fn guest_areas(pid: u32, stub: &mut Stub, code: &AddressSpace, is_32_bit: bool) -> Vec<Area> {
    let page = page_size();
    let all = match (is_32_bit, &stub.host) {
        (false, _) => areas(pid),
        (true, Some(host)) => in_window(areas(pid), host.base),
        (true, None) => Vec::new(),
    };
    let mut is_guest = |address: Address| stub.read_memory(address, &mut [0]) == 1;
    let own_part = |(index, area): (usize, &Area)| {
        let mut area = area.clone();
        // To read an untouched page is to touch it, and the next look would read the one after. So the touched pages
        // beside it in the same mapping speak for it.
        let borrows = |other: &&Area| {
            (area.keep, other.keep) == (Keep::Zero, Keep::All)
                && other.file.is_none()
                && other.writable == area.writable
        };
        let before = all[..index].last().filter(borrows).filter(|other| other.range.end == area.range.start);
        let after = all.get(index + 1).filter(borrows).filter(|other| other.range.start == area.range.end);
        let mut low = area.range.start - before.map_or(0, |_| page);
        let mut high = area.range.end - after.map_or(page, |_| 0);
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
        ((starts_in_guest || ends_in_guest) && !area.range.is_empty()).then_some(area)
    };
    all.iter().enumerate().filter_map(own_part).collect()
}

/// The 4 GiB from `base` on, by the program's addresses.
fn in_window(host: Vec<Area>, base: u64) -> Vec<Area> {
    let guest = |address: Address| Address(address.0.saturating_sub(base).min(1 << 32));
    let moved = host.into_iter().map(|area| Area { range: guest(area.range.start)..guest(area.range.end), ..area });
    moved.filter(|area| !area.range.is_empty()).collect()
}
