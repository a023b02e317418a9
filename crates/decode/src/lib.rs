//! Decodes Arm CoreSight instruction trace (ETMv4, ETE, ETMv3 and PTM) into the ranges of code that ran.
//!
//! A trace says only which way each branch went, so the decoder also needs the code. It reads no files and knows
//! nothing of processes.
//!
//! # Decoding a buffer
//!
//! Put the trace, the trace unit's registers and the code in a [`Chunk`], and give that to [`decode_runs`]. It returns
//! each [`Run`] of instructions, and each [`Gap`] between them. This is `examples/decode_buffer.rs`:
//!
//! ```
#![doc = include_str!("../examples/decode_buffer.rs")]
//! ```
//!
//! # Going further
//!
//! | To | Use |
//! |---|---|
//! | Take runs as they come, with each [`Event`] between them | [`decode_chunk`], with an [`Observer`] |
//! | Decode an ETB's or ETR's buffer, with several cores in it | [`Framing::Frames`], and a [`Tracer`] for each core |
//! | Decode a capture from a TPIU | [`port::frames`] |
//! | Find frames that nothing marks, or judge a guess at the registers | [`Aligned`], [`Fit`] |
//! | Take code from ELF files, or vary it by thread or exception level | [`AddressSpace::new`], [`CodeMap`] |
//! | Decode a part again later, without what came before it | The [`Segment`]s that a [`SegmentObserver`] is given |
//! | Decode on several threads | [`ParallelDecoder`] |
//! | Count instructions without a call for each run | [`Observer::walk`] |
//! | List packets | [`split_chunk`], [`PacketLister`] |
//!
//! # Invariants
//!
//! - Decoding cannot fail, so there is no error type. Trace that is damaged, lost or at odds with the code becomes an
//!   [`Event::Gap`], whose [`Gap`] names the cause. Check [`Protocol::unsupported`] first: such trace is misread.
//! - A gap can withdraw instructions that were already reported: see [`Gap::Contradiction`] and
//!   [`Gap::TransactionFailure`].
//! - Decoding a segment again gives the same runs and events, and any number of threads gives the result of one.
//!
//! # Inside
//!
//! `stretch` cuts a chunk at fixed places, and `frames` separates the sources of each stretch. For each source, a
//! `decoder` has the protocol's front end ([`etm4`], [`etm3`]) turn bytes into atoms and addresses. `flow` follows
//! those through the cached `blocks` of the code, whose ends [`isa`] finds. `parallel` shares the work among threads.

#![deny(missing_docs)]

mod alignment;
mod blocks;
mod chunk;
mod code_map;
mod context;
mod decoder;
pub mod etm3;
pub mod etm4;
mod event;
mod first_contexts;
mod flow;
mod frames;
mod gap;
pub mod isa;
mod listing;
mod observer;
mod parallel;
pub mod port;
mod protocol;
mod reader;
mod run;
mod run_list;
mod segment;
mod sources;
mod stretch;
mod trace_id;
mod trial;

pub use alignment::{Aligned, unframed_points};
pub use blocks::{BlockCache, BlockId, Tally};
pub use chunk::{Chunk, Framing};
pub use code_map::CodeMap;
pub use context::{Context, Security};
pub use etmdb_core::{Address, ThreadId};
pub use etmdb_image::AddressSpace;
pub use event::{Event, Exception, ExceptionKind};
pub use first_contexts::first_contexts;
pub use flow::{Arrival, BlockStep, TAIL_CHAIN, Walk};
pub use frames::{BARRIER, first_bytes};
pub use gap::{Gap, Loss};
pub use isa::Exit;
pub use listing::PacketLister;
pub use observer::Observer;
pub use parallel::{Decoded, ParallelDecoder, Reducer, default_jobs};
pub use protocol::{Protocol, Tracer};
pub use run::{Place, Run};
pub use run_list::decode_runs;
pub use segment::{Segment, SegmentObserver, decode_chunk};
pub use sources::{sources_in, split_chunk};
pub use stretch::use_tiny_segments;
pub use trace_id::TraceId;
pub use trial::Fit;
