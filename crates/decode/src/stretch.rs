//! Cuts a chunk into stretches at fixed places and at barriers, and separates the sources of each.

use std::cell::Cell;
use std::ops::{ControlFlow, Range};

use super::frames::{Deformatter, FRAME, Streams};
use super::{Chunk, Framing, TraceId};

const TINY_STRETCH: usize = 64;

thread_local! {
    /// The bytes of a chunk between checkpoints. Decoding the usual amount again takes about a millisecond.
    static STRETCH_SIZE: Cell<usize> = const { Cell::new(if cfg!(any(test, fuzzing)) { TINY_STRETCH } else { 64 << 10 }) };
}

/// Puts a checkpoint every few bytes in the chunks that this thread decodes from now on.
///
/// This is for the tests of other crates: even a short trace then has many segments, and is shared out among jobs.
pub fn use_tiny_segments() {
    STRETCH_SIZE.set(TINY_STRETCH);
}

/// Returns the bytes of a chunk between checkpoints.
pub(super) fn stretch_size() -> usize {
    STRETCH_SIZE.get()
}

/// What follows a stretch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StretchEnd {
    More,
    Barrier,
    Chunk,
}

/// The bytes of a chunk between two checkpoints, of all its sources.
#[derive(Clone)]
pub(super) struct Stretch {
    pub bytes: Range<usize>,
    /// The deformatter's state at the first byte.
    pub deformatter: Deformatter,
    pub end: StretchEnd,
}

/// The bytes of a stretch, by source.
pub(super) enum StretchBytes<'a> {
    Separated(&'a Streams),
    Raw(TraceId, &'a [u8]),
}

impl StretchBytes<'_> {
    pub fn source(&self, id: TraceId) -> &[u8] {
        match *self {
            Self::Separated(streams) => streams.of(id),
            Self::Raw(source, bytes) if source == id => bytes,
            Self::Raw(..) => &[],
        }
    }

    pub fn has(&self, id: TraceId) -> bool {
        !self.source(id).is_empty()
    }
}

/// Consecutive whole stretches of a chunk. The stretches are the same however the chunk is cut into spans.
pub(super) struct Span<'a> {
    chunk: &'a Chunk,
    bytes: Range<usize>,
    deformatter: Deformatter,
    stretch_size: usize,
}

impl<'a> Span<'a> {
    pub fn whole(chunk: &'a Chunk) -> Self {
        Self { chunk, bytes: 0..chunk.bytes.len(), deformatter: Deformatter::START, stretch_size: stretch_size() }
    }

    /// Cuts a chunk into at least one span. `size` is a multiple of [`stretch_size`].
    pub fn cut(chunk: &'a Chunk, size: usize) -> impl Iterator<Item = Self> {
        let from = move |start: usize, deformatter| Self {
            chunk,
            bytes: start..chunk.bytes.len().min(start.saturating_add(size)),
            deformatter,
            stretch_size: stretch_size(),
        };
        std::iter::successors(Some(from(0, Deformatter::START)), move |last| {
            let frames = if chunk.framing == Framing::Frames { &chunk.bytes[last.bytes.clone()] } else { &[] };
            (last.bytes.end < chunk.bytes.len()).then(|| from(last.bytes.end, last.deformatter.after(frames)))
        })
    }

    pub fn is_first(&self) -> bool {
        self.bytes.start == 0
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn stretches(&self, mut each: impl FnMut(&Stretch, StretchBytes<'_>) -> ControlFlow<()>) -> ControlFlow<()> {
        let (chunk, mut streams) = (self.chunk, Streams::new());
        let (mut start, mut deformatter) = (self.bytes.start, self.deformatter);
        loop {
            let limit = self.bytes.end.min((start + 1).next_multiple_of(self.stretch_size));
            let end = if limit == chunk.bytes.len() { StretchEnd::Chunk } else { StretchEnd::More };
            let mut stretch = Stretch { bytes: start..limit, deformatter, end };
            let bytes = &chunk.bytes[start..limit];
            start = limit;
            if let Framing::Raw(source) = chunk.framing {
                each(&stretch, StretchBytes::Raw(source, bytes))?;
            } else {
                streams.clear();
                if let Some(offset) = deformatter.separate(bytes, &mut streams) {
                    stretch.bytes.end = stretch.bytes.start + offset;
                    stretch.end = StretchEnd::Barrier;
                    start = stretch.bytes.end + FRAME;
                    deformatter = Deformatter::START;
                }
                each(&stretch, StretchBytes::Separated(&streams))?;
            }
            if start == self.bytes.end {
                return ControlFlow::Continue(());
            }
        }
    }
}
