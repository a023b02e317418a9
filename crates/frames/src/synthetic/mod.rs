//! What is made up so that a debugger's own unwinder finds the call stack that the trace shows.
//!
//! [`SyntheticStack`] is the entry point: registers and stack slots, at artificial addresses where the real ones are
//! not known. `build` makes one in any architecture, for a [`UnwindRequest`]. [`UnwinderLayouts`] has the view that GDB
//! will take of each frame, which may differ from the truth, and the unwind tables that supplement a file's own.
//!
//! This is the only part of the crate that models GDB. The true frames never import it.

pub mod aarch64;
pub mod arm;
mod build;
mod layouts;
mod longjmp;
mod request;
mod stack;

pub use layouts::UnwinderLayouts;
pub use request::{UnwindRequest, Unwinder};
pub use stack::{SlotKind, StandIn, SyntheticStack};
