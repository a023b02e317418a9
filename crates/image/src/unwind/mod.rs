//! Unwind tables, which say where a function keeps its caller's registers.

mod exidx;
mod row;
mod tables;

pub use row::{ArmRow, Saved, UnwindRow};
pub(super) use tables::UnwindTables;
