//! Chunks of trace to executed ranges.
//!
//! A chunk is cut into segments. In each, `frames` separates the sources, a protocol's front end (`etm4`, `etm3`)
//! turns one source's bytes into atoms and addresses, and `flow` follows those through the cached `blocks` of the code,
//! telling an [`Observer`] what ran. `jobs` shares the segments among threads.

mod blocks;
mod chunk;
mod contexts;
pub mod etm3;
pub mod etm4;
mod event;
mod flow;
mod frames;
mod gap;
pub mod isa;
mod jobs;
mod listing;
pub mod port;
mod reader;
mod return_stack;
mod segment;
mod stretch;

pub use blocks::{BlockId, Blocks, Tally};
pub use chunk::{Chunk, CodeMap, Framing, Loss, Protocol, TraceId, Tracer};
pub use contexts::first_contexts;
pub use event::{Context, Event, Exception, ExceptionKind, Exit, Observer, Place, Run, Security};
pub use flow::Walk;
pub use frames::{BARRIER, first_bytes};
pub use gap::Gap;
pub use jobs::{Part, Reducer, Worker, default_jobs};
pub use listing::PacketLister;
pub use segment::{Segment, Visitor, decode_chunk, sources_in, split_chunk};
