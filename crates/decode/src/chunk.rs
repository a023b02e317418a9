//! The decoder's input: real trace bytes, with all that is needed to read them.

use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::ThreadId;
use etmdb_image::AddressSpace;

use super::{CodeMap, Loss, Protocol, TraceId, Tracer};

/// How the bytes of a chunk are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// 16-byte formatter frames, in which several sources may be interleaved.
    Frames,
    /// The bytes of this source alone.
    Raw(TraceId),
}

/// What a sink delivered at one time. Decoding starts afresh at each chunk.
#[derive(Clone)]
pub struct Chunk {
    /// The trace.
    pub bytes: Bytes,
    /// Whether the trace is in formatter frames.
    pub framing: Framing,
    /// The sources that may be in the chunk. The bytes of any other are skipped.
    pub tracers: Arc<[Tracer]>,
    /// The code that the sources ran.
    pub code: Arc<dyn CodeMap>,
    /// The thread that ran, where the trace has no context IDs to say so.
    pub thread: Option<ThreadId>,
    /// What was lost just before the chunk. A chunk with no bytes may carry a loss alone.
    pub loss: Option<Loss>,
}

impl Chunk {
    /// Makes a chunk of the unframed trace of one source, which ran nothing but `code`. The source has the ID 1.
    pub fn raw(bytes: impl Into<Bytes>, protocol: Protocol, code: Arc<AddressSpace>) -> Self {
        let id = TraceId(1);
        let tracers = Arc::new([Tracer { id, protocol }]);
        Self { bytes: bytes.into(), framing: Framing::Raw(id), tracers, code: Arc::new(code), thread: None, loss: None }
    }
}
