//! A process as it runs, and the chunks of trace that it leaves.

mod areas;
mod board;
mod code;
mod cpus;
mod emulator;
mod error;
mod inherited;
pub mod link_map;
mod maps;
mod process;
mod states;

pub use board::{Board, GUARDIAN_NAME, Survey, affinity, guard, paranoid_level, set_affinity};
pub use cpus::Cpus;
pub use emulator::Emulator;
pub use error::{Error, Result};
pub use inherited::note_ignored_signals;
pub use process::{Mode, Process, Scope, TraceOptions, TraceSetup};
pub use states::{Copier, present};
