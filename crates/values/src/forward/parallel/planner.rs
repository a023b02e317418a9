//! Searches the orders of an epoch's threads for those that agree with the trace.

use std::collections::BTreeMap;
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_history::Leg;
use rangemap::RangeSet;

use super::execution::{Execution, Races};
use super::pieces;
use super::schedule::{self, Step};
use super::window::{Node, Window};
use super::world::{Options, World};
use crate::forward::concurrency::{Piece, PieceKind, Racer};
use crate::forward::epoch::Sources;
use crate::forward::loss::Cause;
use crate::forward::memory::{Footprint, PAGE, Picks, Stores};
use crate::forward::plan::{Forgetting, Plan};
use crate::forward::process::Checkpoint;
use crate::forward::replay::Replay;
use crate::forward::runner::Workspace;
use crate::path::{Moment, Turn};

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
const RETURN_STRIDE: u64 = 128;
const MOST_RETURNS: usize = 16;
/// How many more pieces a world runs after it has disagreed with the trace, to see whether a race has misled it.
const LOOKAHEAD: usize = 48;
/// About how many pieces, or instructions of a lone thread, are run before the planner can be interrupted.
const STEP: u64 = 1 << 13;
const LONE_STEP: u64 = 1 << 21;

/// A place at which there was only one world, with how many steps had been settled.
#[derive(Clone)]
struct Return {
    world: World,
    steps: usize,
}

/// Why the search cannot go on as it stands.
enum Setback {
    /// Loads that have been run may have had other values. This is the first piece of each thread that has one.
    Race(BTreeMap<usize, usize>),
    Failure(Cause),
}

/// Plans an epoch whose threads did not take turns.
pub struct ParallelPlanner {
    replay: Replay,
    threads: Vec<(ThreadId, Vec<Piece>)>,
    /// The worlds, by how many pieces they have run and by which.
    worlds: BTreeMap<(u64, Vec<u32>), Vec<World>>,
    window: Window,
    steps: Vec<Step>,
    races: Races,
    /// The places to go back to, oldest first. No piece before the first can race with one after it.
    returns: Vec<Return>,
    /// How many steps there were when the only world was last quiet.
    quiet_steps: usize,
    /// How many pieces have been run, and how many may be.
    runs: u64,
    most_runs: u64,
}

impl ParallelPlanner {
    /// Makes ready to plan these legs, with a replay that stands at their start.
    pub fn new(sources: Sources<'_>, workspace: &mut Workspace, replay: Replay, legs: &[Leg]) -> Self {
        let threads = pieces::cut(sources, &mut workspace.paths, &replay.epoch, legs);
        let pieces: u64 = threads.iter().map(|(_, pieces)| pieces.len() as u64).sum();
        let world = World::new(threads.len());
        Self {
            replay,
            threads,
            worlds: [((0, world.next.clone()), vec![world])].into(),
            window: Window::default(),
            steps: Vec::new(),
            races: Races::default(),
            returns: Vec::new(),
            quiet_steps: 0,
            runs: 0,
            most_runs: MOST_REPEATS * pieces + SPARE_RUNS,
        }
    }

    /// Does a little of the work, and returns the plan once there is no more.
    pub fn step(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Option<Plan> {
        let limit = self.runs + STEP;
        while self.runs < limit {
            let failure = match self.advance(sources, workspace) {
                Ok(false) => continue,
                Ok(true) => None,
                Err(Setback::Race(firsts)) if self.go_back(&firsts) => continue,
                Err(Setback::Race(_)) => Some(Cause::NoOrder),
                Err(Setback::Failure(cause)) => Some(cause),
            };
            self.steps.truncate(if failure.is_some() { self.quiet_steps } else { usize::MAX });
            let (threads, steps) = (std::mem::take(&mut self.threads), std::mem::take(&mut self.steps));
            return Some(schedule::plan(&self.replay.epoch, threads, steps, failure));
        }
        None
    }

    /// Takes the worlds that are furthest behind to their next choice. Returns whether they were at the end.
    fn advance(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Result<bool, Setback> {
        let is_spent = self.runs > self.most_runs || self.window.size > LONGEST_WINDOW;
        let (_, mut group) = self.worlds.pop_first().filter(|_| !is_spent).ok_or(Setback::Failure(Cause::NoOrder))?;
        let options = group[0].options(&self.threads);
        let is_finished = matches!(options, Options::Finished);
        if is_finished && group.len() > 1 {
            group = self.agreeing_with_snapshot(sources, group);
        }
        let mut group = self.merge(group, is_finished);
        let is_single = self.worlds.is_empty() && group.len() == 1;
        if is_single {
            self.commit(&mut group[0]);
            if !is_finished && self.run_alone(sources, workspace, &mut group[0]) {
                self.add_all(group.into_iter().filter(|_| self.replay.divergence.is_none()).collect());
                return Ok(false);
            }
        }
        let choices = match options {
            Options::Plain(slot) => vec![slot],
            Options::Atomic(slots) => slots,
            Options::Lost => return Err(Setback::Failure(Cause::LostTrace)),
            Options::Finished => return Ok(true),
        };
        let mut has_rivals = !is_single || choices.len() > 1;
        let mut children = Vec::new();
        for mut world in group {
            let start = world.state.clone().unwrap_or_else(|| self.replay.checkpoint());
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
            self.replay.restore(states[0].clone());
            self.replay.forget(&forgetting);
            sets = vec![sets.into_iter().flatten().collect()];
            sets[0][0].state = Some(self.replay.checkpoint());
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

    /// Returns those of the finished worlds that end as the next snapshot does, or all of them if none does.
    fn agreeing_with_snapshot(&mut self, sources: Sources<'_>, worlds: Vec<World>) -> Vec<World> {
        let Some(arrival) = self.replay.epoch.arrival.clone() else { return worlds };
        let states = Vec::from_iter(worlds.iter().filter_map(|world| world.state.clone()));
        let disputed: RangeSet<u64> =
            states.iter().flat_map(|state| state.memory.disagreements(&states[0].memory)).collect();
        let agrees = |world: &World| {
            let Some(state) = world.state.clone() else { return true };
            self.replay.restore(state);
            self.replay.settle_all(sources);
            let small = disputed.iter().filter(|range| range.end - range.start <= PAGE as u64);
            let contents = self.replay.memory.contents();
            small.cloned().all(|range| contents.differences(range, &arrival).is_empty())
                && self.replay.disagreeing_thread(sources).is_none()
        };
        let (agreeing, others): (Vec<_>, _) = worlds.into_iter().partition(agrees);
        if agreeing.is_empty() { others } else { agreeing }
    }

    /// Settles the window behind the only world, and notes where the search could go back to.
    fn commit(&mut self, world: &mut World) {
        std::mem::take(&mut self.window).settle(world.node.take(), &self.threads, &mut self.steps);
        if world.is_quiet() {
            self.quiet_steps = self.steps.len();
        }
        if self.returns.last().is_some_and(|last| world.level() < last.world.level() + RETURN_STRIDE) {
            return;
        } else if world.is_quiet() {
            self.returns.clear();
        } else if self.returns.len() == MOST_RETURNS {
            self.returns.remove(1);
        }
        let mut world = world.clone();
        world.state.get_or_insert_with(|| self.replay.checkpoint());
        self.returns.push(Return { world, steps: self.steps.len() });
    }

    /// Starts again from before the first piece of each thread in `firsts`. Returns false if that is too far back.
    fn go_back(&mut self, firsts: &BTreeMap<usize, usize>) -> bool {
        let is_before = |place: &Return| firsts.iter().all(|(&slot, &index)| place.world.next[slot] as usize <= index);
        let Some(index) = self.returns.iter().rposition(is_before) else { return false };
        self.returns.truncate(index + 1);
        let Return { world, steps } = self.returns[index].clone();
        self.steps.truncate(steps);
        if self.quiet_steps > steps {
            self.quiet_steps = self.returns[0].steps;
        }
        self.window = Window::default();
        self.worlds.clear();
        self.add_all(vec![world]);
        true
    }

    /// Runs the pieces of one thread for as long as no other can have run beside it. Returns false if there are none.
    fn run_alone(&mut self, sources: Sources<'_>, workspace: &mut Workspace, world: &mut World) -> bool {
        let waiting = Vec::from_iter(world.waiting(&self.threads));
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
        let (start, (thread, pieces)) = (world.next[slot] as usize, &self.threads[slot]);
        let end = start + pieces[start..].iter().take_while(is_alone).count();
        if end == start {
            return false;
        } else if let Some(state) = world.state.take() {
            self.replay.restore(state);
        }
        let positions = first.positions.start..pieces[end - 1].positions.end;
        self.runs += 1 + (positions.end - positions.start) * STEP / LONE_STEP;
        self.replay.run_turn(
            sources,
            workspace,
            &Turn { thread: *thread, start: Moment(positions.start.0), positions },
        );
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
            self.replay.restore(state);
        }
        let mut executions = Vec::new();
        loop {
            executions.push(self.run_piece(sources, workspace, (&mut world, slot), has_rivals, picks)?);
            if self.replay.divergence.is_some() {
                self.look_ahead(sources, workspace, world, slot)?;
                return Ok(None);
            }
            match world.options(&self.threads) {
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
        world.state = has_rivals.then(|| self.replay.checkpoint());
        Ok(Some(world))
    }

    /// Runs the other threads on a little, after the one in `slot` has disagreed with the trace. One of them may store
    /// to what it has loaded, and then the load was at fault and not the order.
    fn look_ahead(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        mut world: World,
        slot: usize,
    ) -> Result<(), Setback> {
        let (latest, mut stuck) = (self.threads[slot].1[world.next[slot] as usize - 1].latest, vec![slot]);
        for _ in 0..LOOKAHEAD {
            let may_run = |&(other, piece): &(usize, &Piece)| {
                !stuck.contains(&other)
                    && piece.kind != PieceKind::Lost
                    && piece.earliest <= latest
                    && world.allows(other, piece)
            };
            let Some((next, _)) = world.waiting(&self.threads).filter(may_run).min_by_key(|(_, piece)| piece.earliest)
            else {
                break;
            };
            self.replay.divergence = None;
            self.run_piece(sources, workspace, (&mut world, next), false, &mut Picks::default())?;
            stuck.extend(self.replay.divergence.map(|_| next));
        }
        Ok(())
    }

    /// Runs a thread's next piece in a world, and deals with its races.
    fn run_piece(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        (world, slot): (&mut World, usize),
        has_rivals: bool,
        picks: &mut Picks,
    ) -> Result<Arc<Execution>, Setback> {
        let (index, (thread, pieces)) = (world.next[slot] as usize, &self.threads[slot]);
        let (thread, piece) = (*thread, &pieces[index]);
        let clock = world.clock_for(slot, piece);
        let beside = world.beside(slot, piece, &clock);
        let registers =
            self.replay.threads.named.get(&thread).filter(|_| has_rivals).map(|own| own.registers.to_file().into());

        self.runs += 1;
        let mut log = self.races.log_for(thread, &piece.positions, &beside);
        log.picks = std::mem::take(picks);
        self.replay.memory.log = Some(log.into());
        let (positions, start) = (piece.positions.clone(), Moment(piece.positions.start.0));
        self.replay.run_turn(sources, workspace, &Turn { thread, positions, start });
        let mut log = self.replay.memory.log.take().unwrap_or_default();
        if let Some(moment) = self.replay.divergence {
            log.accesses.retain(|access| access.moment < moment);
            log.picks.end_at(moment);
        }
        *picks = log.picks;

        let mut execution = Execution {
            thread,
            slot,
            index,
            is_atomic: piece.kind != PieceKind::Plain,
            latest: piece.latest,
            clock,
            registers,
            loads: Footprint::of(log.accesses.iter().filter(|access| !access.is_store && access.value.is_some())),
            stores: Stores::among(&log.accesses).into(),
            outcomes: log.raced.iter().filter_map(|load| self.races.outcome(thread, load, &beside)).collect(),
            accesses: log.accesses,
            overwritten: None,
        };
        let mut firsts = BTreeMap::new();
        for other in &beside {
            for (load, store) in other.loads_racing_with(&execution) {
                if self.races.add(load, store, [other.racer(load), execution.racer(store)]) {
                    firsts.entry(other.slot).or_insert(other.index);
                }
            }
        }
        if !firsts.is_empty() {
            return Err(Setback::Race(firsts));
        }
        execution.overwritten = self.forget_shared_stores(&execution, &beside);
        let execution = Arc::new(execution);
        world.note(&self.threads, execution.clone());
        Ok(execution)
    }

    /// Forgets what a piece and those beside it have both stored to. Returns that memory, and one such race.
    fn forget_shared_stores(
        &mut self,
        own: &Execution,
        beside: &[Arc<Execution>],
    ) -> Option<(RangeSet<u64>, [Racer; 2])> {
        let (mut forgetting, mut race) = (Forgetting::new(Cause::Race), None);
        for other in beside {
            for range in own.stores_shared_with(other) {
                let is_small = range.end - range.start <= PAGE as u64;
                if !is_small || range.clone().any(|address| self.replay.memory.peek(address, Moment(0)).is_ok()) {
                    race = own.store_to(&range).zip(other.store_to(&range)).map(<[Racer; 2]>::from).or(race);
                    forgetting.memory.insert(range);
                }
            }
        }
        self.replay.forget(&forgetting);
        Some((forgetting.memory, race?))
    }
}

/// Whether two states of a process have the same registers and memory.
fn is_same(one: &Checkpoint, other: &Checkpoint) -> bool {
    let mut differences = Forgetting::new(Cause::AmbiguousOrder);
    differences.add_registers(one, other);
    differences.is_empty() && one.memory.disagreements(&other.memory).is_empty()
}
