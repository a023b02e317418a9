//! Runs one piece in one world, and deals with its races.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_history::Position;
use rangemap::RangeSet;

use super::crossings::{PlainOnly, find_way};
use super::execution::{Execution, Races};
use super::world::{Beside, World};
use crate::forward::concurrency::{Piece, PieceKind, Racer};
use crate::forward::epoch::Sources;
use crate::forward::gaps::{Way, WayFinder};
use crate::forward::loss::Cause;
use crate::forward::memory::{AccessLog, Footprint, PAGE, Picks, Stores};
use crate::forward::plan::Forgetting;
use crate::forward::replay::Replay;
use crate::forward::runner::Workspace;
use crate::path::{Moment, Turn};

/// How many more pieces a world runs after it has disagreed with the trace, to see whether a race has misled it.
const LOOKAHEAD: usize = 48;

/// Why the search cannot go on as it stands.
pub enum Setback {
    /// Loads that have been run may have had other values. This is the first piece of each thread that has one.
    Race(BTreeMap<usize, usize>),
    /// No order can be found, or a gap has a race.
    Failure,
}

/// The replay on which all worlds run, and what holds in all of them.
pub struct PieceRunner {
    pub replay: Replay,
    pub threads: Vec<(ThreadId, Vec<Piece>)>,
    races: Races,
    pub finder: WayFinder,
    /// How many pieces have been run.
    pub runs: u64,
    /// Whether any piece that it has run was a gap.
    pub has_met_gap: bool,
}

impl PieceRunner {
    pub fn new(replay: Replay, threads: Vec<(ThreadId, Vec<Piece>)>) -> Self {
        Self { replay, threads, races: Races::default(), finder: WayFinder::default(), runs: 0, has_met_gap: false }
    }

    /// Runs some instructions of a thread. Their positions serve as their moments.
    pub fn follow(&mut self, sources: Sources<'_>, workspace: &mut Workspace, slot: usize, positions: Range<Position>) {
        let (thread, start) = (self.threads[slot].0, Moment(positions.start.0));
        self.replay.run_turn(sources, workspace, &Turn { thread, positions, start });
    }

    /// Runs a thread's next piece in a world. If that `has_rivals`, the execution keeps enough to be compared with theirs.
    pub fn run(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        (world, slot): (&mut World, usize),
        has_rivals: bool,
        picks: &mut Picks,
    ) -> Result<Arc<Execution>, Setback> {
        let (index, thread) = (world.next[slot] as usize, self.threads[slot].0);
        let piece = self.threads[slot].1[index].clone();
        let clock = world.clock_for(slot, &piece);
        let Beside { racing, stale } = world.beside(slot, &piece, &clock);
        let sources_of_loads = [&racing[..], &stale].concat();
        let registers =
            self.replay.threads.named.get(&thread).filter(|_| has_rivals).map(|own| own.registers.to_file().into());

        self.runs += 1;
        let mut log = self.races.log_for(thread, &piece.positions, &sources_of_loads);
        log.picks = std::mem::take(picks);
        let mut way = None;
        if piece.kind == PieceKind::Lost {
            way = self.cross(sources, workspace, (slot, index), log);
        } else {
            self.replay.memory.log = Some(log.into());
            self.follow(sources, workspace, slot, piece.positions.clone());
        }
        let mut log = self.replay.memory.log.take().unwrap_or_default();
        if way.is_some() && !log.raced.is_empty() {
            return Err(Setback::Failure);
        }
        let mut atomic = piece.kind.atomic();
        if atomic.is_some() && self.has_stored_on_stale_load(thread, &log, &racing) {
            self.replay.divergence = Some(Moment(piece.positions.start.0));
        } else if let Some(moment) = self.replay.divergence {
            log.picks.end_at(moment);
        }
        if let Some(moment) = self.replay.divergence {
            log.accesses.retain(|access| access.moment < moment);
        }
        *picks = log.picks;
        // A compare-and-swap that neither acquires nor stores is a plain load.
        atomic.take_if(|own| own.may_only_load && !own.acquires && log.accesses.iter().all(|own| !own.is_store));

        let outcomes = log.raced.iter().filter_map(|load| self.races.outcome(thread, load, &sources_of_loads));
        let mut execution = Execution {
            thread,
            slot,
            index,
            atomic,
            way,
            latest: piece.latest,
            clock,
            registers,
            loads: Footprint::of(log.accesses.iter().filter(|access| !access.is_store && access.value.is_some())),
            stores: Stores::among(&log.accesses).into(),
            outcomes: outcomes.collect(),
            accesses: log.accesses,
            overwritten: None,
        };
        self.note_races(&execution, &racing)?;
        execution.overwritten = self.forget_shared_stores(&execution, &racing);
        let execution = Arc::new(execution);
        world.note(&self.threads, execution.clone());
        Ok(execution)
    }

    /// Runs a thread through the gap of a piece, with this log. The replay has diverged if there is no way.
    fn cross(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        (slot, index): (usize, usize),
        log: AccessLog,
    ) -> Option<Arc<Way>> {
        self.has_met_gap = true;
        let (thread, pieces) = &self.threads[slot];
        let (position, mut end) = (pieces[index].positions.start, pieces[index].positions.start);
        // The thread goes its own way up to its next gap, and up to the start of its next atomic piece or call.
        for piece in pieces[index + 1..].iter().take_while(|piece| piece.kind != PieceKind::Lost) {
            end = if piece.kind == PieceKind::Plain { piece.positions.end } else { piece.positions.start + 1 };
            if piece.kind != PieceKind::Plain || piece.ends_in_call {
                break;
            }
        }
        self.replay.moment = Moment(position.0);
        let way = find_way(sources, workspace, (&mut self.finder, &mut self.replay), *thread, position..end);
        let space = sources.histories.get(*thread).and_then(|history| history.space_at(position));
        let Some((way, space)) = way.zip(space) else {
            self.replay.divergence = Some(Moment(position.0));
            return None;
        };
        self.replay.memory.log = Some(log.into());
        self.replay.cross_with(sources, workspace, &way.crossing, &mut PlainOnly(space));
        for access in self.replay.memory.log.iter_mut().flat_map(|log| &mut log.accesses) {
            access.moment = Moment(position.0);
        }
        Some(way.into())
    }

    /// Whether an atomic piece has stored, though its load was given a value from another atomic's past or future. No
    /// core does that.
    fn has_stored_on_stale_load(&self, thread: ThreadId, log: &AccessLog, racing: &[Arc<Execution>]) -> bool {
        log.raced.iter().any(|load| {
            let stores = log.accesses.iter().filter(|access| access.is_store);
            let replaced = stores.filter_map(|store| store.change_of(&load.range)).next().map(|[old, _]| old);
            replaced.zip(load.value).is_some_and(|(replaced, loaded)| replaced != loaded)
                && !self.races.has_plain_store(thread, load)
                && racing.iter().all(|other| other.store_to(&load.range).is_none())
        })
    }

    /// Notes the loads of the pieces `beside` one that race with its stores. Fails if any must be run again.
    fn note_races(&mut self, own: &Execution, beside: &[Arc<Execution>]) -> Result<(), Setback> {
        let mut firsts = BTreeMap::new();
        for other in beside {
            // A gap has no instruction that could be named, or given a value.
            if (own.way.is_some() || other.way.is_some()) && own.races_with(other) {
                return Err(Setback::Failure);
            }
            for (load, store) in other.loads_racing_with(own) {
                if self.races.add((other, load), (own, store)) {
                    firsts.entry(other.slot).or_insert(other.index);
                }
            }
        }
        if firsts.is_empty() { Ok(()) } else { Err(Setback::Race(firsts)) }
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

    /// Runs the other threads on a little, after the one in `slot` has disagreed with the trace. One of them may store
    /// to what it has loaded, and then the load was at fault and not the order.
    pub fn look_ahead(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        mut world: World,
        slot: usize,
    ) -> Result<(), Setback> {
        let (latest, mut stuck) = (self.threads[slot].1[world.next[slot] as usize - 1].latest, vec![slot]);
        for _ in 0..LOOKAHEAD {
            let may_run = |&(other, piece): &(usize, &Piece)| {
                !stuck.contains(&other) && piece.earliest <= latest && world.allows(other, piece)
            };
            let Some((next, _)) = world.waiting(&self.threads).filter(may_run).min_by_key(|(_, piece)| piece.earliest)
            else {
                break;
            };
            self.replay.divergence = None;
            self.run(sources, workspace, (&mut world, next), false, &mut Picks::default())?;
            stuck.extend(self.replay.divergence.map(|_| next));
        }
        Ok(())
    }
}
