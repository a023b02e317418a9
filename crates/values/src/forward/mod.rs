//! The forward engine: runs the traced instructions again from a snapshot, on concrete values.
//!
//! An **epoch** is all that a process did from one snapshot to the next. A `Replay` follows the trace through it, and
//! takes the kernel's work from the journal. Instructions whose inputs are all known run as `blocks` of
//! micro-operations on plain numbers, and the hottest of those as `native` code. Any other runs on the `partial`
//! machine, which keeps what it can and notes the [`Loss`] of the rest, with its `bounds`. All come from the one set of semantics.
//!
//! A replay goes by a `plan`. That is plain unless trace was lost, for which there is the planner of `gaps`, or threads
//! ran in `parallel`, which leaves their `concurrency` and a `veil` over what it does not settle.
//!
//! Nothing is shown of an epoch before a `Check` has replayed all of it, and compared it with the trace, the log and
//! the next snapshot. The [`Engine`] keeps the checked epochs that are in use, and searches the others on all cores: for
//! accesses to memory, or with a `spy` for the calls of some functions. A [`Scratch`] runs code that the process never ran.

// Some items serve only the native code, which not every host has.
#![cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(dead_code, unused_imports))]

mod blocks;
mod bounds;
mod branch_test;
mod check;
mod checked_epoch;
mod concurrency;
mod engine;
mod epoch;
mod free_run;
mod gaps;
mod kernel;
mod loss;
mod memory;
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), path = "no_native.rs")]
mod native;
mod parallel;
mod partial;
mod plan;
mod planner;
mod process;
mod registers;
mod replay;
mod runner;
mod scratch;
mod search;
mod signal_frame;
mod spy;
mod veil;

pub use self::checked_epoch::{Place, Present};
pub use self::concurrency::Racer;
pub use self::engine::Engine;
pub use self::epoch::Sources;
pub use self::loss::{Cause, Loss};
pub use self::memory::{Byte, Source, UNTAGGED, WatchedRange};
pub use self::scratch::{Halt, Saved, Scratch};
pub use self::search::Searched;
pub use self::signal_frame::deliveries_to;

#[cfg(test)]
mod tests;
