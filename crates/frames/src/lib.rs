//! The call frames at a position of a traced history.
//!
//! The trace shows which calls are active, but not where their frames are. [`CallFrames`] is the entry point, and holds
//! only what is really known.
//!
//! An `outline` lists the active calls. [`TrueLayouts`] gives the shape of each one's frame, from unwind tables and
//! from the function's instructions. [`Anchors`] are the real addresses of frames, found by a `walk` of a real stack.
//! The `placer` works out every address that follows from those. All that differs between architectures is behind the
//! trait in `arch`, which `aarch64` and `aarch32` implement and `dispatch` chooses between.
//!
//! A front end whose debugger unwinds by itself needs frames as that debugger will take them to be. It builds them from
//! the parts in [`placing`].
//!
//! Invariants:
//!
//! - Nothing here makes up a register or an address, or knows how a particular debugger unwinds.
//! - A frame's address depends only on the frames outside it and on the anchors, so it is the same at every position.
//! - The cost of a step does not grow with the depth of the stack.
//!
//! The CFA (canonical frame address) of a frame is the stack pointer at its function's entry.

#![deny(missing_docs)]

mod aarch32;
mod aarch64;
mod anchors;
mod arch;
mod call_frames;
mod dispatch;
mod layouts;
mod link;
mod outline;
mod outliner;
mod placer;
pub mod placing;
mod shape;
mod walk;

pub use anchors::Anchors;
pub use call_frames::{CallFrame, CallFrames};
pub use layouts::TrueLayouts;
pub use link::Link;
pub use walk::ThreadState;
