//! The parts from which [`CallFrames`](crate::CallFrames) is built, for a front end that places frames by layouts of
//! its own.
//!
//! 1. Implement [`LayoutSource`] for each architecture. The analysers in [`aarch64`] and [`aarch32`] give the true
//!    states to start from.
//! 2. Call [`build_at`], which supplies an [`Outline`] of the innermost calls at a position.
//! 3. Turn that into [`activations`], and [`place`] them. A [`Fallback`] gives addresses to those that have none.

pub use crate::arch::{Arch, LayoutSource, Pause, Site};
pub use crate::dispatch::AnyLayouts;
pub use crate::outline::Outline;
pub use crate::outliner::build_at;
pub use crate::placer::{Activation, Fallback, Placement, activations, place};
pub use crate::shape::{LINK, Layout, Shape, Tracked};

/// The true state of an AArch64 frame at each instruction, and how it is found.
pub mod aarch64 {
    pub use crate::aarch64::analysis::{Analysis, NOP, is_padding};
    pub use crate::aarch64::layout::{DWARF_FP, DWARF_SP, pushed_by_plt};
    pub use crate::aarch64::state::{FramePointer, SP};
    pub use crate::aarch64::{AArch64, Analyser, Derivation, State, instruction_of, sigframe};
}

/// The true state of an AArch32 frame at each instruction, and how it is found.
pub mod aarch32 {
    pub use crate::aarch32::analysis::analyse;
    pub use crate::aarch32::instruction::{Instruction, LR, Operation, Reader};
    pub use crate::aarch32::layout::{Derivation, address_in_function, state_in_plt};
    pub use crate::aarch32::state::TRACKED;
    pub use crate::aarch32::{AArch32, Analyser, State, sigframe};
}
