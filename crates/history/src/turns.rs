//! The exact order of all threads' instructions, where one tracer saw them all.

use std::collections::HashMap;
use std::ops::Range;

use etmdb_capture::{Entry, Journal};
use etmdb_core::ThreadId;

use super::slice::Origin;
use super::{History, Position};

/// Returns the threads' instructions in the order in which they ran, or `None` unless they are in one stream of trace.
pub(super) fn in_trace_order<'a>(
    journal: &Journal,
    histories: impl Iterator<Item = (ThreadId, &'a History)>,
) -> Option<Vec<(ThreadId, Range<Position>)>> {
    let mut chunks = HashMap::new();
    for entry in &journal.entries {
        match entry {
            Entry::Trace(chunk) if chunk.thread.is_none() && chunk.tracers.len() <= 1 => {
                chunks.insert(chunk.bytes.as_ptr(), chunks.len());
            }
            Entry::Trace(_) | Entry::Together(..) => return None,
            _ => {}
        }
    }
    let mut slices = Vec::new();
    for (thread, history) in histories {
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
    let mut turns: Vec<(ThreadId, Range<Position>)> = Vec::new();
    for (_, thread, positions) in slices {
        match turns.last_mut() {
            Some((last, turn)) if *last == thread => turn.end = positions.end,
            _ => turns.push((thread, positions)),
        }
    }
    Some(turns)
}
