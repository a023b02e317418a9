//! Works out all that the evidence implies, one [`Window`] of a timeline at a time.
//!
//! The [`Solver`] carries a state to each end of a window from the snapshots on either side, keeping checkpoints on the
//! way. It interprets the window, and sweeps over the transcript in both directions until nothing more is learnt.

mod context;
mod hazards;
mod history_reader;
mod problem;
mod timeline_solver;
mod window;

pub use self::context::{Goal, SolverContext};
pub use self::history_reader::HistoryReader;
pub use self::timeline_solver::{Solver, WINDOW};
pub use self::window::Window;
