//! The GDB remote protocol, with reverse execution, over one small trait.
//!
//! Implement [`Target`] for a process or a recording, and give it to [`serve`] with a connection. This crate knows
//! nothing of how the past is recorded.
//!
//! The `gdbstub` crate speaks most of the protocol, through `adapter`. `wire` splits the input into packets first, so
//! that `filter` can answer those that `gdbstub` lacks.

#![deny(missing_docs)]

mod adapter;
mod filter;
mod host_io;
mod layout;
mod registers;
mod server;
pub mod signals;
mod target;
mod wire;

pub use registers::{Architecture, Register, Registers, aarch64, arm};
pub use server::{Disconnect, serve};
pub use target::{
    Action, Breakpoint, Error, Library, LibraryList, OpenFile, Result, Resume, Signal, Stop, StopReason, Target,
    Thread, ThreadId, Watch,
};
