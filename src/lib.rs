//! Reverse execution for GDB from Arm CoreSight ETM trace.
//!
//! This crate is the `etmdb` command, and [`main`] is all of its interface. Scripts get at a history through the
//! command's JSON or through GDB.
//!
//! `cli` parses the command line, `gdb` answers GDB, `inferior` holds the process, and `report` makes listings.
//! The libraries that it is built on are in `crates/`. docs/architecture.md is the map.

mod cli;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gdb;
mod inferior;
mod progress;
mod report;

/// Runs the command with this process's arguments, and returns its exit code. A mistake in usage ends the process.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
