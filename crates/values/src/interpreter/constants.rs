//! Decides which bytes of the code's files held for the whole of a history.
//!
//! An address space has the code and the read-only data of each file. A process can still change them: by `mprotect`,
//! in a segment that is both code and data, or by writing to the file.

use std::collections::HashSet;
use std::ops::Range;

use etmdb_core::Address;
use etmdb_history::Histories;
use etmdb_image::{AddressSpace, Area, CoreContents, Module};
use rangemap::RangeSet;

use crate::evidence::Evidence;
use crate::state::{read_only_segments, segment_range};

/// Which bytes of the files can be read as constants.
#[derive(Clone, Default)]
pub struct Constants {
    /// The addresses that may have differed from their file at some time. Their contents are worked out as a variable's
    /// are.
    pub changed: RangeSet<u64>,
    is_process: bool,
}

impl Constants {
    pub fn new(histories: &Histories, evidence: &Evidence) -> Self {
        let mut changed = evidence.overwritten.clone();
        let mut seen = HashSet::new();
        let spaces = histories.iter().flat_map(|(_, history)| history.spaces());
        for module in spaces.flat_map(|space| space.modules()) {
            if !seen.insert(module.key()) {
                continue;
            }
            changed.extend(writable_code(module, evidence.is_process));
            if evidence.unstable.is_none() {
                let states = evidence.snapshots.iter().filter_map(|snapshot| snapshot.arrival.as_ref());
                for areas in states.map(|state| &state.areas).chain([&evidence.earlier_areas]) {
                    changed.extend(unprotected_areas(module, areas));
                }
            }
        }
        if let Some(unstable) = &evidence.unstable {
            changed.extend(unstable.unprotected.iter().cloned());
        }
        Self { changed, is_process: evidence.is_process }
    }

    /// Returns the constant bytes of an ELF file from `address` on.
    pub fn of_file<'a>(&self, space: &'a AddressSpace, address: Address) -> &'a [u8] {
        if space.module(address).is_none() {
            return &[];
        }
        let bytes = space.bytes_at(address);
        let all = address.0..address.0.saturating_add(bytes.len() as u64);
        match self.changed.overlapping(&all).next() {
            Some(changed) => &bytes[..changed.start.saturating_sub(address.0) as usize],
            None => bytes,
        }
    }

    /// Fills the start of a buffer with constants, and returns how many bytes that was.
    ///
    /// A dump of the kernel or of a machine's memory is taken as it is, since nothing says which of its bytes are code.
    /// Code that a process has generated is not constant.
    pub fn read(&self, space: &AddressSpace, address: Address, buffer: &mut [Option<u8>]) -> usize {
        let mut done = 0;
        while done < buffer.len() {
            let at = address + done as u64;
            let is_dump = space.module(at).is_none() && (!self.is_process || at.0 >> 55 != 0);
            let bytes = if is_dump { space.bytes_at(at) } else { self.of_file(space, at) };
            if bytes.is_empty() {
                break;
            }
            for (out, &byte) in buffer[done..].iter_mut().zip(bytes) {
                *out = Some(byte);
            }
            done = buffer.len().min(done + bytes.len());
        }
        done
    }
}

/// Returns what can be written of a module's segments that are both code and data.
///
/// Firmware and kernels are often linked so. Of those, only the sections of variables count.
fn writable_code(module: &Module, is_process: bool) -> Vec<Range<u64>> {
    let segments = module.image.headers.segments.iter().filter(|segment| segment.writable && segment.executable);
    let mut ranges: Vec<_> = segments.map(|segment| segment_range(module, segment)).collect();
    if ranges.iter().any(|range| !is_process || range.start >> 55 != 0) {
        let variables = module.image.variables().into_iter();
        ranges = variables.map(|range| module.loaded(range.start).0..module.loaded(range.end).0).collect();
    }
    ranges.retain(|range| !range.is_empty());
    ranges
}

/// Returns the mappings of a module's read-only segments that show signs of having been writable.
///
/// Linux keeps a mapping apart from its neighbours once it has been, and gives it pages of its own once it is written.
/// Breakpoints also give pages of its own to a whole segment of code, so that alone proves nothing.
fn unprotected_areas(module: &Module, areas: &[Area]) -> Vec<Range<u64>> {
    let is_own =
        |area: &&Area| area.file.as_ref().is_some_and(|(path, _)| path.file_name() == module.image.path.file_name());
    let mut ranges = Vec::new();
    for area in areas.iter().filter(|area| area.writable || area.keep == CoreContents::All).filter(is_own) {
        for segment in read_only_segments(module) {
            let common = segment.start.max(area.range.start.0)..segment.end.min(area.range.end.0);
            let is_whole_code = area.executable && !area.writable && common == segment;
            if !common.is_empty() && !is_whole_code {
                ranges.push(common);
            }
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use etmdb_capture::InputOptions;
    use etmdb_history::Attribution;

    use super::*;

    #[test]
    fn a_constant_that_a_dropped_snapshot_showed_as_writable_is_not_read_from_its_file() {
        let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/samples");
        let options = InputOptions { sysroot: Some(samples.clone()), ..InputOptions::default() };
        let capture = etmdb_capture::open(&samples.join("ledger.perf.data"), &options).unwrap();
        let mut histories = Histories::new(Attribution::ByContext);
        histories.append(&capture.chunks);
        let code = histories.latest_code(histories.iter().next().unwrap().0);
        let module = &code.modules()[0];
        let address = Address(read_only_segments(module).next().unwrap().start);

        let mut evidence = Evidence { is_process: true, ..Evidence::default() };
        assert!(!Constants::new(&histories, &evidence).of_file(&code, address).is_empty());
        let (range, file) = (address..address + 4096, Some((module.image.path.clone(), 0)));
        let page = Area { range, writable: true, executable: false, shared: false, file, keep: CoreContents::All };
        evidence.earlier_areas.push(page);
        assert!(Constants::new(&histories, &evidence).of_file(&code, address).is_empty());
    }
}
