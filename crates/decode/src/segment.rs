//! Segments, each of which can be decoded again from its checkpoint.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use etmdb_image::AddressSpace;

use super::flow::{Flow, Follower};
use super::frames::Streams;
use super::stretch::{End, Span, Stretch};
use super::{Blocks, Chunk, Context, Framing, Gap, Loss, Observer, Protocol, TraceId, Tracer, etm3, etm4};

/// The protocol's own part of a decoder.
#[derive(Clone, Debug, PartialEq)]
enum FrontEnd {
    Etm4(etm4::FrontEnd),
    Etm3(etm3::FrontEnd),
}

/// All the state of one source's decoder. A copy of it is a checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Decoder {
    front: FrontEnd,
    flow: Flow,
}

impl Decoder {
    fn new(tracer: &Tracer, chunk: &Chunk) -> Self {
        let (front, flow) = match tracer.protocol {
            Protocol::Etm4(config) => (FrontEnd::Etm4(etm4::FrontEnd::new(config)), config.flow(tracer.id)),
            Protocol::Etm3(config) => {
                (FrontEnd::Etm3(etm3::FrontEnd::new(config, chunk.thread)), config.flow(tracer.id))
            }
        };
        Self { front, flow }
    }

    fn decode(&mut self, chunk: &Chunk, bytes: &[u8], end: End, blocks: &mut Blocks, observer: &mut impl Observer) {
        blocks.trim();
        let mut follower = Follower::new(&mut self.flow, blocks, &*chunk.code, observer);
        match &mut self.front {
            FrontEnd::Etm4(front) => front.feed(bytes, &mut follower),
            FrontEnd::Etm3(front) => front.feed(bytes, &mut follower),
        }
        match (end, &mut self.front) {
            (End::More, _) | (End::Barrier, FrontEnd::Etm4(_)) => {}
            (End::Barrier, FrontEnd::Etm3(front)) => front.flush(&mut follower),
            (End::Chunk, FrontEnd::Etm4(front)) => front.finish(&mut follower),
            (End::Chunk, FrontEnd::Etm3(front)) => front.finish(&mut follower),
        }
        if end == End::Barrier {
            follower.lose_trace(Gap::Lost(Loss::Wrapped));
        }
    }
}

/// One source's share of a stretch of a chunk, with the checkpoint from which to decode it.
#[derive(Clone)]
pub struct Segment {
    pub chunk: Arc<Chunk>,
    pub source: TraceId,
    stretch: Stretch,
    decoder: Decoder,
}

impl Segment {
    /// Where it starts in its chunk.
    pub fn offset(&self) -> usize {
        self.stretch.bytes.start
    }

    /// The context and code in force at its start.
    pub fn context(&self) -> Option<&(Context, Arc<AddressSpace>)> {
        self.decoder.flow.context()
    }

    /// Tells `observer` exactly what the first decoding told its visitor.
    pub fn decode(&self, blocks: &mut Blocks, observer: &mut impl Observer) {
        self.advance(&mut self.decoder.clone(), blocks, observer);
    }

    /// Takes a decoder from its checkpoint to its end.
    fn advance(&self, decoder: &mut Decoder, blocks: &mut Blocks, observer: &mut impl Observer) {
        let mut streams = Streams::new();
        let mut bytes = &self.chunk.bytes[self.stretch.bytes.clone()];
        if self.chunk.framing == Framing::Frames {
            { self.stretch.deformatter }.separate(bytes, &mut streams);
            bytes = streams.of(self.source);
        }
        decoder.decode(&self.chunk, bytes, self.stretch.end, blocks, observer);
    }

    /// The same, for a visitor. `bytes` are those of the source, if they have been separated already.
    pub(super) fn visit(
        self,
        bytes: Option<&[u8]>,
        decoder: &mut Decoder,
        blocks: &mut Blocks,
        visitor: &mut impl Visitor,
    ) -> ControlFlow<()> {
        visitor.begin_segment(self.clone());
        match bytes {
            Some(bytes) => decoder.decode(&self.chunk, bytes, self.stretch.end, blocks, visitor),
            None => self.advance(decoder, blocks, visitor),
        }
        visitor.end_segment()
    }
}

/// An observer of a whole chunk. The segments of its sources alternate.
pub trait Visitor: Observer {
    fn begin_segment(&mut self, segment: Segment);

    /// May stop the decoding.
    fn end_segment(&mut self) -> ControlFlow<()>;
}

/// Decodes every source of the chunk that it has a tracer for, or only the one named.
pub fn decode_chunk(
    chunk: &Arc<Chunk>,
    only: Option<TraceId>,
    blocks: &mut Blocks,
    visitor: &mut impl Visitor,
) -> ControlFlow<()> {
    let mut decoders = Decoders::new(only);
    Span::whole(chunk).stretches(|stretch, bytes| {
        decoders.segments(chunk, stretch, &|source| bytes.has(source), |segment, decoder| {
            let bytes = bytes.source(segment.source);
            segment.visit(Some(bytes), decoder, blocks, visitor)
        })
    })
}

/// Those of the sources that have begun since the start of the chunk or the last barrier.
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
            if has_bytes(source) || stretch.end != End::More && self.begun.contains_key(&source) {
                let decoder = self.begun.entry(source).or_insert_with(|| Decoder::new(tracer, chunk));
                let checkpoint = decoder.clone();
                each(Segment { chunk: chunk.clone(), source, stretch: stretch.clone(), decoder: checkpoint }, decoder)?;
            }
        }
        if stretch.end != End::More {
            self.begun.clear();
        }
        ControlFlow::Continue(())
    }
}

/// Passes on one source's bytes, a stretch at a time, with whether a barrier follows them.
pub fn split_chunk(
    chunk: &Chunk,
    source: TraceId,
    mut each: impl FnMut(&[u8], bool) -> ControlFlow<()>,
) -> ControlFlow<()> {
    Span::whole(chunk).stretches(|stretch, bytes_of| each(bytes_of.source(source), stretch.end == End::Barrier))
}

/// How many bytes each source has in the chunk, whether or not there is a tracer for it.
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
