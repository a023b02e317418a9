//! What led to a crash, from the trace and the core, with no debugger.
//!
//! `build` fills in the [`Report`] of `model`, and `text` prints it. Each section of a report has a file, and asks
//! `past` for instructions and values. `cause` chooses between `misuse` of the heap, a failure that the program has
//! `raise`d, a `hang`, and the trail of a bad `pointer`.

mod arguments;
mod backtrace;
mod build;
mod cause;
mod cause_text;
mod ending;
mod entries;
mod exception;
mod hang;
mod locals;
mod misuse;
mod model;
mod past;
mod pointer;
mod raise;
mod recent;
mod signature;
mod text;

pub use self::model::{Report, VERSION};
