//! A process as it runs, and the chunks of trace that it leaves.
//!
//! Start with [`Board::launch`] or [`Board::attach`] on an Arm machine with CoreSight, or with [`Emulator::launch`]
//! anywhere. Each gives a [`Process`], which has three roles: [`ProcessInfo`] reads it, [`Control`] runs and changes
//! it, and [`Tracing`] records it as journal entries.
//!
//! # Invariants
//!
//! - Control is all-stop. When [`Control::wait`] returns a stop, no thread runs until the next resume.
//! - Reads of memory and code show the program's own bytes, never a breakpoint's trap.
//! - Each chunk carries the code that it ran. Code that may have changed meanwhile is marked as unknown.
//! - A process belongs to the thread that started it. Dropping it kills one that was started, and lets one that was
//!   attached to go on unharmed.

#![deny(missing_docs)]

mod areas;
mod board;
mod code;
mod cpus;
mod emulator;
mod error;
mod exited_threads;
mod file_version;
mod inherited;
mod kernel_log;
pub mod link_map;
mod maps;
mod process;
mod states;
mod trace_options;

pub use board::{
    Board, BoardError, BoardStartError, FilterProblem, GUARDIAN_NAME, Limitation, Obstacle, Survey, TraceError,
    affinity, guard, paranoid_level, set_affinity,
};
pub use cpus::{Cpus, ParseCpusError};
pub use emulator::{Emulator, EmulatorError, EmulatorStartError, QemuProblem, QemuVersion};
pub use error::{Error, Result};
pub use inherited::note_ignored_signals;
pub use process::{Control, EpochLength, Process, ProcessInfo, Tracing};
pub use states::{Copier, WriteTracker, current_state};
pub use trace_options::{Mode, Scope, TraceOptions, TraceSetup};
