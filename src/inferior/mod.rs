//! The process that is being debugged: a live one, or one that is known only from files.
//!
//! [`Inferior`] is the entry point, and holds the state that the process is in. It is the replayer's
//! [`etmdb_replay::EndState`]. Nothing here knows a debugger's protocol or wording.

#[cfg(test)]
pub mod fake;
mod false_hits;
mod final_core;
mod last_stop;
mod launcher;
mod live;
mod pending_signal;
mod planted;
mod recorded;
mod recording;
mod saving;
mod snapshotter;
mod state;
#[cfg(test)]
mod tests;

pub use last_stop::is_breakpoint;
pub use launcher::{LaunchError, Launcher, Start};
pub use live::LiveProcess;
pub use pending_signal::signal_of;
pub use planted::PlantError;
pub use recorded::RecordedProcess;
pub use recording::{history_limit, recording_of, take_entries, update_facts};
pub use saving::Saving;
pub use snapshotter::Snapshotter;
pub use state::Inferior;
