//! The program's memory, picked out from QEMU's own. The two share a process.

use etmdb_core::{Address, Architecture};
use etmdb_image::{AddressSpace, Area, CoreContents, Module};
use nix::sys::mman::ProtFlags;
use rangemap::RangeMap;

use super::mappings::Mappings;
use super::stub::Stub;
use crate::areas::Selection;
use crate::maps::page_size;

/// The program's share of the memory.
pub struct GuestMemory {
    /// The parts that were selected, in address order.
    pub areas: Vec<Area>,
    /// Every part, with the protection that the program sees.
    pub protections: RangeMap<Address, ProtFlags>,
}

impl GuestMemory {
    /// Picks the program's share of `host`, which is that selection of QEMU's areas.
    pub fn read(
        host: Vec<Area>,
        selection: Selection,
        stub: &mut Stub,
        code: &AddressSpace,
        mappings: &Mappings,
        architecture: Architecture,
    ) -> Self {
        let all = match (architecture, &stub.host) {
            (Architecture::AArch64 { .. }, _) => host,
            (Architecture::Arm, Some(memory)) => in_window(host, memory.base),
            (Architecture::Arm, None) => Vec::new(),
        };
        let mut areas = guest_areas(&all, |address| {
            selection == Selection::Mapped && mappings.protections.contains_key(&address)
                || stub.read_memory(address, &mut [0]) == 1
        });
        let mut protections: RangeMap<_, _> =
            areas.iter().map(|area| (area.range.clone(), host_protection(area))).collect();
        for module in code.modules() {
            mark_code(&mut protections, &areas, module);
        }
        protections.extend(mappings.protections.iter().map(|(range, protection)| (range.clone(), *protection)));

        for area in &mut areas {
            let any: ProtFlags = protections.overlapping(&area.range).map(|(_, protection)| *protection).collect();
            area.writable |= any.contains(ProtFlags::PROT_WRITE);
            area.executable = any.contains(ProtFlags::PROT_EXEC);
        }
        Self { areas, protections }
    }
}

/// Marks the executable segments of `module`, as far as they are among the `areas`.
fn mark_code(protections: &mut RangeMap<Address, ProtFlags>, areas: &[Area], module: &Module) {
    let page = page_size();
    let round_down = |address: Address| Address(address.0 / page * page);
    for segment in module.image.headers.segments.iter().filter(|segment| segment.executable) {
        let start = Address(segment.address) + module.bias;
        let pages = round_down(start)..round_down(start + segment.memory_size + (page - 1));
        for area in areas {
            let both = area.range.start.max(pages.start)..area.range.end.min(pages.end);
            let mut protection = ProtFlags::PROT_READ | ProtFlags::PROT_EXEC;
            // The vDSO, which has no file, is not writable whatever its header says.
            protection.set(ProtFlags::PROT_WRITE, area.writable || segment.writable && area.file.is_some());
            if !both.is_empty() {
                protections.insert(both, protection);
            }
        }
    }
}

/// Returns the protection of an area that QEMU has set up, going by the host's.
fn host_protection(area: &Area) -> ProtFlags {
    match area {
        Area { writable: true, .. } => ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
        // A lone page holds the signal trampolines, or the kernel's helpers.
        Area { file: None, range, .. } if range.end - range.start == page_size() => {
            ProtFlags::PROT_READ | ProtFlags::PROT_EXEC
        }
        _ => ProtFlags::PROT_READ,
    }
}

/// Returns the host's areas, as far as they are the program's.
fn guest_areas(all: &[Area], mut is_guest: impl FnMut(Address) -> bool) -> Vec<Area> {
    let page = page_size();
    let own_part = |(index, area): (usize, &Area)| {
        let mut area = area.clone();
        // To read an untouched page is to touch it, and the next look would read the one after. So the touched pages
        // beside it in the same mapping speak for it.
        let speaks_for_it = |other: &&Area| {
            (area.keep, other.keep) == (CoreContents::Zero, CoreContents::All)
                && other.file.is_none()
                && other.writable == area.writable
        };
        let before = all[..index].last().filter(speaks_for_it).filter(|other| other.range.end == area.range.start);
        let after = all.get(index + 1).filter(speaks_for_it).filter(|other| other.range.start == area.range.end);
        let mut low = area.range.start - if before.is_some() { page } else { 0 };
        let mut high = area.range.end - if after.is_some() { 0 } else { page };
        let (starts_in_guest, ends_in_guest) = (is_guest(low), is_guest(high));
        if starts_in_guest != ends_in_guest {
            // The kernel has merged a mapping of the program's with a neighbour of QEMU's.
            while high - low > page {
                let middle = low + (high - low) / page / 2 * page;
                if is_guest(middle) == starts_in_guest {
                    low = middle;
                } else {
                    high = middle;
                }
            }
            if starts_in_guest {
                area.range.end = high;
            } else {
                area.range.start = high;
            }
        }
        ((starts_in_guest || ends_in_guest) && !area.range.is_empty()).then_some(area)
    };
    all.iter().enumerate().filter_map(own_part).collect()
}

/// Returns the host's areas in the 4 GiB from `base` on, by the program's addresses.
fn in_window(host: Vec<Area>, base: u64) -> Vec<Area> {
    let guest = |address: Address| Address(address.0.saturating_sub(base).min(1 << 32));
    let moved = host.into_iter().map(|area| Area { range: guest(area.range.start)..guest(area.range.end), ..area });
    moved.filter(|area| !area.range.is_empty()).collect()
}
