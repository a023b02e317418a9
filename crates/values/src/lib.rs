//! The values of registers and memory in the past of AArch64 code. docs/values.md has the promise and its assumptions.
//!
//! The entry point is [`Values`], which is made from the threads' histories and the [`Evidence`] that came with them.
//! A [`Probe`] asks it for single values at many positions, and [`invocations`] for those of each call of some
//! functions. A [`KernelHistory`] places the system calls and signals. A [`Scratch`] runs on from any position.
//! [`origin`] stands apart: it says where a single instruction takes its operands from.
//!
//! The threads' instructions are put on one timeline, which snapshots cut into intervals. Where the kernel's work
//! was logged, an interval is an epoch, and is replayed forward from its snapshot. What that leaves unknown, and any
//! other interval, is solved by inference, one window of instructions at a time. Each module imports only from those
//! above it:
//!
//! | Module | Job |
//! |---|---|
//! | `algebra` | Partly known numbers, and inference through the operations on them |
//! | `semantics` | What each instruction does to any `Machine`, symbolic or concrete |
//! | `path` | The timeline, and the ranges of instructions that ran |
//! | `state` | The registers and memory that are known at one moment |
//! | `evidence` | What is known besides the trace: snapshots, system calls and volatile memory |
//! | `interpreter` | Runs a window once, with the kernel's effects, and leaves a transcript |
//! | `solver` | Carries states to a window, and sweeps over its transcript until nothing more is learnt |
//! | `forward` | Replays epochs on concrete values, and checks them against the trace and the next snapshot |
//! | `query` | Answers from the replay and from solved windows, and says why a value is unknown |
//!
//! # Invariants
//!
//! - A value is exact or unknown. An instruction or system call that is not modelled forgets all that it may write.
//! - No load is tied to another access in memory that something unseen may write, and a file's bytes count only where
//!   they are constant.
//! - No value of an epoch is shown before all of the epoch has been checked.
//! - A contradiction is never shown. The window is solved again with fewer assumptions, and at last left unknown.

#![deny(missing_docs)]

mod algebra;
mod evidence;
mod forward;
mod interpreter;
mod path;
mod query;
mod semantics;
mod solver;
mod state;

pub use self::evidence::{Evidence, Snapshot, Syscalls};
pub use self::forward::{Cause, Halt, Racer, Saved, Scratch};
pub use self::path::{Invocation, Spied, may_hide_instructions};
pub use self::query::{
    Explanation, KernelEvent, KernelEventKind, KernelHistory, Location, Obstacle, Order, Probe, SearchProgress,
    Suspect, Suspects, Values, WantedEvents, Watched, invocations, origin,
};

#[cfg(test)]
mod tests;
