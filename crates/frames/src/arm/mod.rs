//! Frames in AArch32, where GDB unwinds from sp, lr, the Thumb bit, and a frame pointer in r7 or r11.
//!
//! `state` says what one instruction does to a frame, and `analysis` follows that through a function. `layout` compares
//! the result with the view that GDB will take. `frames`, `anchor` and `supplement` do what their namesakes
//! in `aarch64` do.

mod analysis;
mod anchor;
mod frames;
mod layout;
mod state;
mod supplement;

pub use frames::{ARTIFICIAL_JUMP_BUFFER, ARTIFICIAL_STACK, PLACEHOLDER};
pub(super) use layout::Layouts;
