//! The registers and memory of a stopped process: as they are, and as copies that outlast the stop.
//!
//! With a log of the kernel's work, a state has all private memory, since a replay will go on from it. With none, it
//! has what a core would, and the code.

mod backing_files;
mod copier;
mod current;
mod outline;
mod process_memory;
mod write_tracker;

pub use self::copier::Copier;
pub use self::current::current_state;
pub use self::write_tracker::WriteTracker;
