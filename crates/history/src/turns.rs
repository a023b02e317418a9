//! The exact order of all threads' instructions, where one tracer saw them all.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::Entry;
use etmdb_core::ThreadId;
use etmdb_decode::Segment;

use super::index::{Origin, Slice};
use super::{Histories, History, Position};

impl Histories {
    /// Each thread's instructions in the order in which they ran. `None` unless they are in one stream of trace.
    pub fn turns(&self) -> Option<Vec<(ThreadId, Range<Position>)>> {
        let mut chunks = HashMap::new();
        for entry in &self.journal().entries {
            match entry {
                Entry::Trace(chunk) if chunk.thread.is_none() && chunk.tracers.len() <= 1 => {
                    chunks.insert(chunk.bytes.as_ptr(), chunks.len());
                }
                Entry::Trace(_) | Entry::Together(..) => return None,
                _ => {}
            }
        }
        let mut slices = Vec::new();
        for (thread, history) in self.iter() {
            let mut place = (0, 0, 0);
            for slice in &history.slices {
                // An instruction that the kernel carried out follows the one before it.
                if let Origin::Trace(segment, skip) = &slice.origin {
                    place = (*chunks.get(&segment.chunk.bytes.as_ptr())?, segment.offset(), *skip);
                }
                slices.push((place, thread, slice.first..slice.end()));
            }
        }
        slices.sort_by_key(|(place, ..)| *place);
        let mut turns: Vec<_> = slices.into_iter().map(|(_, thread, positions)| (thread, positions)).collect();
        turns.dedup_by(|(thread, next), (last, turn)| {
            if thread == last {
                turn.end = next.end;
            }
            thread == last
        });
        Some(turns)
    }
}

impl History {
    /// Whether the instruction at a position is the first that a chunk has of this thread, but not its very first.
    pub fn starts_chunk(&self, position: Position) -> bool {
        fn segment(slice: &Slice) -> Option<&Arc<Segment>> {
            if let Origin::Trace(segment, _) = &slice.origin { Some(segment) } else { None }
        }
        let index = self.slice_index(position);
        let own = self.slices.get(index).filter(|slice| slice.first == position).and_then(segment);
        own.zip(self.slices.range(..index).rev().find_map(segment))
            .is_some_and(|(own, last)| !Arc::ptr_eq(&own.chunk, &last.chunk))
    }
}
