//! The registers and memory of a stopped process: as they are, and as copies that outlast the stop.
//!
//! With a log of the kernel's work, a state has all private memory, since a replay will go on from it. With none, it
//! has what a core would, and the code.

mod copier;
mod current;
mod mapped_files;
mod outline;
mod process_memory;

pub use self::copier::Copier;
pub use self::current::current_state;
