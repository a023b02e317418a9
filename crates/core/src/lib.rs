//! The vocabulary that every other crate of etmdb shares: addresses, threads, registers, signals and stops.

mod address;
mod control;
mod files;
pub mod progress;
mod registers;
pub mod remote_signals;
mod signal;
mod thread;

pub use address::{Address, parse_number};
pub use control::{Action, Breakpoint, Stop, StopReason, Watch};
pub use files::{Library, LibraryList, OpenFile};
pub use registers::{Architecture, Register, Registers, aarch64, arm};
pub use signal::Signal;
pub use thread::{Thread, ThreadId};
