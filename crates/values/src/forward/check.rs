//! Replays a whole epoch, to learn how much of the replay can be trusted.

use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::system_calls::Doubt;
use rangemap::RangeMap;

use super::epoch::{Epoch, Sources};
use super::loss::Cause;
use super::memory::{Foresight, Hindsight, WatchedRange};
use super::plan::Plan;
use super::planner::Planner;
use super::process::Checkpoint;
use super::replay::Replay;
use super::runner::Workspace;
use crate::algebra::Word;
use crate::path::Moment;
use crate::semantics::Reg;
use crate::state::PageCounter;

/// How many times an epoch is replayed, each time with more memory withheld, before it is given up.
const ROUNDS: u32 = 3;
/// How many times it is replayed with values from the next snapshot.
const FORESIGHT_ROUNDS: u32 = 4;
/// How many separate ranges may be withheld.
const MOST_WITHHELD: usize = 1 << 16;

/// What one step of a [`Check`] has come to.
pub enum Progress {
    /// It has worked on the plan.
    Planning,
    /// It has run this stretch, and will go on.
    Ran(Range<Moment>),
    /// It has learnt what to withhold or to take from the next snapshot, and starts again.
    Restarted,
    /// The replay agrees with the trace, the log and the next snapshot, as far as its plan goes.
    Passed,
    /// The replay went wrong at this moment or before, and no memory can be blamed.
    Failed(Moment),
}

/// The first four general registers before the instruction at a moment, in that instruction's thread.
pub struct Sample {
    pub moment: Moment,
    pub values: [Option<u64>; 4],
}

/// A replay of an epoch from its start to its end.
pub struct Check {
    pub replay: Replay,
    /// The epoch's plan, once there is one.
    pub plan: Option<Arc<Plan>>,
    /// The samples to take, in order. They hold once the check has passed.
    pub samples: Vec<Sample>,
    planner: Planner,
    withheld: RangeMap<u64, Cause>,
    watched: Vec<WatchedRange>,
    pages: PageCounter,
    round: u32,
    foresight_round: u32,
}

impl Check {
    pub fn new(
        sources: Sources<'_>,
        (epoch, plan): (Arc<Epoch>, Option<Arc<Plan>>),
        watched: &[WatchedRange],
        pages: &PageCounter,
    ) -> Self {
        let changed_files = sources.evidence.unstable.iter().flat_map(|unstable| unstable.changed_files.iter());
        let withheld: RangeMap<_, _> =
            changed_files.map(|range| (range.clone(), Cause::Memory(Doubt::ChangedFile))).collect();
        let first = Checkpoint::first(&epoch, sources.evidence, withheld.clone(), pages);
        let mut replay = Replay::new(epoch, first);
        replay.memory.watch(watched);
        let (planner, watched, pages) = (Planner::default(), watched.to_vec(), pages.clone());
        Self { replay, plan, samples: Vec::new(), planner, withheld, watched, pages, round: 1, foresight_round: 0 }
    }

    /// Works on the plan, or runs the next stretch, or judges the replay if there is none.
    pub fn step(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Progress {
        let replay = &mut self.replay;
        let Some(plan) = &self.plan else {
            let epoch = replay.epoch.clone();
            if let Some(plan) = self.planner.step(sources, workspace, &epoch, || replay.checkpoint()) {
                (self.plan, self.planner) = (Some(Arc::new(plan)), Planner::default());
            }
            return Progress::Planning;
        };
        if replay.moment < plan.end() {
            let stretch = replay.epoch.stretch(replay.moment);
            let end = stretch.end.min(plan.end());
            let [first, last] =
                [replay.moment, end].map(|at| self.samples.partition_point(|sample| sample.moment < at));
            for Sample { moment, values } in &mut self.samples[first..last] {
                replay.run_to(sources, workspace, plan, *moment);
                // A plan may forget registers there, or have the thread cross a gap.
                if plan.interventions_at(*moment).next().is_some() {
                    replay.arrive(sources, workspace, plan);
                }
                let thread = plan.timeline.instruction(*moment).and_then(|(id, _)| replay.threads.named.get(&id));
                *values = [0, 1, 2, 3].map(|n| thread?.registers.get(Reg::x(n)).constant());
            }
            replay.run_to(sources, workspace, plan, end);
            return Progress::Ran(stretch);
        } else if plan.failure.is_some() {
            return replay.divergence.map_or(Progress::Passed, Progress::Failed);
        }
        replay.finish(sources, workspace, plan);
        let unseen = replay.unseen_writes();
        let divergence = replay.divergence.or_else(|| replay.disagreeing_thread(sources).map(|_| replay.moment));
        if let Some(foresight) = self.next_foresight(divergence.is_none() && unseen.is_empty()) {
            return self.restart(sources, foresight);
        } else if unseen.is_empty() {
            return divergence.map_or(Progress::Passed, Progress::Failed);
        }
        self.withheld.extend(unseen.into_iter().map(|range| (range, Cause::UnseenWrite)));
        if self.round == ROUNDS || self.withheld.len() > MOST_WITHHELD {
            return Progress::Failed(divergence.unwrap_or(self.replay.moment));
        }
        self.round += 1;
        self.restart(sources, Foresight::new())
    }

    /// Returns the values to take from the next snapshot in another round, if one is needed for that. The round that has
    /// ended `agrees` with the evidence, or does not.
    fn next_foresight(&mut self, agrees: bool) -> Option<Foresight> {
        let (memory, arrival) = (&self.replay.memory, self.replay.epoch.arrival.as_ref()?);
        let (tried, Hindsight { has_wild_store, spoilt, .. }) = (&*memory.foresight, &memory.hindsight);
        let is_sound = tried.is_empty() || agrees && spoilt.is_empty();
        // The order of threads that ran in parallel was planned without these values.
        let is_serial = self.plan.as_ref().is_some_and(|plan| plan.concurrency.is_none());
        let mut next = tried.clone();
        if *has_wild_store && agrees && is_serial {
            next.extend(memory.hindsight.foresight(arrival));
        } else if !has_wild_store {
            next.retain(|(_, address), _| !spoilt.contains(address));
        }
        if next != *tried && self.foresight_round < FORESIGHT_ROUNDS {
            self.foresight_round += 1;
            return Some(next);
        } else if is_sound {
            return None;
        }
        self.foresight_round = FORESIGHT_ROUNDS;
        Some(Foresight::new())
    }

    fn restart(&mut self, sources: Sources<'_>, foresight: Foresight) -> Progress {
        let epoch = self.replay.epoch.clone();
        let first = Checkpoint::first(&epoch, sources.evidence, self.withheld.clone(), &self.pages);
        self.replay = Replay::new(epoch, first);
        self.replay.memory.watch(&self.watched);
        self.replay.memory.foresight = Arc::new(foresight);
        Progress::Restarted
    }
}
