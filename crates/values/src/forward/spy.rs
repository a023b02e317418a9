//! Gathers the arguments and results of some functions' calls throughout an epoch.

use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_history::Position;

use super::check::{Check, Progress, Sample};
use super::epoch::{Epoch, Sources};
use super::plan::Plan;
use super::runner::Workspace;
use crate::path::{Invocation, Moment, Spied, find_invocations};
use crate::state::PageCounter;

/// A check that samples the registers at each call's entry and return.
pub struct Spy {
    check: Check,
    /// The calls, once there is a plan to place them in.
    calls: Option<Vec<Invocation>>,
}

impl Spy {
    pub fn new(sources: Sources<'_>, epoch: (Arc<Epoch>, Option<Arc<Plan>>)) -> Self {
        Self { check: Check::new(sources, epoch, &[], &PageCounter::default()), calls: None }
    }

    pub fn start(&self) -> Moment {
        self.check.replay.epoch.span.start
    }

    /// Runs one stretch. After the last, returns the calls in the order in which they took effect.
    pub fn step(&mut self, sources: Sources<'_>, workspace: &mut Workspace, spied: &Spied) -> Option<Vec<Invocation>> {
        if self.calls.is_none() && self.check.plan.is_some() {
            self.find_calls(sources, workspace, spied);
        }
        let has_passed = match &self.calls {
            Some(calls) if calls.iter().all(|call| call.function.is_none()) => false,
            _ => match self.check.step(sources, workspace) {
                Progress::Planning | Progress::Ran(_) | Progress::Restarted => return None,
                Progress::Passed => true,
                Progress::Failed(_) => false,
            },
        };
        let (mut calls, plan) = (self.calls.take()?, self.check.plan.as_ref()?);
        let samples = if has_passed { &self.check.samples[..] } else { &[] };
        let sample = |thread, position| {
            let moment = trusted_moment(plan, thread, position)?;
            Some(samples[samples.binary_search_by_key(&moment, |sample| sample.moment).ok()?].values)
        };
        for call in calls.iter_mut().filter(|call| call.function.is_some()) {
            call.arguments = sample(call.thread, call.entry).unwrap_or_default();
            call.result = wanted_return(call, spied).and_then(|position| sample(call.thread, position)?[0]);
        }
        calls.sort_by_cached_key(|call| {
            let position = wanted_return(call, spied).unwrap_or(call.entry);
            plan.timeline.moment(call.thread, position).unwrap_or(Moment(u64::MAX))
        });
        Some(calls)
    }

    fn find_calls(&mut self, sources: Sources<'_>, workspace: &mut Workspace, spied: &Spied) {
        let mut calls = Vec::new();
        for (&thread, part) in &self.check.replay.epoch.parts {
            if let Some(history) = sources.histories.get(thread) {
                calls.extend(find_invocations(&mut workspace.paths, (thread, history), part.clone(), spied));
            }
        }
        let Some(plan) = &self.check.plan else { return };
        let ends =
            calls.iter().flat_map(|call| [Some(call.entry), wanted_return(call, spied)].map(|at| (call.thread, at)));
        let moments = ends.filter_map(|(thread, position)| trusted_moment(plan, thread, position?));
        self.check.samples = moments.map(|moment| Sample { moment, values: [None; 4] }).collect();
        self.check.samples.sort_by_key(|sample| sample.moment);
        self.calls = Some(calls);
    }
}

fn wanted_return(call: &Invocation, spied: &Spied) -> Option<Position> {
    if spied.wants_result(call.function?) { call.returned } else { None }
}

/// Returns the moment of an instruction of the epoch, unless the plan leaves its registers in doubt.
fn trusted_moment(plan: &Plan, thread: ThreadId, position: Position) -> Option<Moment> {
    let is_doubtful = plan.concurrency.as_ref().is_some_and(|concurrency| {
        concurrency.piece_at(thread, position).is_some_and(|piece| concurrency.doubts.contains_key(&piece))
    });
    plan.timeline.moment(thread, position).filter(|&moment| !is_doubtful && plan.loss_at(moment).is_none())
}
