//! Registers and memory at a point of history.
//!
//! GDB finds frames by itself, from a few registers and the slots in which functions save them. `frames` rebuilds those
//! from an `outline` of the call stack and the `layouts` of its functions. They get their real addresses where an `anchor`
//! ties the call stack to a real one, and plainly artificial addresses elsewhere. `aarch64` and `arm` have what differs
//! between the architectures. `values` works out the other registers, and memory.

mod aarch64;
mod anchor;
pub mod arm;
mod frames;
mod layouts;
mod longjmp;
mod outline;

pub use aarch64::ARTIFICIAL_STACK;
pub use anchor::{Anchors, Present};
pub use frames::{Frames, Link, Request, SlotKind, StandIn, Unwinder};
pub use layouts::Layouts;
