//! Tries a little of a trace against the code, to see whether it is being read in the right way.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    BlockCache, Chunk, CodeMap, Event, Framing, Gap, Observer, Run, SegmentObserver, Tracer, decode_chunk, etm4,
};
use crate::Protocol;

/// How many bytes are decoded from a synchronisation point.
const TRIED: usize = 512;

/// How well some trace fits the way in which it has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fit {
    /// How many instructions it gave.
    pub instructions: u64,
    /// How many of its packets were malformed or out of sequence.
    pub bad_packets: u64,
    /// How often it contradicted the code.
    pub contradictions: u64,
    /// How often it led to an address with no code.
    pub strays: u64,
}

impl Fit {
    /// Decodes a whole chunk.
    pub fn of(chunk: Chunk, blocks: &mut BlockCache) -> Self {
        let mut fit = Self::default();
        // This observer never stops the decoding.
        let _ = decode_chunk(&Arc::new(chunk), None, blocks, &mut fit);
        fit
    }

    /// Returns 0 if the packets are bad, 2 if they follow the code, and otherwise 1.
    pub fn points(&self) -> u64 {
        match self {
            Self { bad_packets: 1.., .. } => 0,
            Self { instructions: 1.., contradictions: 0, strays: 0, .. } => 2,
            _ => 1,
        }
    }
}

impl Observer for Fit {
    fn run(&mut self, run: &Run, _taken: bool) {
        self.instructions += u64::from(run.count);
    }

    fn event(&mut self, event: Event) {
        match event {
            Event::Gap { gap: Gap::BadPacket { .. } | Gap::BadSequence, .. } => self.bad_packets += 1,
            Event::Gap { gap: Gap::Contradiction { .. } | Gap::ReturnStackEmpty, .. } => self.contradictions += 1,
            Event::Gap { gap: Gap::MissingCode { .. } | Gap::UnsupportedIsa(_), .. } => self.strays += 1,
            _ => {}
        }
    }
}

impl SegmentObserver for Fit {}

/// Decodes from each synchronisation point of a stream.
pub(super) struct Trials {
    code: Arc<dyn CodeMap>,
    blocks: BlockCache,
}

impl Trials {
    pub fn new(code: Arc<dyn CodeMap>) -> Self {
        Self { code, blocks: BlockCache::default() }
    }

    /// Returns the offset of each A-sync in one source's bytes, with the [points](Fit::points) of what follows it.
    pub fn of<'a>(&'a mut self, stream: &'a [u8], tracer: Tracer) -> impl Iterator<Item = (usize, u64)> {
        let a_sync: &[u8] = match tracer.protocol {
            Protocol::Etm4(_) => &etm4::ASYNC,
            Protocol::Etm3(_) => &[0, 0, 0, 0, 0, 0x80],
        };
        let mut starts = memchr::memmem::find_iter(stream, a_sync).peekable();
        std::iter::from_fn(move || {
            let start = starts.next()?;
            let end = starts.peek().map_or(stream.len(), |&next| next).min(start + TRIED);
            let chunk = Chunk {
                bytes: Bytes::copy_from_slice(&stream[start..end]),
                framing: Framing::Raw(tracer.id),
                tracers: Arc::new([tracer]),
                code: self.code.clone(),
                thread: None,
                loss: None,
            };
            Some((start, Fit::of(chunk, &mut self.blocks).points()))
        })
    }
}
