//! Recordings: one tar archive with a process's history, its code, its core and its past values.
//! docs/recording-format.md defines them.

mod archive;
mod bundle;
mod code_table;
mod destination;
mod draft;
mod epoch;
mod manifest;
mod read;
mod redaction;
#[cfg(test)]
mod tests;
mod values;
mod write;

pub use bundle::save_bundle;
pub use destination::{Destination, SaveError};
pub use epoch::rewrite_member as rewrite_epoch;
pub use read::{ManifestMistake, RecordingError, open, recognises};
pub use redaction::DontDumpMarks;
pub use values::{CoreMemory, Shortfall};
pub use write::Recording;
