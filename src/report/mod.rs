//! Listings, summaries, timelines and crash reports, for people and for scripts.

mod activations;
mod calls;
mod crash;
mod disassembly;
mod doubts;
mod instructions;
mod packets;
mod ranges;
mod sources;
mod summary;
mod text;
mod timeline;

pub use calls::{CallStyle, list_calls};
pub use crash::{Report, VERSION as REPORT_VERSION};
pub use disassembly::Disassembler;
pub use doubts::{doubts, wrong_builds};
pub use instructions::{InstructionStyle, list_instructions};
pub use packets::{list_packets, visit_packets};
pub use ranges::{list_source_ranges, list_thread_ranges};
pub use sources::Sources;
pub use summary::Summary;
pub use text::{Causes, Json, Plain, SignalName, counted};
pub use timeline::{Timeline, Window};
