//! Where the segments of ELF files are loaded, and which of their constants a core shows to have changed.

use std::ops::Range;

use etmdb_capture::{ProcessState, differences};
use etmdb_core::Address;
use etmdb_image::{AddressSpace, CoreContents, LoadSegment, Module};
use rangemap::RangeSet;

/// Returns the addresses at which the ELF files are loaded.
pub fn loaded_ranges(space: &AddressSpace) -> RangeSet<u64> {
    let ranges = space.modules().iter().flat_map(|module| {
        let loaded = |address: u64| address.wrapping_add(module.bias);
        let segments = module.image.headers.segments.iter();
        segments
            .map(move |segment| loaded(segment.address)..loaded(segment.address).saturating_add(segment.memory_size))
    });
    ranges.filter(|range| !range.is_empty()).collect()
}

/// Returns the addresses at which a segment's bytes from the file are loaded.
pub fn segment_range(module: &Module, segment: &LoadSegment) -> Range<u64> {
    let start = module.loaded(segment.address).0;
    start..start.saturating_add(segment.file_range.len() as u64)
}

/// Returns the addresses of each of a module's segments that is not writable.
pub fn read_only_segments(module: &Module) -> impl Iterator<Item = Range<u64>> {
    let segments = module.image.headers.segments.iter().filter(|segment| !segment.writable);
    segments.map(|segment| segment_range(module, segment))
}

/// Returns the parts of a module's read-only segments that are not its sections of code.
pub fn read_only_data(module: &Module) -> RangeSet<u64> {
    let mut data: RangeSet<u64> = read_only_segments(module).filter(|range| !range.is_empty()).collect();
    let text = module.image.text().into_iter().map(|text| module.loaded(text.start).0..module.loaded(text.end).0);
    for range in text.filter(|range| !range.is_empty()) {
        data.remove(range);
    }
    data
}

/// Returns the words of read-only segments that are not in a core as they are in `code`.
pub fn overwritten(core: &ProcessState, code: &AddressSpace) -> RangeSet<u64> {
    const BLOCK: usize = 4096;
    let dumped = core.areas.iter().filter(|area| matches!(area.keep, CoreContents::All | CoreContents::Headers));
    let dumped: RangeSet<u64> =
        dumped.map(|area| area.range.start.0..area.range.end.0).filter(|range| !range.is_empty()).collect();
    let segments = code.modules().iter().flat_map(read_only_segments).filter(|range| !range.is_empty()).collect();
    let mut changed = RangeSet::new();
    for range in dumped.intersection(&segments) {
        for start in range.clone().step_by(BLOCK) {
            let (mut then, mut now) = ([0; BLOCK], [0; BLOCK]);
            let length = code.read(Address(start), &mut then[..(range.end - start).min(BLOCK as u64) as usize]);
            let length = (core.read)(Address(start), &mut now[..length]);
            let words = differences(&then[..length], &now[..length]).map(|index| (start + index as u64) & !7);
            changed.extend(words.map(|word| word..word + 8));
        }
    }
    changed
}
