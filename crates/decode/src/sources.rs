//! Takes the bytes of each source out of a chunk, without decoding them.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use super::stretch::{Span, StretchEnd};
use super::{Chunk, TraceId};

/// Passes on one source's bytes, a stretch at a time, with whether a barrier follows them.
pub fn split_chunk(
    chunk: &Chunk,
    source: TraceId,
    mut each: impl FnMut(&[u8], bool) -> ControlFlow<()>,
) -> ControlFlow<()> {
    Span::whole(chunk).stretches(|stretch, bytes_of| each(bytes_of.source(source), stretch.end == StretchEnd::Barrier))
}

/// Returns how many bytes each source has in the chunk, whether or not there is a tracer for it.
pub fn sources_in(chunk: &Chunk) -> BTreeMap<TraceId, u64> {
    let mut sizes = BTreeMap::new();
    let _ = Span::whole(chunk).stretches(|_, bytes_of| {
        for id in (0..=u8::MAX).map(TraceId).filter(|&id| bytes_of.has(id)) {
            *sizes.entry(id).or_default() += bytes_of.source(id).len() as u64;
        }
        ControlFlow::Continue(())
    });
    sizes
}
