//! A process as it runs, and the chunks of trace that it leaves.

mod areas;
mod board;
mod code;
mod emulator;
pub mod link_map;
mod maps;
mod process;

pub use board::Board;
pub use emulator::Emulator;
pub use process::{Process, TraceOptions, TraceSetup};
