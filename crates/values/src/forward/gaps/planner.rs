//! Finds a crossing for each gap of an epoch, with which its replay agrees with all the trace and the next snapshot.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_decode::Gap;
use etmdb_history::{History, Leg, Position};

use super::jumps::{Jump, Jumps, tally_vdso};
use super::placement::{Stretch, are_fixed};
use super::scout::{Candidate, Opening, Scout};
use crate::forward::epoch::Sources;
use crate::forward::free_run::{FreeRun, Halt, is_in_vdso, scratch_registers};
use crate::forward::loss::{Cause, Loss};
use crate::forward::plan::{Crossing, Forgetting, Guide, Intervention, Plan};
use crate::forward::process::Checkpoint;
use crate::forward::replay::Replay;
use crate::forward::runner::Workspace;
use crate::path::{Moment, Turn};

/// The most jumps in the gaps of an epoch, which are about 300 million instructions and take 256 MiB.
const MOST_JUMPS: usize = 64 << 20;
/// The most on one way through a gap, once it has met a branch that is not known.
const MOST_JUMPS_AFTER_FORK: usize = 1 << 18;
/// An overflow is over once the tracer's FIFO has drained. A way that forks and has more jumps than this is not its way.
const MOST_JUMPS_IN_OVERFLOW: usize = 1 << 14;
/// How many ways through one gap are tried.
const MOST_WAYS: usize = 256;
/// How many jumps of the trace a first candidate must match. Each that fails makes this grow.
const FIRST_OPENING: usize = 64;
/// How many instructions may be run in vain, and how many a return to a checkpoint counts for.
const MOST_WASTED: u64 = 1 << 30;
const RETURN_COST: u64 = 50_000;
/// About how many instructions are run before the planner can be interrupted.
const STEP: u64 = 1 << 21;

/// A gap, and how far the search for its crossing has come.
struct Search {
    /// The index of its leg.
    leg: usize,
    /// The process before it, unless its thread has since crossed another gap.
    start: Option<Checkpoint>,
    /// The least number of instructions that has not been refuted.
    not_before: u64,
    /// How many jumps of the trace a candidate must match.
    opening: usize,
}

/// A way through a gap.
struct Way {
    crossing: Crossing,
    jumps: Vec<Jump>,
    /// What the other ways that fit leave otherwise.
    forgetting: Forgetting,
    /// Whether it ends in a call of the vDSO in which it has guessed at a branch.
    is_guessing: bool,
}

/// Plans an epoch whose threads took turns.
pub struct GapPlanner {
    replay: Replay,
    /// The legs, each with its moment.
    legs: Vec<(Leg, Moment)>,
    /// The index of the next leg.
    next: usize,
    /// The gaps that have been crossed so far.
    crossed: Vec<(Search, Way)>,
    numbers: Jumps,
    /// The usual way of each branch of the vDSO, once that has been needed.
    vdso: Option<Arc<BTreeMap<Address, bool>>>,
    /// How many more jumps the crossings may have.
    jumps_left: usize,
    wasted: u64,
}

impl GapPlanner {
    /// Makes ready to plan these legs, with a replay that stands at their start.
    pub fn new(replay: Replay, legs: Vec<Leg>) -> Self {
        let mut moment = replay.moment;
        let with_moment = |leg: Leg| {
            let start = moment;
            if let Leg::Traced(_, positions) = &leg {
                moment.0 += positions.end - positions.start;
            }
            (leg, start)
        };
        let legs = legs.into_iter().map(with_moment).collect();
        let (crossed, numbers) = (Vec::new(), Jumps::default());
        Self { replay, legs, next: 0, crossed, numbers, vdso: None, jumps_left: MOST_JUMPS, wasted: 0 }
    }

    /// Does a little of the work, and returns the plan once there is no more.
    pub fn step(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Option<Plan> {
        let (start, wasted) = (self.replay.moment, self.wasted);
        while self.replay.moment.0.abs_diff(start.0) + (self.wasted - wasted) < STEP {
            let goes_on = match self.legs.get(self.next).cloned() {
                Some((Leg::Lost(..), _)) => {
                    let start = Some(self.replay.checkpoint());
                    self.cross(
                        sources,
                        workspace,
                        Search { leg: self.next, start, not_before: 0, opening: FIRST_OPENING },
                    )
                }
                Some((Leg::Traced(thread, _), _)) => {
                    self.follow(sources, workspace, self.next);
                    self.next += 1;
                    self.replay.divergence.is_none() || self.try_again(sources, workspace, thread, 1)
                }
                None => match self.stray_thread(sources, workspace) {
                    None => return Some(self.conclude(sources, workspace)),
                    Some((thread, short_by)) => self.try_again(sources, workspace, thread, short_by),
                },
            };
            if !goes_on {
                return Some(self.give_up());
            }
        }
        None
    }

    /// Replays a leg, if it is traced.
    fn follow(&mut self, sources: Sources<'_>, workspace: &mut Workspace, leg: usize) {
        if let Some((Leg::Traced(thread, positions), start)) = self.legs.get(leg).cloned() {
            self.replay.run_turn(sources, workspace, &Turn { thread, positions, start });
        }
    }

    /// Returns a thread that has not come to the next snapshot, and by how many instructions it is short, at least.
    fn stray_thread(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Option<(ThreadId, u64)> {
        let (end, epoch) = (self.replay.checkpoint(), self.replay.epoch.clone());
        for (&thread, part) in &epoch.parts {
            if self.crossed.iter().all(|(_, way)| way.crossing.thread != thread) {
                continue;
            }
            self.replay.restore(end.clone());
            // The earliest place in a loop is too early for a stretch that ends at the snapshot.
            let guide = Guide { vdso: self.vdso.clone().unwrap_or_default(), choices: Vec::new() };
            let (_, found, _) = self.scout(sources, workspace, (thread, part.end), None, &guide, (0, self.jumps_left));
            match found.map(|candidate| candidate.instructions) {
                Some(0) => {}
                short_by => return Some((thread, short_by.unwrap_or(1))),
            }
        }
        None
    }

    /// Goes back to a thread's last gap, and crosses it with at least so many more instructions. Returns false if that
    /// cannot be done.
    fn try_again(&mut self, sources: Sources<'_>, workspace: &mut Workspace, thread: ThreadId, more: u64) -> bool {
        let Some(index) = self.crossed.iter().rposition(|(_, way)| way.crossing.thread == thread) else { return false };
        let undone = self.crossed.split_off(index);
        self.jumps_left += undone.iter().map(|(_, way)| way.jumps.len()).sum::<usize>();
        let Some((search, way)) = undone.into_iter().next() else { return false };
        let (not_before, opening) = (way.crossing.instructions + more, search.opening.saturating_mul(16));
        self.wasted += RETURN_COST + 2 * way.crossing.instructions + (self.replay.moment.0 - self.legs[search.leg].1.0);
        self.wasted <= MOST_WASTED && self.cross(sources, workspace, Search { not_before, opening, ..search })
    }

    /// Takes the replay through a gap, by the first way that has not been refuted. Returns false if there is none.
    fn cross(&mut self, sources: Sources<'_>, workspace: &mut Workspace, search: Search) -> bool {
        let Some(way) = self.find_way(sources, workspace, &search) else { return false };
        let Some(start) = search.start.clone() else { return false };
        self.replay.restore(start);
        self.replay.cross(sources, workspace, &way.crossing);
        self.replay.forget(&way.forgetting);
        if let Some((earlier, _)) =
            self.crossed.iter_mut().rfind(|(_, other)| other.crossing.thread == way.crossing.thread)
        {
            earlier.start = None;
        }
        self.next = search.leg + 1;
        self.jumps_left = self.jumps_left.saturating_sub(way.jumps.len());
        self.crossed.push((search, way));
        true
    }

    /// Returns the next candidate for a gap. If that depends on branches that are not known, it is one of those that
    /// fit the next leg, with all forgotten that differs in another.
    fn find_way(&mut self, sources: Sources<'_>, workspace: &mut Workspace, search: &Search) -> Option<Way> {
        let (Leg::Lost(thread, position), _) = self.legs[search.leg] else { return None };
        let (history, start) = (sources.histories.get(thread)?, search.start.as_ref()?);
        if !history.gap_before(position).iter().all(hides_only_trace) {
            return None;
        }
        let is_overflow = history.gap_before(position) == [Gap::Overflow];
        let opening = self.opening(workspace, history, search);
        let mut untried = vec![(Vec::new(), search.not_before)];
        let mut chosen: Option<(Way, Checkpoint)> = None;
        for _ in 0..MOST_WAYS {
            let Some((choices, not_before)) = untried.pop() else { return chosen.map(|(way, _)| way) };
            let most_jumps = match (choices.is_empty(), is_overflow) {
                (true, _) => self.jumps_left,
                (false, true) => MOST_JUMPS_IN_OVERFLOW + opening.as_ref().map_or(0, |opening| opening.jumps.len()),
                (false, false) => MOST_JUMPS_AFTER_FORK,
            };
            let guide = Guide { vdso: self.vdso.clone().unwrap_or_default(), choices };
            self.replay.restore(start.clone());
            let (halt, found, count) =
                self.scout(sources, workspace, (thread, position), opening.as_ref(), &guide, (not_before, most_jumps));
            let Some(Candidate { instructions, jumps }) = found else {
                self.wasted += RETURN_COST + count;
                match halt {
                    _ if self.wasted > MOST_WASTED => return None,
                    Halt::Fork if self.learn_vdso(sources, workspace) => untried.push((guide.choices, not_before)),
                    Halt::Fork => {
                        let with = |is_taken| ([&guide.choices[..], &[is_taken]].concat(), not_before.max(count));
                        untried.extend([true, false].map(with));
                    }
                    Halt::Refuted => {}
                    Halt::Seen if is_overflow && !guide.choices.is_empty() => {}
                    Halt::Seen | Halt::AtSnapshot | Halt::Lost => return None,
                }
                continue;
            };
            let is_certain = guide.choices.is_empty();
            let crossing = Crossing { thread, position, instructions, guide, is_certain };
            let mut way =
                Way { crossing, jumps, forgetting: Forgetting::new(Cause::UntracedBranch), is_guessing: false };
            way.is_guessing = opening.as_ref().zip(history.space_at(position)).is_some_and(|(opening, space)| {
                self.vdso.is_some() && instructions > 0 && is_in_vdso(space, opening.pc)
            });
            if is_certain {
                return Some(way);
            }
            self.replay.restore(start.clone());
            self.replay.cross(sources, workspace, &way.crossing);
            let end = self.replay.checkpoint();
            if self.legs.get(search.leg + 1).is_some_and(|(leg, _)| leg.thread() == thread) {
                self.follow(sources, workspace, search.leg + 1);
            }
            let calls = |state: &Checkpoint| state.threads.named.get(&thread).map(|own| (own.count, own.call));
            match &mut chosen {
                _ if self.replay.divergence.is_some() => untried.push((way.crossing.guide.choices, instructions + 1)),
                Some((_, first)) if calls(first) != calls(&end) => return None,
                Some((way, first)) => way.forgetting.add(first, &end),
                None => chosen = Some((way, end)),
            }
        }
        None
    }

    /// Returns how the trace after a gap begins, unless the next snapshot comes first.
    fn opening(&mut self, workspace: &mut Workspace, history: &History, search: &Search) -> Option<Opening> {
        let thread = self.legs[search.leg].0.thread();
        let (distance, (Leg::Traced(_, positions), _)) =
            self.legs[search.leg + 1..].iter().enumerate().find(|(_, (leg, _))| leg.thread() == thread)?
        else {
            return None;
        };
        // What the thread does after others have run may depend on them.
        let jumps = match distance {
            0 => self.numbers.opening(&mut workspace.paths, history, positions.clone(), search.opening),
            _ => Vec::new(),
        };
        Some(Opening { pc: workspace.paths.pc(history, positions.start)?, jumps })
    }

    /// Runs a thread on freely, from the gap before a position. Returns why it has halted, the candidate that it has
    /// found, and how many instructions it has run. The `bounds` are on a candidate's instructions and on the jumps.
    fn scout(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        (thread, position): (ThreadId, Position),
        opening: Option<&Opening>,
        guide: &Guide,
        bounds: (u64, usize),
    ) -> (Halt, Option<Candidate>, u64) {
        let history = sources.histories.get(thread).filter(|_| position > self.replay.epoch.parts[&thread].start);
        let end = history.and_then(|history| workspace.paths.pc(history, position - 1)).map(|pc| pc + 4);
        let mut scout = Scout::new(&mut self.numbers, opening, end, bounds.0, bounds.1);
        let (mut halt, mut count) = (Halt::Lost, 0);
        self.replay.with_thread(sources, thread, |runner| {
            if let Some(mut run) = FreeRun::new(runner, &mut workspace.blocks, position, guide) {
                halt = run.run(u64::MAX, &mut scout).err().unwrap_or(Halt::Lost);
                count = run.count;
            }
        });
        (halt, scout.into_candidate(), count)
    }

    /// Learns the usual ways through the vDSO from the epoch's trace. Returns false if that has been done before.
    fn learn_vdso(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> bool {
        if self.vdso.is_some() {
            return false;
        }
        let mut votes = BTreeMap::new();
        for (thread, part) in &self.replay.epoch.parts {
            if let Some(history) = sources.histories.get(*thread) {
                tally_vdso(&mut workspace.paths, history, part.clone(), &mut votes);
            }
        }
        self.vdso = Some(Arc::new(votes.into_iter().map(|(pc, votes)| (pc, votes > 0)).collect()));
        true
    }

    fn plan(&self) -> Plan {
        Plan::of_legs(self.replay.epoch.span.start, &Vec::from_iter(self.legs.iter().map(|(leg, _)| leg.clone())))
    }

    /// Returns the plan that ends at the first gap. The crossings before a failure have no proof.
    fn give_up(&self) -> Plan {
        let first_gap = self.legs.iter().find(|(leg, _)| matches!(leg, Leg::Lost(..)));
        Plan { failure: first_gap.map(|&(_, moment)| Loss { moment, cause: Cause::LostTrace }), ..self.plan() }
    }

    /// Returns the plan, once every gap has its way.
    fn conclude(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Plan {
        let (mut plan, mut ways) = (self.plan(), BTreeMap::new());
        ways.extend(self.crossed.drain(..).map(|(search, way)| (search.leg, way)));
        for thread in Vec::from_iter(self.replay.epoch.parts.keys().copied()) {
            let Some(history) = sources.histories.get(thread) else { continue };
            for legs in self.unplaced_stretches(workspace, (thread, history), &ways) {
                let span = self.legs[legs.start].1..self.legs[legs.end].1;
                // Where it lies also decides what other threads saw, unless none ran from one of its gaps to the other.
                let around = legs.start - 1..legs.end + 1;
                if self.legs[around.clone()].iter().any(|(leg, _)| leg.thread() != thread) {
                    let gap = self.legs[..legs.start].iter().rfind(|(leg, _)| leg.thread() == thread);
                    let moment = gap.map_or(span.start, |&(_, moment)| moment).min(plan.end());
                    plan.failure = Some(Loss { moment, cause: Cause::Unplaced });
                }
                plan.unplaced.insert(span);
                for way in ways.range_mut(around).map(|(_, way)| way) {
                    way.crossing.is_certain = false;
                }
            }
        }
        for (leg, Way { crossing, forgetting, is_guessing, .. }) in ways {
            let moment = self.legs[leg].1;
            if is_guessing {
                hide_rest_of_call(sources, workspace, &crossing, &mut plan);
            }
            plan.interventions.push((moment, Intervention::Cross(crossing)));
            plan.interventions.extend((!forgetting.is_empty()).then_some((moment, Intervention::Forget(forgetting))));
        }
        plan.interventions.sort_by_key(|&(moment, _)| moment);
        plan
    }

    /// Returns the indexes of the legs from the start to the end of each of a thread's stretches that could lie
    /// elsewhere. `ways` has the way through each gap, by its leg.
    fn unplaced_stretches(
        &mut self,
        workspace: &mut Workspace,
        (thread, history): (ThreadId, &History),
        ways: &BTreeMap<usize, Way>,
    ) -> Vec<Range<usize>> {
        let own = Vec::from_iter((0..self.legs.len()).filter(|&leg| self.legs[leg].0.thread() == thread));
        let groups = Vec::from_iter(own.chunk_by(|a, b| !ways.contains_key(a) && !ways.contains_key(b)));
        let (mut path, mut stretches, mut legs) = (Vec::new(), Vec::new(), Vec::new());
        for (index, group) in groups.iter().enumerate() {
            let (first, last) = (group[0], group[group.len() - 1]);
            let (Leg::Traced(_, from), Leg::Traced(_, to)) = (&self.legs[first].0, &self.legs[last].0) else {
                path.extend(ways.get(&first).iter().flat_map(|way| &way.jumps));
                continue;
            };
            let (start, is_anchored) = (path.len(), index == 0 || index == groups.len() - 1);
            // No other stretch can move into one that cannot move itself.
            if !is_anchored {
                self.numbers.list(&mut workspace.paths, history, from.start..to.end, &mut path);
            }
            stretches.push(Stretch { jumps: start..path.len(), is_anchored });
            legs.push(first..last + 1);
        }
        legs.into_iter()
            .zip(are_fixed(&path, &stretches))
            .filter(|(_, is_fixed)| !is_fixed)
            .map(|(legs, _)| legs)
            .collect()
    }
}

/// Whether a cause of a gap leaves the code and the log whole, and the order of the thread's trace too.
fn hides_only_trace(cause: &Gap) -> bool {
    cause.loses_trace()
        || matches!(cause, Gap::StopMismatch | Gap::Discontinuity(_) | Gap::Dropped | Gap::MovedByDebugger)
}

/// Hides the rest of the call of the vDSO in which a crossing ends, and then forgets what that may leave in registers.
fn hide_rest_of_call(sources: Sources<'_>, workspace: &mut Workspace, crossing: &Crossing, plan: &mut Plan) {
    let &Crossing { thread, position: first, .. } = crossing;
    let Some(history) = sources.histories.get(thread) else { return };
    for position in (first.0..).map(Position) {
        let Some(moment) = plan.timeline.moment(thread, position) else { return };
        let Some(next) = workspace.paths.instruction(history, position) else { return };
        if !is_in_vdso(&next.space, next.address) {
            let registers = scratch_registers().map(|register| (thread, register, u64::MAX)).collect();
            let forgetting = Forgetting { registers, ..Forgetting::new(Cause::UntracedBranch) };
            return plan.interventions.push((moment, Intervention::Forget(forgetting)));
        }
        plan.unplaced.insert(moment..Moment(moment.0 + 1));
    }
}
