//! The decoder of one source: a protocol's front end, and the flow that it drives.

use std::sync::Arc;

use etmdb_image::AddressSpace;

use super::flow::{Flow, Follower};
use super::stretch::StretchEnd;
use super::{BlockCache, Chunk, Context, Gap, Loss, Observer, Protocol, Tracer, etm3, etm4};

/// The protocol's own part of a decoder.
#[derive(Clone, Debug, PartialEq)]
enum AnyFrontEnd {
    Etm4(etm4::FrontEnd),
    Etm3(etm3::FrontEnd),
}

/// All the state of one source's decoder. A copy of it is a checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Decoder {
    front: AnyFrontEnd,
    flow: Flow,
}

impl Decoder {
    pub fn new(tracer: &Tracer, chunk: &Chunk) -> Self {
        let (front, options) = match tracer.protocol {
            Protocol::Etm4(config) => (AnyFrontEnd::Etm4(etm4::FrontEnd::new(config)), config.p0_options()),
            Protocol::Etm3(config) => {
                (AnyFrontEnd::Etm3(etm3::FrontEnd::new(config, chunk.thread)), config.p0_options())
            }
        };
        Self { front, flow: Flow::new(tracer.id, options) }
    }

    /// Returns the context and the code that are in force.
    pub fn context(&self) -> Option<&(Context, Arc<AddressSpace>)> {
        self.flow.context()
    }

    /// Decodes the source's bytes of one stretch. `end` says what follows them.
    pub fn decode(
        &mut self,
        chunk: &Chunk,
        bytes: &[u8],
        end: StretchEnd,
        blocks: &mut BlockCache,
        observer: &mut impl Observer,
    ) {
        blocks.trim();
        let mut follower = Follower::new(&mut self.flow, blocks, &*chunk.code, observer);
        match &mut self.front {
            AnyFrontEnd::Etm4(front) => front.feed(bytes, &mut follower),
            AnyFrontEnd::Etm3(front) => front.feed(bytes, &mut follower),
        }
        match (end, &mut self.front) {
            (StretchEnd::More, _) | (StretchEnd::Barrier, AnyFrontEnd::Etm4(_)) => {}
            (StretchEnd::Barrier, AnyFrontEnd::Etm3(front)) => front.flush(&mut follower),
            (StretchEnd::Chunk, AnyFrontEnd::Etm4(front)) => front.finish(&mut follower),
            (StretchEnd::Chunk, AnyFrontEnd::Etm3(front)) => front.finish(&mut follower),
        }
        if end == StretchEnd::Barrier {
            follower.lose_trace(Gap::Lost(Loss::Wrapped));
        }
    }
}
