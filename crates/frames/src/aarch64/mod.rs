//! True frames in AArch64, which hang from sp, x29, x30 and the slots in which functions save the last two.
//!
//! `state` says what one instruction does to a frame, and `analysis` follows that through a function. `layout` combines
//! the result with the unwind tables. `unwind` implements the architecture's trait.

pub mod analysis;
pub mod layout;
pub mod sigframe;
pub mod state;
mod unwind;

pub use layout::{Analyser, Derivation, instruction_of};
pub use state::State;
pub use unwind::AArch64;
