//! Finds what must be stored of a snapshot's memory.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_image::{Area, CoreContents, Image};
use rangemap::{RangeMap, RangeSet};

use super::blocks::BlockWriter;
use super::index::{Contents, Span};
use crate::recording::code_table::FIRST_IMAGE;
use crate::state::ProcessState;
use crate::system_calls::Call;

pub const PAGE: usize = 4096;
/// A larger area that a core leaves out, and that has no file, is only a reservation. It is not read.
const LARGEST_EXCLUDED: u64 = 1 << 30;

/// What a snapshot is stored as the differences from.
pub enum Newer<'a> {
    /// The next snapshot.
    Snapshot(&'a ProcessState),
    /// The core, which has the same bytes at these addresses.
    Core(&'a RangeSet<u64>),
}

/// Adds to `equal` the pages at which `state` has these bytes, which start at `address`.
pub fn equal_pages(state: &ProcessState, address: Address, bytes: &[u8], equal: &mut RangeSet<u64>) {
    let mut own = [0; PAGE];
    let (mut start, mut end) = (address.0, address.0);
    for page in bytes.chunks(PAGE) {
        let own = &mut own[..page.len()];
        let is_equal = read(state, end, own) == page.len() && own == page;
        if !is_equal && start < end {
            equal.insert(start..end);
        }
        end += page.len() as u64;
        if !is_equal {
            start = end;
        }
    }
    if start < end {
        equal.insert(start..end);
    }
}

/// Returns a snapshot's extents, and writes the bytes of those that are stored.
pub fn extents(
    state: &ProcessState,
    newer: &Newer<'_>,
    images: &[Arc<Image>],
    data: &mut BlockWriter<'_>,
) -> io::Result<Vec<(Span, Contents)>> {
    let (unchanged, next) = match *newer {
        Newer::Snapshot(next) => (&unchanged(state, next), Some((next, covered(next)))),
        Newer::Core(equal) => (equal, None),
    };
    let mut list = ExtentList { next, data, extents: Vec::new() };
    for area in &state.areas {
        let range = addresses(area);
        let image = area.file.as_ref().and_then(|(path, _)| images.iter().rposition(|image| image.path == *path));
        let largest = if area.file.is_some() { Call::LARGEST_FILE_COPY } else { LARGEST_EXCLUDED };
        if area.keep == CoreContents::Zero {
            let contents = if read(state, range.start, &mut [0]) == 1 { Contents::Zero } else { Contents::Unknown };
            list.push(range, contents);
        } else if area.keep != CoreContents::All && image.is_none() && range.end - range.start > largest {
            list.push(range, Contents::Unknown);
        } else if !range.is_empty() {
            let file = image.map(|index| (FIRST_IMAGE + index, &images[index].bytes[..]));
            for part in unchanged.gaps(&range) {
                list.compare(state, area, file, part)?;
            }
        }
    }
    Ok(list.extents)
}

fn addresses(area: &Area) -> Range<u64> {
    area.range.start.0..area.range.end.0
}

fn covered(state: &ProcessState) -> RangeSet<u64> {
    state.areas.iter().map(addresses).filter(|range| !range.is_empty()).collect()
}

/// Returns the addresses that need no comparing: `next` says that they have not changed, and knows them as well.
fn unchanged(state: &ProcessState, next: &ProcessState) -> RangeSet<u64> {
    let Some(changed) = &next.changed else { return RangeSet::new() };
    let areas = |state: &ProcessState| -> RangeMap<u64, _> {
        // Without a log, a snapshot takes the other areas from the code, and does not list changes to that.
        let listed = state.areas.iter().filter(|area| area.keep == CoreContents::All || state.log.is_some());
        let kinds = listed.map(|area| (addresses(area), (area.keep, area.shared)));
        kinds.filter(|(range, _)| !range.is_empty()).collect()
    };
    let (mut unchanged, later) = (RangeSet::new(), areas(next));
    for (range, kind) in areas(state) {
        for (other, _) in later.overlapping(&range).filter(|(_, other_kind)| **other_kind == kind) {
            unchanged.extend(changed.gaps(&(range.start.max(other.start)..range.end.min(other.end))));
        }
    }
    unchanged
}

/// Fills as much of `buffer` as is known. A reader may stop short where its source of bytes changes.
fn read(state: &ProcessState, address: u64, buffer: &mut [u8]) -> usize {
    let mut done = 0;
    while done < buffer.len() {
        match (state.read)(Address(address + done as u64), &mut buffer[done..]) {
            0 => break,
            length => done += length,
        }
    }
    done
}

/// The extents of one snapshot, as they are found in address order.
struct ExtentList<'a, 'b> {
    /// The next snapshot, and the addresses of its areas.
    next: Option<(&'a ProcessState, RangeSet<u64>)>,
    data: &'a mut BlockWriter<'b>,
    extents: Vec<(Span, Contents)>,
}

impl ExtentList<'_, '_> {
    /// Adds what differs from the next snapshot in a part of an area. `file` is the area's, if the recording has it.
    fn compare(
        &mut self,
        state: &ProcessState,
        area: &Area,
        file: Option<(usize, &[u8])>,
        mut part: Range<u64>,
    ) -> io::Result<()> {
        let (mut own, mut other) = ([0; PAGE], [0; PAGE]);
        while !part.is_empty() {
            let size = (part.end - part.start).min(PAGE as u64 - part.start % PAGE as u64);
            let page = part.start..part.start + size;
            let length = read(state, page.start, &mut own[..size as usize]);
            let (bytes, known) = (&own[..length], page.start..page.start + length as u64);
            let is_in_next = self.next.as_ref().is_some_and(|(next, covered)| {
                covered.get(&page.start).is_some_and(|range| range.end >= page.end)
                    && read(next, page.start, &mut other[..length]) == length
                    && other[..length] == *bytes
            });
            if !is_in_next {
                let contents = contents(bytes, area, page.start, file);
                if contents == Contents::Stored {
                    self.data.push(bytes)?;
                }
                self.push(known.clone(), contents);
            }
            // What a core leaves out is known up to some point, such as the end of its file, and may be vast.
            part.start = if length == 0 && area.keep != CoreContents::All { part.end } else { page.end };
            self.push(known.end..part.start, Contents::Unknown);
        }
        Ok(())
    }

    fn push(&mut self, range: Range<u64>, contents: Contents) {
        if range.is_empty() {
            return;
        }
        if let Some((span, last)) = self.extents.last_mut() {
            let continuation = match *last {
                Contents::File { file, offset } => Contents::File { file, offset: offset + span.length },
                other => other,
            };
            if span.start + span.length == range.start && continuation == contents {
                span.length += range.end - range.start;
                return;
            }
        }
        self.extents.push((Span::of(&range), contents));
    }
}

/// Returns the cheapest way to save the bytes at `address` in `area`.
fn contents(bytes: &[u8], area: &Area, address: u64, file: Option<(usize, &[u8])>) -> Contents {
    let in_file = || {
        let (file, whole) = file?;
        let offset = area.file.as_ref()?.1.checked_add(address - area.range.start.0)?;
        whole.get(usize::try_from(offset).ok()?..)?.starts_with(bytes).then_some(Contents::File { file, offset })
    };
    in_file().unwrap_or(if *bytes == [0; PAGE][..bytes.len()] { Contents::Zero } else { Contents::Stored })
}
