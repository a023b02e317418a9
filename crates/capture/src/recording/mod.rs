//! Recordings: one tar archive with a process's history, its code and its core. docs/recording-format.md defines them.

mod bundle;
mod destination;
mod draft;
mod manifest;
mod read;
mod write;

pub use bundle::save_bundle;
pub use destination::Destination;
pub use read::{open, recognises};
pub use write::Recording;

const MANIFEST: &str = "manifest.json";
const CORE: &str = "core";
