//! Plans the way through lost trace, for threads that took turns.
//!
//! A known state needs no trace to go on. So the `scout` runs a thread on from a gap until its `jumps` are those of the
//! trace after it, and the `planner` replays that trace from there. If a branch in the gap is not known, it tries every
//! way. All must end as the next snapshot does.
//!
//! That finds the earliest place for each stretch of trace. A loop may offer later ones too, and a stretch is shown only
//! if its `placement` is the same when they are all put as late as they can be.

mod jumps;
mod placement;
mod planner;
mod scout;

pub use self::planner::GapPlanner;
