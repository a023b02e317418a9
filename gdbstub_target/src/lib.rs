//! The GDB remote protocol, with reverse execution, over one small trait.
//!
//! Implement [`Target`] for a process or a recording. This crate knows nothing of how the past is recorded.

#![deny(missing_docs)]

mod registers;
mod target;

pub use registers::{Architecture, Register, Registers, aarch64};
pub use target::{
    Action, Breakpoint, Error, Library, LibraryList, OpenFile, Result, Resume, Signal, Stop, StopReason, Target,
    Thread, ThreadId, Watch,
};
