//! Numbers that are partly known, and the operations that tie them together. Nothing here knows of memory or traces.

mod bits;
mod flags;
mod graph;
mod operation;

pub use bits::{Bits, ones};
pub use flags::{Comparison, Condition};
pub use graph::{Class, Graph, Value};
pub use operation::{Function, Op};
