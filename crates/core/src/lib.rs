//! The vocabulary that every other crate of etmdb shares.
//!
//! - [`Address`] is a virtual address in the traced program, and [`ThreadId`] names one of its threads.
//! - [`Architecture`] says which [`Register`]s there are. In [`Registers`], any of them may be unknown.
//! - [`Breakpoint`] and [`Action`] say where and how a process runs, and [`Stop`] says why it stopped.
//! - A [`Condition`] decides from a [`ThreadState`] whether the hit of a breakpoint may be passed over.
//! - [`progress`] lets a library report long work without drawing on the terminal.
//!
//! These are plain values. The crate does no input or output, and depends on no other crate of etmdb.

#![deny(missing_docs)]

mod address;
mod condition;
mod control;
mod files;
pub mod progress;
mod registers;
pub mod remote_signals;
mod signal;
mod thread;

pub use address::{Address, parse_number};
pub use condition::{Condition, ThreadState};
pub use control::{Action, Breakpoint, CaughtCalls, Stop, StopReason, Watch};
pub use files::{Library, LibraryList, OpenFile};
pub use registers::{Architecture, Register, Registers, aarch64, arm};
pub use signal::Signal;
pub use thread::{Thread, ThreadId};
