//! What arrives after `monitor`: the user's record commands, and the requests of the GDB scripts.
//!
//! To add a command, add a row to [`COMMANDS`]. Its help, and both GDB scripts, are built from that.

mod answers;
mod commands;
mod data;
mod heap;
mod jumps;
mod last;
mod line;
pub mod listings;
mod paging;
pub mod questions;
pub mod save;
pub mod script;
mod status;
mod why;

pub use commands::{COMMANDS, describe};
pub use line::run_line;
