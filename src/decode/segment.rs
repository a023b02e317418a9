//! Cuts chunks into segments, each of which can be decoded again from its checkpoint.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::flow::{Flow, Follower};
use super::frames::{Deformatter, FRAME, Streams};
use super::{Blocks, Chunk, Context, Framing, Gap, Loss, Observer, Protocol, TraceId, Tracer, etm3, etm4};
use crate::image::AddressSpace;

/// Bytes of a chunk between checkpoints. Decoding this much again takes about a millisecond.
const SEGMENT_SIZE: usize = if cfg!(test) { 64 } else { 64 << 10 };

/// The protocol's own part of a decoder.
#[derive(Clone, Debug)]
enum FrontEnd {
    Etm4(etm4::FrontEnd),
    Etm3(etm3::FrontEnd),
}

/// All the state of one source's decoder. A copy of it is a checkpoint.
#[derive(Clone, Debug)]
struct Decoder {
    front: FrontEnd,
    flow: Flow,
}

impl Decoder {
    fn new(tracer: &Tracer) -> Self {
        let (front, flow) = match tracer.protocol {
            Protocol::Etm4(config) => (FrontEnd::Etm4(etm4::FrontEnd::new(config)), config.flow(tracer.id)),
            Protocol::Etm3(config) => (FrontEnd::Etm3(etm3::FrontEnd::new(config)), config.flow(tracer.id)),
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

/// What follows a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum End {
    More,
    Barrier,
    Chunk,
}

/// One source's share of a stretch of a chunk, with the checkpoint from which to decode it.
pub struct Segment {
    pub chunk: Arc<Chunk>,
    pub source: TraceId,
    stretch: Stretch,
    decoder: Decoder,
}

#[derive(Clone)]
struct Stretch {
    bytes: Range<usize>,
    deformatter: Deformatter,
    end: End,
}

impl Segment {
    /// The context and code in force at its start.
    pub fn context(&self) -> Option<&(Context, Arc<AddressSpace>)> {
        self.decoder.flow.context()
    }

    /// Tells `observer` exactly what the first decoding told its visitor.
    pub fn decode(&self, blocks: &mut Blocks, observer: &mut impl Observer) {
        let mut streams = Streams::new();
        let mut bytes = &self.chunk.bytes[self.stretch.bytes.clone()];
        if self.chunk.framing == Framing::Frames {
            { self.stretch.deformatter }.separate(bytes, &mut streams);
            bytes = streams.of(self.source);
        }
        self.decoder.clone().decode(&self.chunk, bytes, self.stretch.end, blocks, observer);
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
    let tracers = || chunk.tracers.iter().filter(|tracer| only.is_none_or(|id| id == tracer.id));
    let mut decoders: BTreeMap<TraceId, Decoder> = BTreeMap::new();
    stretches(chunk, |stretch, bytes_of| {
        for tracer in tracers() {
            let bytes = bytes_of.source(tracer.id);
            // A source that has begun must hear of the end. One that has not begun has lost nothing that it knows of.
            if bytes.is_empty() && (stretch.end == End::More || !decoders.contains_key(&tracer.id)) {
                continue;
            }
            let decoder = decoders.entry(tracer.id).or_insert_with(|| Decoder::new(tracer));
            let (source, checkpoint) = (tracer.id, decoder.clone());
            visitor.begin_segment(Segment {
                chunk: chunk.clone(),
                source,
                stretch: stretch.clone(),
                decoder: checkpoint,
            });
            decoder.decode(chunk, bytes, stretch.end, blocks, visitor);
            visitor.end_segment()?;
        }
        if stretch.end == End::Barrier {
            decoders.clear();
        }
        ControlFlow::Continue(())
    })
}

/// Passes on one source's bytes, a stretch at a time, with whether a barrier follows them.
pub fn split_chunk(
    chunk: &Chunk,
    source: TraceId,
    mut each: impl FnMut(&[u8], bool) -> ControlFlow<()>,
) -> ControlFlow<()> {
    stretches(chunk, |stretch, bytes_of| each(bytes_of.source(source), stretch.end == End::Barrier))
}

/// How many bytes each source has in the chunk, whether or not there is a tracer for it.
pub fn sources_in(chunk: &Chunk) -> BTreeMap<TraceId, u64> {
    let mut sizes = BTreeMap::new();
    let _ = stretches(chunk, |_, bytes_of| {
        for id in (0..=u8::MAX).map(TraceId).filter(|&id| !bytes_of.source(id).is_empty()) {
            *sizes.entry(id).or_default() += bytes_of.source(id).len() as u64;
        }
        ControlFlow::Continue(())
    });
    sizes
}

enum StretchBytes<'a> {
    Separated(&'a Streams),
    Raw(TraceId, &'a [u8]),
}

impl StretchBytes<'_> {
    fn source(&self, id: TraceId) -> &[u8] {
        match *self {
            Self::Separated(streams) => streams.of(id),
            Self::Raw(source, bytes) if source == id => bytes,
            Self::Raw(..) => &[],
        }
    }
}

fn stretches(chunk: &Chunk, mut each: impl FnMut(&Stretch, StretchBytes<'_>) -> ControlFlow<()>) -> ControlFlow<()> {
    let mut streams = Streams::new();
    let mut deformatter = Deformatter::START;
    let mut start = 0;
    loop {
        let limit = chunk.bytes.len().min(start + SEGMENT_SIZE);
        let end = if limit == chunk.bytes.len() { End::Chunk } else { End::More };
        let mut stretch = Stretch { bytes: start..limit, deformatter, end };
        let bytes = &chunk.bytes[start..limit];
        start = limit;
        if let Framing::Raw(source) = chunk.framing {
            each(&stretch, StretchBytes::Raw(source, bytes))?;
        } else {
            streams.clear();
            if let Some(offset) = deformatter.separate(bytes, &mut streams) {
                stretch.bytes.end = stretch.bytes.start + offset;
                stretch.end = End::Barrier;
                start = stretch.bytes.end + FRAME;
                deformatter = Deformatter::START;
            }
            each(&stretch, StretchBytes::Separated(&streams))?;
        }
        if stretch.end == End::Chunk {
            return ControlFlow::Continue(());
        }
    }
}
