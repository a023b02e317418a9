//! A process as it runs, and the chunks of trace that it leaves.

mod process;

pub use process::{Process, TraceOptions, TraceSetup};
