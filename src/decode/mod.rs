//! Chunks of trace to executed ranges.

mod chunk;
pub mod etm4;

pub use chunk::{Chunk, CodeMap, Framing, Loss, Protocol, TraceId, Tracer};
pub struct Context;
