//! ETMv4 instruction trace (Arm IHI 0064), and ETE, which extends it.

mod address;
mod config;
mod front_end;
mod packet;
mod parser;
mod speculation;

pub use config::Config;
pub(super) use front_end::FrontEnd;
use packet::Packet;
pub(super) use parser::Parser;
