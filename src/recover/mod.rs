//! Registers and memory at a point of history.
//!
//! GDB finds frames by itself, from sp, x29, x30 and the slots in which functions save the last two. `frames` rebuilds
//! those from the call stack and each function's `layout`. They get their real addresses where an `anchor` ties the call
//! stack to a real one, and plainly artificial addresses elsewhere. `arm` does the same for AArch32.
//! `values` works out the other registers, and memory.

mod anchor;
pub mod arm;
mod frames;
mod layout;
mod longjmp;
mod outline;
mod prologue;
mod supplement;
pub mod values;

pub use anchor::{Anchors, Present};
pub use frames::{ARTIFICIAL_STACK, Frames, Request};
pub use layout::Layouts;
