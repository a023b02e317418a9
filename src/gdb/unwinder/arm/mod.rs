//! The synthetic stack in 32-bit Arm, where GDB unwinds from sp, lr, the Thumb bit, and a frame pointer in r7 or r11.
//!
//! `scan` predicts what GDB makes of a function's instructions, and `view` compares that with the true frame. `fill`
//! makes the registers and slots from those views, at the `addresses` of the artificial stack if need be. `supplement`
//! gives GDB the rows that a file's tables lack.

pub(super) mod addresses;
mod fill;
mod scan;
pub(super) mod supplement;
pub(super) mod view;

pub use addresses::{ARTIFICIAL_STACK, PLACEHOLDER};
