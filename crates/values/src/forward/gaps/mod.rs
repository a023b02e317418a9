//! Plans the way through lost trace.
//!
//! A known state needs no trace to go on. So the `finder` has a `scout` run a thread on from a gap until its `jumps` are
//! those of the trace after it. If a branch in the gap is not known, it tries every way. For threads that took turns, the
//! `planner` replays that trace from there. All must end as the next snapshot does.
//!
//! That finds the earliest place for each stretch of trace. A loop may offer later ones too, and a stretch is shown only
//! if its `placement` is the same when they are all put as late as they can be.

mod finder;
mod jumps;
mod placement;
mod planner;
mod scout;

pub use self::finder::{Search, Way, WayFinder};
pub use self::placement::unplaced_stretches;
pub use self::planner::GapPlanner;
