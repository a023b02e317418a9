//! Lists all the timestamps of some slices, by decoding their segments again. The index keeps only a few.

use std::sync::Arc;

use etmdb_decode::{BlockCache, Event, Observer, Run, Segment};

use super::Position;
use super::slice::{Origin, Slice};

/// A segment's timestamps, each with the number of instructions before it.
#[derive(Default)]
struct SegmentTimestamps {
    instructions: u64,
    found: Vec<(u64, u64)>,
}

impl Observer for SegmentTimestamps {
    fn run(&mut self, run: &Run, _taken: bool) {
        self.instructions += u64::from(run.count);
    }

    fn event(&mut self, event: Event) {
        // A tracer that has no clock reports zero.
        if let Event::Timestamp(time @ 1..) = event {
            self.found.push((self.instructions, time));
        }
    }
}

/// Returns the timestamps of these slices in trace order, each with the position just after it.
pub(super) fn list<'a>(slices: impl Iterator<Item = &'a Slice>) -> Vec<(Position, u64)> {
    let mut blocks = BlockCache::default();
    let mut all = Vec::new();
    let mut decoded: Option<&Arc<Segment>> = None;
    let mut stamps = SegmentTimestamps::default();
    for slice in slices {
        let Origin::Trace(segment, skip) = &slice.origin else { continue };
        if decoded.is_none_or(|last| !Arc::ptr_eq(last, segment)) {
            stamps = SegmentTimestamps::default();
            segment.decode(&mut blocks, &mut stamps);
            decoded = Some(segment);
        }
        // Of several timestamps at an edge of the slice, all but the nearest may be another thread's.
        let before = |offset: u64| stamps.found.partition_point(|&(at, _)| at < offset);
        let (start, end) = (*skip, skip + slice.count);
        let first = before(start + 1).saturating_sub(1).max(before(start));
        let last = (before(end) + 1).min(before(end + 1));
        all.extend(stamps.found[first..last].iter().map(|&(at, time)| (slice.first + (at - start), time)));
    }
    all
}
