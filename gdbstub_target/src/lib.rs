//! The GDB remote protocol, with reverse execution, over one small trait.
//!
//! Implement [`Target`] for a process or a recording, and give it to [`serve`], or to a [`Connection`] from a
//! [`Listener`]. This crate knows nothing of how the past is recorded.
//!
//! The `gdbstub` crate speaks most of the protocol, through `adapter`. `wire` splits the input into packets first, so
//! that `filter` can answer those that `gdbstub` lacks, and `family` those about a second process.

#![deny(missing_docs, missing_debug_implementations, unnameable_types)]
#![forbid(unsafe_code)]

mod adapter;
mod family;
mod filter;
mod host_io;
mod interrupt;
mod layout;
mod listener;
mod selection;
mod server;
mod target;
mod wire;

pub use listener::{Connection, Listener};
pub use selection::Selection;
pub use server::{Disconnect, serve};
pub use target::{ClientKind, Error, Result, Resume, Target};
