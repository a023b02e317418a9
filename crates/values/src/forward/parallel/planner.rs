//! Searches the orders of an epoch's threads for those that agree with the trace.

use std::collections::BTreeMap;

use etmdb_history::Leg;
use rangemap::RangeSet;

use super::crossings::first_unplaced;
use super::piece_runner::{PieceRunner, Setback};
use super::pieces;
use super::schedule::{self, Step};
use super::window::{Node, Window};
use super::world::{Options, World};
use crate::forward::concurrency::{Piece, PieceKind};
use crate::forward::epoch::Sources;
use crate::forward::loss::Cause;
use crate::forward::memory::{PAGE, Picks};
use crate::forward::plan::{Forgetting, Plan};
use crate::forward::process::Checkpoint;
use crate::forward::replay::Replay;
use crate::forward::runner::Workspace;

/// How many different worlds may have come equally far. Any more become one, in which what differs is unknown.
const MOST_RIVALS: usize = 24;
/// The size of a window from which they always do, and that at which the search is given up.
const LONG_WINDOW: usize = 50_000;
const LONGEST_WINDOW: usize = 80_000;
/// How many times over the pieces may be run, and how many more may be.
const MOST_REPEATS: u64 = 64;
const SPARE_RUNS: u64 = 1 << 18;
/// Worlds that run only plain pieces are compared after so many.
const PLAIN_STRIDE: u64 = 64;
/// How many pieces lie between two places to go back to for a race, and how many of those are kept.
const RETURN_STRIDE: u64 = 32;
const MOST_RETURNS: usize = 32;
/// About how many pieces, or instructions of a lone thread, are run before the planner can be interrupted.
const STEP: u64 = 1 << 13;
const LONE_STEP: u64 = 1 << 21;

/// The worlds, by how many pieces they have run and by which.
type Worlds = BTreeMap<(u64, Vec<u32>), Vec<World>>;

/// The search as it once stood.
#[derive(Clone)]
struct Return {
    /// How many pieces the world that was furthest behind had run.
    level: u64,
    worlds: Worlds,
    window: Window,
    reached: Vec<u32>,
    /// How many steps had been settled.
    steps: usize,
}

/// Plans an epoch whose threads did not take turns.
pub struct ParallelPlanner {
    runner: PieceRunner,
    worlds: Worlds,
    /// How many of each thread's pieces any world has run, even one that has died.
    reached: Vec<u32>,
    window: Window,
    steps: Vec<Step>,
    /// The places to go back to, oldest first. No piece before the first can race with one after it.
    returns: Vec<Return>,
    /// How many steps had been settled before any world came to a gap. The rest hold only if the whole epoch does.
    steps_before_gaps: usize,
    /// How many pieces may be run.
    most_runs: u64,
}

impl ParallelPlanner {
    /// Makes ready to plan these legs, with a replay that stands at their start.
    pub fn new(sources: Sources<'_>, workspace: &mut Workspace, replay: Replay, legs: &[Leg]) -> Self {
        let threads = pieces::cut(sources, &mut workspace.paths, &replay.epoch, legs);
        let pieces: u64 = threads.iter().map(|(_, pieces)| pieces.len() as u64).sum();
        let world = World::new(threads.len());
        Self {
            runner: PieceRunner::new(replay, threads),
            reached: world.next.clone(),
            worlds: [((0, world.next.clone()), vec![world])].into(),
            window: Window::default(),
            steps: Vec::new(),
            returns: Vec::new(),
            steps_before_gaps: 0,
            most_runs: MOST_REPEATS * pieces + SPARE_RUNS,
        }
    }

    /// Does a little of the work, and returns the plan once there is no more.
    pub fn step(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Option<Plan> {
        let limit = self.runner.runs + STEP;
        while self.runner.runs < limit {
            let outcome = self.advance(sources, workspace);
            if !self.runner.has_met_gap {
                self.steps_before_gaps = self.steps.len();
            }
            let cause = match outcome {
                Ok(false) => continue,
                Ok(true) => {
                    let unplaced = first_unplaced(sources, workspace, &mut self.runner.finder, &self.steps);
                    return Some(self.plan(unplaced.map(|steps| (steps, Cause::Unplaced))));
                }
                Err(Setback::Race(firsts)) => {
                    self.go_back(&firsts);
                    continue;
                }
                Err(Setback::Failure) if self.runner.has_met_gap => Cause::LostTrace,
                Err(Setback::Failure) => Cause::NoOrder,
            };
            return Some(self.plan(Some((self.steps_before_gaps, cause))));
        }
        None
    }

    /// Returns the plan. With a `failure`, only so many steps hold, for that cause.
    fn plan(&mut self, failure: Option<(usize, Cause)>) -> Plan {
        let (threads, mut steps) = (std::mem::take(&mut self.runner.threads), std::mem::take(&mut self.steps));
        if let Some((count, _)) = failure {
            steps.truncate(steps[..count].iter().rposition(|step| matches!(step, Step::Quiet)).unwrap_or(0));
        }
        schedule::plan(&self.runner.replay.epoch, threads, steps, failure.map(|(_, cause)| cause))
    }

    /// Takes the worlds that are furthest behind to their next choice. Returns whether they were at the end.
    fn advance(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Result<bool, Setback> {
        let is_spent = self.runner.runs > self.most_runs || self.window.size > LONGEST_WINDOW;
        let (_, mut group) = self.worlds.pop_first().filter(|_| !is_spent).ok_or(Setback::Failure)?;
        let options = group[0].options(&self.runner.threads);
        let is_finished = matches!(options, Options::Finished);
        if is_finished && (group.len() > 1 || self.runner.has_met_gap) {
            group = self.agreeing_with_snapshot(sources, group)?;
        }
        let mut group = self.merge(group, is_finished);
        let is_single = self.worlds.is_empty() && group.len() == 1;
        if is_single {
            self.commit(&mut group[0]);
        }
        self.keep_return(&group, is_single && group[0].is_quiet());
        if is_single && !is_finished && self.run_alone(sources, workspace, &mut group[0]) {
            self.add_all(group.into_iter().filter(|_| self.runner.replay.divergence.is_none()).collect());
            return Ok(false);
        }
        let choices = match options {
            Options::Plain(slot) => vec![slot],
            Options::Atomic(slots) => slots,
            Options::Finished => return Ok(true),
        };
        let mut has_rivals = !is_single || choices.len() > 1;
        let mut children = Vec::new();
        for mut world in group {
            let start = world.state.clone().unwrap_or_else(|| self.runner.replay.checkpoint());
            for &slot in &choices {
                let mut untried = Some(Picks::default());
                while let Some(mut picks) = untried {
                    let child =
                        self.run_to_choice(sources, workspace, (world.clone(), slot), has_rivals, &mut picks)?;
                    world.state = Some(start.clone());
                    // A world that has run as the only one has kept too little to be compared with others.
                    if picks.has_forked() && !has_rivals {
                        (has_rivals, untried) = (true, Some(Picks::default()));
                    } else {
                        children.extend(child);
                        untried = picks.next();
                    }
                }
            }
        }
        self.add_all(children);
        Ok(false)
    }

    fn add_all(&mut self, worlds: Vec<World>) {
        for world in worlds {
            self.worlds.entry((world.level(), world.next.clone())).or_default().push(world);
        }
    }

    /// Makes one of each set of worlds that have the same state, or of them all if they are too many or it `is_last`.
    fn merge(&mut self, group: Vec<World>, is_last: bool) -> Vec<World> {
        let mut sets: Vec<Vec<World>> = Vec::new();
        for world in group {
            match sets
                .iter_mut()
                .find(|set| set[0].state.as_ref().zip(world.state.as_ref()).is_some_and(|(a, b)| is_same(a, b)))
            {
                Some(set) => set.push(world),
                None => sets.push(vec![world]),
            }
        }
        let mut forgetting = Forgetting::new(Cause::AmbiguousOrder);
        // Once all memory has been lost, the trace can no longer refute a world.
        let is_blind = || sets.iter().flat_map(|set| &set[0].state).all(|state| state.memory.last_clobber().is_some());
        if sets.len() > 1 && (is_last || sets.len() > MOST_RIVALS || self.window.size > LONG_WINDOW || is_blind()) {
            let states = Vec::from_iter(sets.iter().filter_map(|set| set[0].state.clone()));
            for other in &states[1..] {
                forgetting.add(&states[0], other);
            }
            self.runner.replay.restore(states[0].clone());
            self.runner.replay.forget(&forgetting);
            sets = vec![sets.into_iter().flatten().collect()];
            sets[0][0].state = Some(self.runner.replay.checkpoint());
        }
        let mut merged = Vec::new();
        for mut set in sets {
            let parents = Vec::from_iter(set.iter().map(|world| world.node));
            let mut first = set.remove(0);
            if !set.is_empty() {
                first.node = self.window.add(Node::Met(parents, forgetting.clone()));
            }
            for other in set {
                first.absorb(other);
            }
            merged.push(first);
        }
        merged
    }

    /// Returns those of the finished worlds that end as the next snapshot does, or all of them if none does. Fails
    /// if that leaves crossings with no proof.
    fn agreeing_with_snapshot(&mut self, sources: Sources<'_>, mut worlds: Vec<World>) -> Result<Vec<World>, Setback> {
        let Some(arrival) = self.runner.replay.epoch.arrival.clone() else { return Ok(worlds) };
        worlds[0].state.get_or_insert_with(|| self.runner.replay.checkpoint());
        let states = Vec::from_iter(worlds.iter().filter_map(|world| world.state.clone()));
        let disputed: RangeSet<u64> =
            states.iter().flat_map(|state| state.memory.disagreements(&states[0].memory)).collect();
        let agrees = |world: &World| {
            let Some(state) = world.state.clone() else { return true };
            self.runner.replay.restore(state);
            self.runner.replay.settle_all(sources);
            let small = disputed.iter().filter(|range| range.end - range.start <= PAGE as u64);
            let contents = self.runner.replay.memory.contents();
            small.cloned().all(|range| contents.differences(range, &arrival).is_empty())
                && self.runner.replay.disagreeing_thread(sources).is_none()
        };
        let (agreeing, others): (Vec<_>, _) = worlds.into_iter().partition(agrees);
        match (agreeing.is_empty(), self.runner.has_met_gap) {
            (false, _) => Ok(agreeing),
            (true, false) => Ok(others),
            (true, true) => Err(Setback::Failure),
        }
    }

    /// Settles the window behind the only world.
    fn commit(&mut self, world: &mut World) {
        std::mem::take(&mut self.window).settle(world.node.take(), &self.runner.threads, &mut self.steps);
        if world.is_quiet() {
            self.steps.push(Step::Quiet);
        }
    }

    /// Notes where the search could go back to, as it is about to advance a group. If that `is_quiet`, it never needs to go
    /// further.
    fn keep_return(&mut self, group: &[World], is_quiet: bool) {
        let level = group[0].level();
        if self.returns.last().is_some_and(|last| level < last.level + RETURN_STRIDE) {
            return;
        } else if is_quiet {
            self.returns.clear();
        } else if self.returns.len() == MOST_RETURNS {
            self.returns.remove(1);
        }
        let (mut worlds, mut group) = (self.worlds.clone(), group.to_vec());
        group[0].state.get_or_insert_with(|| self.runner.replay.checkpoint());
        worlds.insert((level, group[0].next.clone()), group);
        let (window, reached, steps) = (self.window.clone(), self.reached.clone(), self.steps.len());
        self.returns.push(Return { level, worlds, window, reached, steps });
    }

    /// Starts again from before the first piece of each thread in `firsts`.
    fn go_back(&mut self, firsts: &BTreeMap<usize, usize>) {
        let is_before = |place: &Return| firsts.iter().all(|(&slot, &index)| place.reached[slot] as usize <= index);
        let index = self.returns.iter().rposition(is_before).unwrap_or(0);
        self.returns.truncate(index + 1);
        let Return { worlds, window, reached, steps, .. } = self.returns[index].clone();
        (self.worlds, self.window, self.reached) = (worlds, window, reached);
        self.steps.truncate(steps);
        self.steps_before_gaps = self.steps_before_gaps.min(steps);
    }

    /// Runs the pieces of one thread for as long as no other can have run beside it. Returns false if there are none.
    fn run_alone(&mut self, sources: Sources<'_>, workspace: &mut Workspace, world: &mut World) -> bool {
        let waiting = Vec::from_iter(world.waiting(&self.runner.threads));
        let Some(&(slot, first)) = waiting.iter().min_by_key(|(_, piece)| piece.earliest).filter(|_| world.is_quiet())
        else {
            return false;
        };
        let others = waiting.iter().filter(|(other, _)| *other != slot).map(|(_, piece)| piece.earliest).min();
        let is_alone = |piece: &&Piece| {
            piece.kind != PieceKind::Lost
                && others.is_none_or(|earliest| piece.latest < earliest)
                && piece.positions.start < first.positions.start + LONE_STEP
                && world.allows(slot, piece)
        };
        let (start, pieces) = (world.next[slot] as usize, &self.runner.threads[slot].1);
        let end = start + pieces[start..].iter().take_while(is_alone).count();
        if end == start {
            return false;
        } else if let Some(state) = world.state.take() {
            self.runner.replay.restore(state);
        }
        let positions = first.positions.start..pieces[end - 1].positions.end;
        self.runner.runs += 1 + (positions.end - positions.start) * STEP / LONE_STEP;
        self.runner.follow(sources, workspace, slot, positions);
        self.steps.push(Step::Pieces(slot, start..end));
        world.next[slot] = end as u32;
        true
    }

    /// Runs a thread's next piece in a world, and then the plain ones that can follow, up to one that needs `picks`.
    /// Returns the world, unless it has disagreed with the trace.
    fn run_to_choice(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        (mut world, mut slot): (World, usize),
        has_rivals: bool,
        picks: &mut Picks,
    ) -> Result<Option<World>, Setback> {
        if let Some(state) = world.state.take() {
            self.runner.replay.restore(state);
        }
        let mut executions = Vec::new();
        loop {
            self.reached[slot] = self.reached[slot].max(world.next[slot] + 1);
            executions.push(self.runner.run(sources, workspace, (&mut world, slot), has_rivals, picks)?);
            if self.runner.replay.divergence.is_some() {
                self.runner.look_ahead(sources, workspace, world, slot)?;
                return Ok(None);
            }
            match world.options(&self.runner.threads) {
                _ if picks.has_forked() => break,
                Options::Plain(next)
                    if !world.level().is_multiple_of(PLAIN_STRIDE) && (has_rivals || !world.is_quiet()) =>
                {
                    slot = next
                }
                _ => break,
            }
        }
        world.node = self.window.add(Node::Ran(world.node, executions));
        world.state = has_rivals.then(|| self.runner.replay.checkpoint());
        Ok(Some(world))
    }
}

/// Whether two states of a process have the same registers and memory.
fn is_same(one: &Checkpoint, other: &Checkpoint) -> bool {
    let mut differences = Forgetting::new(Cause::AmbiguousOrder);
    differences.add_registers(one, other);
    differences.is_empty() && one.memory.disagreements(&other.memory).is_empty()
}
