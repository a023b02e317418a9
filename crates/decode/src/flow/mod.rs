//! Follows atoms and addresses through the code. Every protocol's front end drives this one mechanism.
//!
//! A [`Flow`] is the state that a checkpoint keeps. A [`Follower`] borrows it, with a cache of blocks and an observer,
//! for as long as a segment is being decoded.

mod atoms;
mod follower;
mod location;
mod return_stack;
mod state;
mod walk;

pub use atoms::{AtomTable, Atoms};
pub use follower::Follower;
pub use location::{Location, TAIL_CHAIN};
pub use state::Flow;
pub use walk::{Arrival, BlockStep, Hop, Walk};
