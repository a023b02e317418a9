//! Accounts for every time slice of a run: each one either has its trace in an AUX area, or is a loss.
//!
//! [`AuxTracker`] is the entry point. It follows what the sinks deliver to each ring, what the rings overwrite, which
//! trace ID each CPU has, and which starts fail. A [`LossPolicy`] decides where the losses go: [`InOrder`] for one
//! thread with one ring, and [`ByTime`] for a ring on each CPU. The trait's documentation lists where they differ.

mod aux_tracker;
mod by_time;
mod delivery;
mod in_order;
mod policy;
mod tracer_starts;
mod tracers;

pub use self::aux_tracker::AuxTracker;
pub use self::by_time::ByTime;
pub use self::in_order::{InOrder, ONLY_RING, end_marker};
pub use self::policy::LossPolicy;
pub use self::tracer_starts::opens_with_async;
pub use self::tracers::Tracers;
