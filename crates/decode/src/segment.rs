//! Segments, each of which can be decoded again from its checkpoint.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use etmdb_image::AddressSpace;

use super::decoder::Decoder;
use super::frames::Streams;
use super::stretch::{Span, Stretch, StretchEnd};
use super::{BlockCache, Chunk, Context, Framing, Observer, TraceId};

/// One source's share of a stretch of a chunk, with the checkpoint from which to decode it.
#[derive(Clone)]
pub struct Segment {
    /// The chunk that the segment is part of.
    pub chunk: Arc<Chunk>,
    /// The source whose bytes it holds.
    pub source: TraceId,
    stretch: Stretch,
    decoder: Decoder,
}

impl Segment {
    /// Returns where the segment starts in its chunk, in bytes.
    #[inline]
    pub fn offset(&self) -> usize {
        self.stretch.bytes.start
    }

    /// Returns the context and the code that are in force at the segment's start.
    pub fn context(&self) -> Option<&(Context, Arc<AddressSpace>)> {
        self.decoder.context()
    }

    /// Tells `observer` exactly what the first decoding told its visitor.
    pub fn decode(&self, blocks: &mut BlockCache, observer: &mut impl Observer) {
        self.advance(&mut self.decoder.clone(), blocks, observer);
    }

    /// Takes a decoder from the segment's checkpoint to its end.
    fn advance(&self, decoder: &mut Decoder, blocks: &mut BlockCache, observer: &mut impl Observer) {
        let mut streams = Streams::new();
        let mut bytes = &self.chunk.bytes[self.stretch.bytes.clone()];
        if self.chunk.framing == Framing::Frames {
            let mut deformatter = self.stretch.deformatter;
            deformatter.separate(bytes, &mut streams);
            bytes = streams.of(self.source);
        }
        decoder.decode(&self.chunk, bytes, self.stretch.end, blocks, observer);
    }

    /// Does as [`Self::advance`], and tells a visitor where the segment begins and ends. `bytes` are those of the
    /// source, if they have been separated already.
    pub(super) fn visit(
        self,
        bytes: Option<&[u8]>,
        decoder: &mut Decoder,
        blocks: &mut BlockCache,
        visitor: &mut impl SegmentObserver,
    ) -> ControlFlow<()> {
        visitor.begin_segment(self.clone());
        match bytes {
            Some(bytes) => decoder.decode(&self.chunk, bytes, self.stretch.end, blocks, visitor),
            None => self.advance(decoder, blocks, visitor),
        }
        visitor.end_segment()
    }
}

/// An observer of a whole chunk, which is also told of its segments. The segments of different sources alternate.
pub trait SegmentObserver: Observer {
    /// Receives the segment that the next runs and events belong to. It may be kept, to decode again later.
    fn begin_segment(&mut self, _segment: Segment) {}

    /// Marks the end of the segment. Returning `Break` stops the decoding.
    fn end_segment(&mut self) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

/// Decodes every source of the chunk that it has a tracer for, or only the one named. Returns `Break` if the visitor
/// stopped it.
pub fn decode_chunk(
    chunk: &Arc<Chunk>,
    only: Option<TraceId>,
    blocks: &mut BlockCache,
    visitor: &mut impl SegmentObserver,
) -> ControlFlow<()> {
    let mut decoders = Decoders::new(only);
    Span::whole(chunk).stretches(|stretch, bytes| {
        decoders.segments(chunk, stretch, &|source| bytes.has(source), |segment, decoder| {
            let bytes = bytes.source(segment.source);
            segment.visit(Some(bytes), decoder, blocks, visitor)
        })
    })
}

/// The decoders of the sources that have begun since the start of the chunk or the last barrier.
pub(super) struct Decoders {
    only: Option<TraceId>,
    begun: BTreeMap<TraceId, Decoder>,
}

impl Decoders {
    pub fn new(only: Option<TraceId>) -> Self {
        Self { only, begun: BTreeMap::new() }
    }

    /// Passes on each segment of a stretch, with the decoder that `each` must take to the end of it.
    pub fn segments(
        &mut self,
        chunk: &Arc<Chunk>,
        stretch: &Stretch,
        has_bytes: &dyn Fn(TraceId) -> bool,
        mut each: impl FnMut(Segment, &mut Decoder) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        for tracer in chunk.tracers.iter().filter(|tracer| self.only.is_none_or(|id| id == tracer.id)) {
            let source = tracer.id;
            // A source that has begun must hear of the end. One that has not begun has lost nothing that it knows of.
            if has_bytes(source) || stretch.end != StretchEnd::More && self.begun.contains_key(&source) {
                let decoder = self.begun.entry(source).or_insert_with(|| Decoder::new(tracer, chunk));
                let checkpoint = decoder.clone();
                each(Segment { chunk: chunk.clone(), source, stretch: stretch.clone(), decoder: checkpoint }, decoder)?;
            }
        }
        if stretch.end != StretchEnd::More {
            self.begun.clear();
        }
        ControlFlow::Continue(())
    }
}
