//! Numbers that are partly known, and the operations that tie them together. Nothing here knows of memory or traces.
//!
//! [`Op`], [`Word`] and [`KnownBits`] are the vocabulary of every machine. [`Value`] and [`Graph`] are for symbolic
//! ones.

mod bits;
mod flags;
mod graph;
mod inference;
mod op;
mod value;

pub use self::bits::{KnownBits, UNTAGGED, ones};
pub use self::flags::{Comparison, Condition};
pub use self::graph::Graph;
pub use self::op::{Function, Op, Word};
pub use self::value::{Class, Value};
