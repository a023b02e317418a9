//! Recordings: one tar archive with a process's history, its code and its core. docs/recording-format.md defines them.

mod archive;
mod bundle;
mod code_table;
mod destination;
mod draft;
mod manifest;
mod read;
mod write;

pub use bundle::save_bundle;
pub use destination::{Destination, SaveError};
pub use read::{ManifestMistake, RecordingError, open, recognises};
pub use write::Recording;
