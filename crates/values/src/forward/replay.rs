//! Runs a process through an epoch, by its plan.

use std::sync::Arc;

use etmdb_capture::system_calls::is_svc;
use etmdb_core::ThreadId;
use rangemap::RangeSet;

use super::epoch::{Epoch, Sources};
use super::free_run::{Blind, FreeRun, Lookout};
use super::kernel::{Diverged, Kernel};
use super::loss::{Cause, Loss};
use super::memory::{AccessLog, GapFinding, Memory, PAGE, Source, page_range};
use super::plan::{Crossing, Forgetting, Intervention, Plan};
use super::process::{Checkpoint, Thread, Threads};
use super::registers::RegisterSet;
use super::runner::{Runner, Workspace};
use crate::path::{Moment, Turn};

/// A process that is being run through one epoch.
pub struct Replay {
    pub epoch: Arc<Epoch>,
    pub moment: Moment,
    pub threads: Threads,
    pub memory: Memory,
    has_intervened: bool,
    /// The first moment at which it disagreed with the trace or the log. It follows the trace even then.
    pub divergence: Option<Moment>,
    /// What it has found of the watched memory in gaps.
    pub gap_findings: Vec<GapFinding>,
}

impl Replay {
    pub fn new(epoch: Arc<Epoch>, Checkpoint { moment, threads, memory, has_intervened }: Checkpoint) -> Self {
        let memory = Memory::new(memory);
        Self { epoch, moment, threads, memory, has_intervened, divergence: None, gap_findings: Vec::new() }
    }

    pub fn checkpoint(&mut self) -> Checkpoint {
        let Self { moment, has_intervened, .. } = *self;
        Checkpoint { moment, threads: self.threads.clone(), memory: self.memory.contents().clone(), has_intervened }
    }

    pub fn restore(&mut self, Checkpoint { moment, threads, memory, has_intervened }: Checkpoint) {
        self.moment = moment;
        self.threads = threads;
        self.memory.restore(memory);
        self.has_intervened = has_intervened;
        self.divergence = None;
    }

    /// Runs the instructions before `target`.
    pub fn run_to(&mut self, sources: Sources<'_>, workspace: &mut Workspace, plan: &Plan, target: Moment) {
        while self.moment < target {
            self.intervene(sources, workspace, plan);
            let (start, outcomes) = (self.moment, plan.outcomes_at(self.moment));
            let end = if outcomes.is_empty() { plan.next_event(start).min(target) } else { Moment(start.0 + 1) };
            let had_log = self.memory.log.is_some();
            if !outcomes.is_empty() {
                self.memory.log.get_or_insert_with(Box::<AccessLog>::default).settled = outcomes.to_vec();
            }
            for turn in plan.timeline.turns(start..end) {
                self.run_turn(sources, workspace, &turn);
            }
            if let Some(log) = &mut self.memory.log {
                log.settled.clear();
            }
            self.memory.log.take_if(|_| !had_log);
            (self.moment, self.has_intervened) = (end, false);
        }
        self.memory.keep_within_limit(target);
    }

    /// Runs one turn, with no regard for any plan.
    pub fn run_turn(&mut self, sources: Sources<'_>, workspace: &mut Workspace, turn: &Turn) {
        self.moment = turn.start;
        self.with_thread(sources, turn.thread, |runner| runner.run_turn(workspace, turn));
    }

    /// Makes the plan's interventions at this moment, unless they have been made.
    fn intervene(&mut self, sources: Sources<'_>, workspace: &mut Workspace, plan: &Plan) {
        if std::mem::replace(&mut self.has_intervened, true) {
            return;
        }
        for intervention in plan.interventions_at(self.moment) {
            match intervention {
                Intervention::Cross(crossing) => self.cross(sources, workspace, crossing),
                Intervention::Forget(forgetting) => self.forget(forgetting),
            }
        }
    }

    /// Runs a thread through a gap.
    pub fn cross(&mut self, sources: Sources<'_>, workspace: &mut Workspace, crossing: &Crossing) {
        self.cross_with(sources, workspace, crossing, &mut Blind);
    }

    /// Does the same, and has diverged if the lookout ends that early.
    pub fn cross_with(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        crossing: &Crossing,
        lookout: &mut impl Lookout,
    ) {
        let &Crossing { thread, position, instructions, .. } = crossing;
        let mut found = None;
        self.with_thread(sources, thread, |runner| {
            let earlier = runner.kernel.memory.take_findings();
            let Some(mut run) = FreeRun::new(runner, &mut workspace.blocks, position, &crossing.guide) else {
                return runner.check(Err(Diverged));
            };
            let result = run.run(instructions, lookout).map_err(|_| Diverged);
            found = run.finding;
            runner.check(result);
            runner.kernel.memory.put_findings(earlier);
        });
        self.gap_findings
            .extend(found.map(|found| GapFinding { hit: found.hit.filter(|_| crossing.is_certain), ..found }));
    }

    pub fn forget(&mut self, Forgetting { registers, memory, cause }: &Forgetting) {
        let loss = Loss { moment: self.moment, cause: *cause };
        for &(thread, register, bits) in registers {
            if let Some(thread) = self.threads.named.get_mut(&thread) {
                Arc::make_mut(thread).registers.forget(register, bits, loss);
            }
        }
        for range in memory.iter() {
            self.memory.overwrite(range.clone(), &Source::Lost(loss));
        }
    }

    /// Applies what the plan and the kernel did just before the next instruction.
    pub fn arrive(&mut self, sources: Sources<'_>, workspace: &mut Workspace, plan: &Plan) {
        self.intervene(sources, workspace, plan);
        if let Some((thread, position)) = plan.timeline.instruction(self.moment) {
            self.with_thread(sources, thread, |runner| runner.arrive_at(workspace, position));
        }
    }

    /// Applies what the plan and the kernel did after the last instruction of the epoch, and before the snapshot.
    pub fn finish(&mut self, sources: Sources<'_>, workspace: &mut Workspace, plan: &Plan) {
        self.intervene(sources, workspace, plan);
        self.settle_all(sources);
    }

    /// Does the kernel's part of that.
    pub fn settle_all(&mut self, sources: Sources<'_>) {
        for id in Vec::from_iter(self.threads.named.keys().copied()) {
            self.settle(sources, id);
        }
    }

    /// Applies what the kernel did after a thread's last instruction of the epoch, and before the snapshot.
    fn settle(&mut self, sources: Sources<'_>, id: ThreadId) {
        let epoch = self.epoch.clone();
        let Some(log) = epoch.last_log() else { return };
        let is_alive = epoch.arrival.as_ref().is_some_and(|arrival| arrival.threads.contains_key(&id));
        if !is_alive || log.calls_in_progress.contains_key(&id) {
            return;
        }
        let count = log.counts.get(&id).copied().unwrap_or(0);
        self.with_thread(sources, id, |runner| {
            runner.kernel.leave_call();
            let missing = count.saturating_sub(runner.kernel.thread.count);
            let delivered = runner.kernel.deliver(missing as usize);
            runner.check(if runner.kernel.thread.count == count { delivered } else { Err(Diverged) });
        });
    }

    /// Returns a thread whose registers are not those of the next snapshot, once all have been settled.
    pub fn disagreeing_thread(&self, sources: Sources<'_>) -> Option<ThreadId> {
        let mut threads = self.epoch.arrival.as_ref()?.threads.iter();
        let differing = threads.find(|&(id, theirs)| {
            let Some(thread) = self.threads.named.get(id) else { return false };
            let code = sources.histories.latest_code(*id);
            let is_near_svc = |next| is_svc(&code, next - 4) || is_svc(&code, next);
            !thread.agrees_with(theirs, thread.call.is_some() || thread.next.is_some_and(is_near_svc))
        });
        differing.map(|(&id, _)| id)
    }

    /// Returns the words that it has used, and that the next snapshot has otherwise.
    pub fn unseen_writes(&mut self) -> RangeSet<u64> {
        let Some(arrival) = &self.epoch.arrival else { return RangeSet::new() };
        let touched = self.memory.touched.clone();
        let contents = self.memory.contents();
        let pages = touched.into_iter().flat_map(|range| range.step_by(PAGE));
        let differences = pages.flat_map(|page| contents.differences(page_range(page), arrival));
        differences.map(|address| address & !7..(address & !7).saturating_add(8)).collect()
    }

    pub fn with_thread(&mut self, sources: Sources<'_>, id: ThreadId, work: impl FnOnce(&mut Runner<'_>)) {
        let mut thread = self.threads.named.remove(&id).unwrap_or_else(|| {
            let loss = Loss { moment: self.moment, cause: Cause::NotInSnapshot };
            let mut new = self
                .threads
                .unnamed
                .take()
                .map_or_else(|| Thread::new(id, RegisterSet::lost(loss), None), Arc::unwrap_or_clone);
            new.id = id;
            new.set_count(0, &sources.evidence.syscalls);
            Arc::new(new)
        });
        let kernel = Kernel {
            evidence: sources.evidence,
            epoch: &self.epoch,
            memory: &mut self.memory,
            thread: Arc::make_mut(&mut thread),
            others: &mut self.threads,
            moment: self.moment,
        };
        let mut runner = Runner { kernel, history: sources.histories.get(id), divergence: &mut self.divergence };
        work(&mut runner);
        self.moment = runner.kernel.moment;
        self.threads.named.insert(id, thread);
    }
}
