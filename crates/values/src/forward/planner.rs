//! Makes the plan of an epoch, in the way that its course calls for.

use std::sync::Arc;

use etmdb_history::{Course, Leg};

use super::epoch::{Epoch, Sources};
use super::gaps::GapPlanner;
use super::parallel::ParallelPlanner;
use super::plan::Plan;
use super::process::Checkpoint;
use super::replay::Replay;
use super::runner::Workspace;

/// The work on a plan.
#[derive(Default)]
pub enum Planner {
    #[default]
    NotBegun,
    Gaps(Box<GapPlanner>),
    Parallel(Box<ParallelPlanner>),
}

impl Planner {
    /// Does a little of the work, and returns the plan once there is no more. `first` gives the start of the epoch.
    pub fn step(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        epoch: &Arc<Epoch>,
        first: impl FnOnce() -> Checkpoint,
    ) -> Option<Plan> {
        match self {
            Self::Gaps(planner) => return planner.step(sources, workspace),
            Self::Parallel(planner) => return planner.step(sources, workspace),
            Self::NotBegun => {}
        }
        let Course { legs, is_serial } = epoch.course(sources.histories);
        if is_serial && legs.iter().all(|leg| matches!(leg, Leg::Traced(..))) {
            return Some(Plan::of_legs(epoch.span.start, &legs));
        }
        let replay = Replay::new(epoch.clone(), first());
        *self = if is_serial {
            Self::Gaps(Box::new(GapPlanner::new(replay, legs)))
        } else {
            workspace.paths.allow_threads(epoch.parts.len());
            Self::Parallel(Box::new(ParallelPlanner::new(sources, workspace, replay, &legs)))
        };
        None
    }
}
