//! Reverse execution for GDB from Arm CoreSight ETM trace.
//!
//! Each layer uses only those before it: `image`, `decode`, `capture` and `live`, `history`, `recover`, `report`,
//! `debugger`, `cli`. docs/architecture.md says why.

mod capture;
mod cli;
mod debugger;
mod decode;
mod history;
mod image;
mod live;
mod progress;
mod recover;
mod report;

fn main() -> std::process::ExitCode {
    cli::main()
}
