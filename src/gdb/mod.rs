//! The GDB front end: answers the remote protocol's requests from an inferior and a replayer.
//!
//! [`Frontend`] is the entry point. It holds a [`session::Session`], which outlasts connections, and a
//! [`client::Client`], which is dropped when GDB disconnects. The rest are types and functions that borrow those.
//!
//! | Where | What |
//! |---|---|
//! | `session/` | Every change to the process and its history |
//! | `client`, `exchange`, `profile` | What one GDB is and believes, and which of those beliefs each event touches |
//! | `motion` | A resume, from GDB's request to its stop |
//! | `lifetime` | Forks, execs, exits, and GDB's coming and going |
//! | `libraries`, `files` | The library list, and the files that GDB reads |
//! | `explain` | The wording of what a user is told at a stop |
//! | `monitor/` | The record commands, and the requests of gdb/etmdb.py |
//! | `quirks/` | One file for each habit of GDB's that would otherwise show something false |
//! | `unwinder/` | The registers, slots and unwind tables that are made up for GDB's unwinder |

mod client;
mod console;
mod error;
mod exchange;
mod explain;
mod files;
mod frontend;
mod libraries;
mod lifetime;
mod losses;
mod modules;
mod monitor;
mod motion;
mod options;
mod profile;
mod quirks;
mod session;
mod settings;
#[cfg(test)]
mod tests;
mod ticker;
mod unwinder;

pub use frontend::Frontend;
pub use monitor::{COMMANDS, describe};
pub use options::{parse_filter, parse_mode, parse_scope, parse_sink, parse_size, parse_switch};
pub use settings::SETTINGS;
