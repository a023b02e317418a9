//! Straight-line code as micro-operations on plain 64-bit numbers.
//!
//! An instruction's semantics run once on the `expression` machine. `lowering` turns that into `micro` operations, and
//! the `cache` joins those into blocks. An instruction that meets anything unknown stops its block before it has
//! changed a register that it reads, so that the partial machine can run it from its start.

mod cache;
mod expression;
mod lowering;
mod micro;

pub use self::cache::{Block, LoweredCode};
pub use self::expression::spread_doubt;
pub use self::micro::{Ending, Kind, MicroOp, Slot};
