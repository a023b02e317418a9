//! Frames in AArch64, where GDB unwinds from sp, x29, x30 and the slots in which functions save the last two.
//!
//! `prologue` follows a function's instructions, and `layout` compares the result with the view that GDB will take.
//! `frames` rebuilds the registers and slots from those, and `anchor` unwinds a real stack. `supplement` gives GDB the
//! tables that a file lacks.

mod anchor;
mod frames;
mod layout;
mod prologue;
mod supplement;

pub use frames::{ARTIFICIAL_JUMP_BUFFER, ARTIFICIAL_STACK};
pub(super) use layout::Layouts;
