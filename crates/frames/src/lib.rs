//! The call frames at a position of a traced history.
//!
//! The trace shows which calls are active, but not where their frames are. This crate has two halves.
//!
//! **True frames.** [`CallFrames`] is the entry point, and holds only what is really known. An `outline` lists the
//! active calls. [`TrueLayouts`] gives the shape of each one's frame, from unwind tables and from the function's
//! instructions. [`Anchors`] are the real addresses of frames, found by a `walk` of a real stack. The `placer` works
//! out every address that follows from those. All that differs between architectures is behind the trait in `arch`,
//! which `aarch64` and `aarch32` implement and `dispatch` chooses between.
//!
//! **What is made up for an unwinder.** A debugger finds frames by itself, from a few registers and the slots in which
//! functions save them. [`SyntheticStack`] has registers and slots that lead it along the call stack, at plainly
//! artificial addresses where the real ones are not known. It lives in `synthetic`, with the unwinder's view of each
//! frame ([`UnwinderLayouts`]). [`Frames`] joins the two halves.
//!
//! Invariants:
//!
//! - Only `frames` imports `synthetic`, and only `synthetic` knows how a particular debugger unwinds.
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
mod frames;
mod layouts;
mod link;
mod outline;
mod placer;
mod shape;
mod synthetic;
mod walk;

pub use anchors::Anchors;
pub use call_frames::{CallFrame, CallFrames};
pub use frames::Frames;
pub use layouts::TrueLayouts;
pub use link::Link;
pub use synthetic::aarch64::ARTIFICIAL_STACK;
pub use synthetic::{SlotKind, StandIn, SyntheticStack, UnwindRequest, Unwinder, UnwinderLayouts, arm};
pub use walk::ThreadState;
