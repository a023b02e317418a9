//! Reverse execution for GDB from Arm CoreSight ETM trace.
//!
//! This crate is the `etmdb` command, and [`main`] is all of its interface. Scripts get at a history through the
//! command's JSON or through GDB.
//!
//! Each layer uses only those before it: `image`, `decode`, `capture` and `live`, `history`, `recover`, `report`,
//! `debugger`, `cli`. docs/architecture.md says why.

mod capture;
mod cli;
mod debugger;
mod decode;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod history;
mod image;
mod live;
mod progress;
mod recover;
mod report;

/// Runs the command with this process's arguments, and returns its exit code. A mistake in usage ends the process.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
