//! Listings, summaries, timelines and crash reports, for people and for scripts.

mod activations;
mod calls;
mod crash;
mod disassembly;
mod doubts;
mod instructions;
mod kernel;
mod levels;
mod packets;
mod place;
mod ranges;
mod short_name;
mod site;
mod sources;
mod summary;
mod text;
mod timeline;

pub use calls::{CallStyle, list_calls};
pub use crash::{Report, VERSION as REPORT_VERSION};
pub use disassembly::Disassembler;
pub use doubts::{doubts, wrong_builds};
pub use instructions::{InstructionStyle, list_instructions};
pub use kernel::event_fields;
pub use packets::{list_packets, visit_packets};
pub use place::Place;
pub use ranges::{list_source_ranges, list_thread_ranges};
pub use short_name::short_name;
pub use site::Site;
pub use sources::Sources;
pub use summary::Summary;
pub use text::{Causes, Json, Plain, SignalName, counted, other_writers, position_in_block};
pub use timeline::{Timeline, Window};
