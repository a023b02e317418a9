//! A process as it runs, and the chunks of trace that it leaves.

mod code;
mod link_map;
mod maps;
mod process;

pub use process::{Process, TraceOptions, TraceSetup};
