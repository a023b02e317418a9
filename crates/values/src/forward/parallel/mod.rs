//! Plans the replay of threads that ran at the same time. docs/values.md has what this assumes of the hardware.
//!
//! Each thread is cut into `pieces`, which timestamps and system calls order in part. Plain pieces run in any order
//! that those allow. The order of atomic ones decides who has a lock first, so the `planner` tries every one that is
//! possible, each in a `world` of its own. A world that disagrees with the trace dies, and those that come to the same
//! state become one.
//!
//! The `piece_runner` makes an `execution` of a piece, which lists its accesses. Those that meet another thread's with
//! nothing to order them are a race: a load then has a world for each value that it may have had. `atomics` that Arm may
//! reorder race too, and gaps have `crossings`. When only one world is left, the `window` behind it says what differed
//! on the ways there, with its `open_stores`, and one of those ways joins the `schedule`.

mod atomics;
mod crossings;
mod execution;
mod open_stores;
mod piece_runner;
mod pieces;
mod planner;
mod schedule;
mod window;
mod world;

pub use self::planner::ParallelPlanner;
