//! One index for each traced thread: instruction numbers, calls and gaps, with the trace itself as the store.
//!
//! Make [`Histories`], and give it chunks of trace or the entries of a journal. Each thread then has a [`History`],
//! which a [`Cursor`] reads and searches.
//!
//! - Nothing is kept for each instruction. The `summariser` reduces each segment of trace to a `summary` that depends
//!   on no other, a `history` joins those as slices, and a cursor decodes a `window` again when it needs instructions.
//! - A [`Position`] is never reused, even after older history has been dropped.
//! - Where several CPUs traced at once, their trace is cut into `time_slices`, and each thread's are put in `order`. An
//!   order that nothing proves is a gap. A `course` has the order of all the threads between two snapshots.

#![deny(missing_docs)]

mod budget;
mod call_tree;
mod code_collector;
mod code_set;
mod contradictions;
mod course;
mod cursor;
mod functions;
mod histories;
mod history;
mod order;
mod position;
mod run_table;
mod slice;
mod snapshot_budget;
mod summariser;
mod summary;
#[cfg(test)]
mod tests;
mod time_slices;
mod timestamps;
mod turns;
mod window;

pub use budget::snapshot_limit;
pub use call_tree::{Frame, FrameId, FrameKind, Stack};
pub use course::{Course, Leg, Parts};
pub use cursor::{Cursor, Direction, Path};
pub use functions::{FunctionIndex, FunctionSegment};
pub use histories::{Attribution, Histories};
pub use history::History;
pub use position::Position;
pub use run_table::Step;
