//! What led to a crash, from the trace and the core, with no debugger.
//!
//! `build` fills in the [`Report`] of `model`, and `text` prints it. Each section of a report has a file, and asks
//! `past` for instructions and values.

mod arguments;
mod backtrace;
mod build;
mod ending;
mod model;
mod past;
mod pointer;
mod recent;
mod signature;
mod text;

pub use self::model::{Report, VERSION};
