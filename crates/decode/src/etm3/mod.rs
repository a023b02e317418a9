//! ETMv3 instruction trace (Arm IHI 0014) and PTM's Program Flow Trace (Arm IHI 0035), which share most packets.
//!
//! ETMv3 has an atom for every instruction. PTM, like ETMv4, has one for each waypoint.

mod config;
mod front_end;
mod packet;
mod parser;

pub use config::Config;
pub(super) use front_end::FrontEnd;
pub(super) use parser::Parser;
