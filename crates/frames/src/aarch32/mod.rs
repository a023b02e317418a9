//! True frames in AArch32, which hang from sp, lr, the Thumb bit, and a frame pointer in r7 or r11.
//!
//! `instruction` decodes, `state` says what one instruction does to a frame, and `analysis` follows that through a
//! function. `layout` combines the result with the unwind tables. `unwind` implements the architecture's trait.

pub mod analysis;
pub mod instruction;
pub mod layout;
pub mod sigframe;
pub mod state;
mod unwind;

pub use layout::Analyser;
pub use state::State;
pub use unwind::AArch32;
