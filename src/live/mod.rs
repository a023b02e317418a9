//! A process as it runs, and the chunks of trace that it leaves.

mod code;
mod emulator;
mod link_map;
mod maps;
mod process;

pub use emulator::Emulator;
pub use process::{Process, TraceOptions, TraceSetup};
