//! The synthetic stack in AArch64, where GDB unwinds from sp, x29, x30 and the slots in which functions save the last
//! two.
//!
//! `view` compares a true frame with what GDB will take it to be. `fill` makes the registers and slots from those
//! views, at the `addresses` of the artificial stack if need be. `supplement` gives GDB the tables that a file lacks.

pub(super) mod addresses;
mod fill;
pub(super) mod supplement;
pub(super) mod view;

pub use addresses::ARTIFICIAL_STACK;
