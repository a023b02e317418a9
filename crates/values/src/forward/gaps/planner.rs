//! Finds a crossing for each gap of an epoch, with which its replay agrees with all the trace and the next snapshot.

use std::collections::BTreeMap;
use std::iter;

use etmdb_core::ThreadId;
use etmdb_history::{Leg, Position};

use super::finder::{Search, Way, WayFinder};
use super::placement::unplaced_stretches;
use crate::forward::epoch::Sources;
use crate::forward::free_run::{is_in_vdso, scratch_registers};
use crate::forward::loss::{Cause, Loss};
use crate::forward::plan::{Crossing, Forgetting, Intervention, Plan};
use crate::forward::replay::Replay;
use crate::forward::runner::Workspace;
use crate::path::{Moment, Turn};

/// About how many instructions are run before the planner can be interrupted.
const STEP: u64 = 1 << 21;
/// How many places with the registers of the next snapshot are tried for its memory too.
const MOST_VISITS: usize = 64;

/// A gap that has been crossed.
struct Crossed {
    /// The index of its leg.
    leg: usize,
    way: Way,
    /// Its search, unless its thread has since crossed another gap.
    search: Option<Search>,
}

/// Plans an epoch whose threads took turns.
pub struct GapPlanner {
    replay: Replay,
    /// The legs, each with its moment.
    legs: Vec<(Leg, Moment)>,
    /// The index of the next leg.
    next: usize,
    crossed: Vec<Crossed>,
    finder: WayFinder,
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
        Self { replay, legs, next: 0, crossed: Vec::new(), finder: WayFinder::default() }
    }

    /// Does a little of the work, and returns the plan once there is no more.
    pub fn step(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Option<Plan> {
        let (start, wasted) = (self.replay.moment, self.finder.wasted);
        while self.replay.moment.0.abs_diff(start.0) + (self.finder.wasted - wasted) < STEP {
            let goes_on = match self.legs.get(self.next).cloned() {
                Some((Leg::Lost(thread, position), _)) => {
                    let search = self.new_search(thread, position);
                    self.cross(sources, workspace, self.next, search)
                }
                Some((Leg::Traced(thread, positions), start)) => {
                    self.replay.run_turn(sources, workspace, &Turn { thread, positions, start });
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

    /// Returns the search for the gap of the next leg.
    fn new_search(&mut self, thread: ThreadId, position: Position) -> Search {
        let traced = match self.legs.get(self.next + 1) {
            Some((Leg::Traced(own, positions), _)) if *own == thread => Some(positions.clone()),
            // What the thread does after others have run may depend on them.
            _ => (position < self.replay.epoch.parts[&thread].end).then_some(position..position),
        };
        Search::new((thread, position), traced, self.replay.checkpoint())
    }

    /// Returns a thread that has not come to the next snapshot, and by how many instructions it is short, at least.
    fn stray_thread(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Option<(ThreadId, u64)> {
        let end = self.replay.checkpoint();
        let threads = self.crossed.iter().filter_map(|crossed| Some(crossed.search.as_ref()?.thread));
        let distance = |thread| {
            let mut visit = |not_before| {
                self.replay.restore(end.clone());
                let distance =
                    self.finder.run_to_snapshot(sources, workspace, &mut self.replay, (thread, not_before))?;
                Some((distance, self.replay.unseen_writes().is_empty()))
            };
            // A loop that counts in memory comes by with the same registers many times.
            let Some(first) = visit(0) else { return (thread, 1) };
            let visits = iter::successors(Some(first), |&(last, agrees)| if agrees { None } else { visit(last + 1) });
            (thread, visits.take(MOST_VISITS).find(|&(_, agrees)| agrees).unwrap_or(first).0)
        };
        threads.map(distance).find(|&(_, distance)| distance > 0)
    }

    /// Goes back to a thread's last gap, and crosses it with at least so many more instructions. Returns false if that
    /// cannot be done.
    fn try_again(&mut self, sources: Sources<'_>, workspace: &mut Workspace, thread: ThreadId, more: u64) -> bool {
        let Some(index) = self.crossed.iter().rposition(|crossed| crossed.way.crossing.thread == thread) else {
            return false;
        };
        let undone = self.crossed.split_off(index);
        self.finder.jumps_used -= undone.iter().map(|crossed| crossed.way.jumps.len()).sum::<usize>();
        let Some(Crossed { leg, way, search: Some(mut search) }) = undone.into_iter().next() else { return false };
        self.finder.refute(&mut search, &way, more, self.replay.moment);
        self.cross(sources, workspace, leg, search)
    }

    /// Takes the replay through the gap of a leg, by the first way that has not been refuted. Returns false if there is
    /// none.
    fn cross(&mut self, sources: Sources<'_>, workspace: &mut Workspace, leg: usize, search: Search) -> bool {
        let Some(way) = self.finder.find(sources, workspace, &mut self.replay, &search) else { return false };
        self.replay.restore(search.start.clone());
        self.replay.cross(sources, workspace, &way.crossing);
        self.replay.forget(&way.forgetting);
        if let Some(earlier) = self.crossed.iter_mut().rfind(|crossed| crossed.way.crossing.thread == search.thread) {
            earlier.search = None;
        }
        self.next = leg + 1;
        self.finder.jumps_used += way.jumps.len();
        self.crossed.push(Crossed { leg, way, search: Some(search) });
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
        let mut plan = self.plan();
        let mut ways = BTreeMap::from_iter(self.crossed.drain(..).map(|crossed| (crossed.leg, crossed.way)));
        for &thread in self.replay.epoch.parts.keys() {
            let Some(history) = sources.histories.get(thread) else { continue };
            let (legs, own): (Vec<usize>, Vec<_>) =
                ways.iter().filter(|(_, way)| way.crossing.thread == thread).unzip();
            for index in unplaced_stretches(&mut self.finder.numbers, &mut workspace.paths, history, &own) {
                let (before, after) = (legs[index], legs[index + 1]);
                let span = self.legs[before].1..self.legs[after].1;
                // Where it lies also decides what other threads saw, unless none ran from one of its gaps to the other.
                if self.legs[before..after].iter().any(|(leg, _)| leg.thread() != thread) {
                    plan.failure = Some(Loss { moment: span.start.min(plan.end()), cause: Cause::Unplaced });
                }
                plan.unplaced.insert(span);
                for (_, way) in ways.range_mut(before..=after) {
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
