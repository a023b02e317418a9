//! A process as it runs, and the chunks of trace that it leaves.

mod areas;
mod board;
mod code;
mod cpus;
mod emulator;
mod error;
mod exited_threads;
mod inherited;
pub mod link_map;
mod maps;
mod process;
mod states;
mod trace_options;

pub use board::{
    Board, BoardError, BoardStartError, GUARDIAN_NAME, Obstacle, Survey, TraceError, affinity, guard, paranoid_level,
    set_affinity,
};
pub use cpus::Cpus;
pub use emulator::{Emulator, EmulatorError, EmulatorStartError, QemuProblem, QemuVersion};
pub use error::{Error, Result};
pub use inherited::note_ignored_signals;
pub use process::{Control, Process, ProcessInfo, Tracing};
pub use states::{Copier, present};
pub use trace_options::{Mode, Scope, TraceOptions, TraceSetup};
