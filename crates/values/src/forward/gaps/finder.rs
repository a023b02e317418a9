//! Finds the ways through one gap, earliest first.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_decode::Gap;
use etmdb_history::{History, Position};

use super::jumps::{Jump, Jumps, tally_vdso};
use super::scout::{Candidate, Opening, Scout};
use crate::forward::epoch::Sources;
use crate::forward::free_run::{FreeRun, Halt, is_in_vdso};
use crate::forward::loss::Cause;
use crate::forward::plan::{Crossing, Forgetting, Guide};
use crate::forward::process::Checkpoint;
use crate::forward::replay::Replay;
use crate::forward::runner::Workspace;
use crate::path::may_hide_instructions;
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

/// A gap, and how far the search for its crossing has come.
pub struct Search {
    pub thread: ThreadId,
    /// The position after it.
    pub position: Position,
    /// The trace after it that does not depend on other threads. It is `None` if the next snapshot comes first.
    pub traced: Option<Range<Position>>,
    /// The process before it.
    pub start: Checkpoint,
    /// The least number of instructions that has not been refuted.
    not_before: u64,
    /// How many jumps of the trace a candidate must match.
    opening: usize,
}

impl Search {
    pub fn new((thread, position): (ThreadId, Position), traced: Option<Range<Position>>, start: Checkpoint) -> Self {
        Self { thread, position, traced, start, not_before: 0, opening: FIRST_OPENING }
    }

    /// Replays the trace after the gap.
    pub fn follow(&self, sources: Sources<'_>, workspace: &mut Workspace, replay: &mut Replay) {
        if let Some(positions) = self.traced.clone() {
            replay.run_turn(sources, workspace, &Turn { thread: self.thread, positions, start: self.start.moment });
        }
    }
}

/// A way through a gap.
pub struct Way {
    pub crossing: Crossing,
    pub jumps: Vec<Jump>,
    /// What the other ways that fit leave otherwise.
    pub forgetting: Forgetting,
    /// Whether it ends in a call of the vDSO in which it has guessed at a branch.
    pub is_guessing: bool,
}

/// Looks for the ways through the gaps of one epoch, within one budget.
#[derive(Default)]
pub struct WayFinder {
    pub numbers: Jumps,
    /// The usual way of each branch of the vDSO, once that has been needed.
    vdso: Option<Arc<BTreeMap<Address, bool>>>,
    /// How many jumps the ways that are in use have.
    pub jumps_used: usize,
    /// How many instructions have been run in vain.
    pub wasted: u64,
}

impl WayFinder {
    /// Returns the next candidate for a gap. If that depends on branches that are not known, it is one of those that
    /// fit the trace after it, with all forgotten that differs in another. The replay is left anywhere.
    pub fn find(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        replay: &mut Replay,
        search: &Search,
    ) -> Option<Way> {
        let &Search { thread, position, ref start, .. } = search;
        let history = sources.histories.get(thread)?;
        if self.wasted > MOST_WASTED || !history.gap_before(position).iter().all(hides_only_trace) {
            return None;
        }
        let is_overflow = history.gap_before(position) == [Gap::Overflow];
        let opening = self.opening(workspace, history, search);
        let mut untried = vec![(Vec::new(), search.not_before)];
        let mut chosen: Option<(Way, Checkpoint)> = None;
        for _ in 0..MOST_WAYS {
            let Some((choices, not_before)) = untried.pop() else { return chosen.map(|(way, _)| way) };
            let most_jumps = match (choices.is_empty(), is_overflow) {
                (true, _) => self.jumps_left(),
                (false, true) => MOST_JUMPS_IN_OVERFLOW + opening.as_ref().map_or(0, |opening| opening.jumps.len()),
                (false, false) => MOST_JUMPS_AFTER_FORK,
            };
            let guide = self.guide(choices);
            replay.restore(start.clone());
            let end = address_after(sources, workspace, replay, (thread, position));
            let scout = Scout::new(&mut self.numbers, opening.as_ref(), end, not_before, most_jumps);
            let (halt, found, count) = run_freely(sources, workspace, replay, (thread, position), &guide, scout);
            let Some(Candidate { instructions, jumps }) = found else {
                self.wasted += RETURN_COST + count;
                match halt {
                    _ if self.wasted > MOST_WASTED => return None,
                    Halt::Fork if self.learn_vdso(sources, workspace, replay) => {
                        untried.push((guide.choices, not_before));
                    }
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
            let is_guessing = opening.as_ref().zip(history.space_at(position)).is_some_and(|(opening, space)| {
                self.vdso.is_some() && instructions > 0 && is_in_vdso(space, opening.pc)
            });
            let crossing = Crossing { thread, position, instructions, guide, is_certain };
            let way = Way { crossing, jumps, forgetting: Forgetting::new(Cause::UntracedBranch), is_guessing };
            if is_certain {
                return Some(way);
            }
            replay.restore(start.clone());
            replay.cross(sources, workspace, &way.crossing);
            let end = replay.checkpoint();
            search.follow(sources, workspace, replay);
            let calls = |state: &Checkpoint| state.threads.named.get(&thread).map(|own| (own.count, own.call));
            match &mut chosen {
                _ if replay.divergence.is_some() => untried.push((way.crossing.guide.choices, instructions + 1)),
                Some((_, first)) if calls(first) != calls(&end) => return None,
                Some((way, first)) => way.forgetting.add(first, &end),
                None => chosen = Some((way, end)),
            }
        }
        None
    }

    /// Notes that a way is short by at least so many instructions, as the replay has shown by the moment `now`.
    pub fn refute(&mut self, search: &mut Search, way: &Way, short_by: u64, now: Moment) {
        search.not_before = way.crossing.instructions + short_by;
        search.opening = search.opening.saturating_mul(16);
        self.wasted += RETURN_COST + 2 * way.crossing.instructions + now.0.abs_diff(search.start.moment.0);
    }

    /// Runs a thread on from the end of its trace, for at least `not_before` instructions, until it has the registers of
    /// the next snapshot. Returns how many that took. The earliest place in a loop is too early for a stretch that ends there.
    pub fn run_to_snapshot(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        replay: &mut Replay,
        (thread, not_before): (ThreadId, u64),
    ) -> Option<u64> {
        let (place, guide) = ((thread, replay.epoch.parts[&thread].end), self.guide(Vec::new()));
        let most_jumps = if not_before == 0 { self.jumps_left() } else { MOST_JUMPS_AFTER_FORK };
        let scout = Scout::new(&mut self.numbers, None, None, not_before, most_jumps);
        let (_, found, count) = run_freely(sources, workspace, replay, place, &guide, scout);
        self.wasted += count;
        found.map(|candidate| candidate.instructions)
    }

    fn jumps_left(&self) -> usize {
        MOST_JUMPS.saturating_sub(self.jumps_used)
    }

    fn guide(&self, choices: Vec<bool>) -> Guide {
        Guide { vdso: self.vdso.clone().unwrap_or_default(), choices }
    }

    /// Returns how the trace after a gap begins, unless the next snapshot comes first.
    fn opening(&mut self, workspace: &mut Workspace, history: &History, search: &Search) -> Option<Opening> {
        let jumps = self.numbers.opening(&mut workspace.paths, history, search.traced.clone()?, search.opening);
        Some(Opening { pc: workspace.paths.pc(history, search.position)?, jumps })
    }

    /// Learns the usual ways through the vDSO from the epoch's trace. Returns false if that has been done before.
    fn learn_vdso(&mut self, sources: Sources<'_>, workspace: &mut Workspace, replay: &Replay) -> bool {
        if self.vdso.is_some() {
            return false;
        }
        let mut votes = BTreeMap::new();
        for (thread, part) in &replay.epoch.parts {
            if let Some(history) = sources.histories.get(*thread) {
                tally_vdso(&mut workspace.paths, history, part.clone(), &mut votes);
            }
        }
        self.vdso = Some(Arc::new(votes.into_iter().map(|(pc, votes)| (pc, votes > 0)).collect()));
        true
    }
}

/// Returns the address after a thread's instruction before a position, if that is in the epoch.
fn address_after(
    sources: Sources<'_>,
    workspace: &mut Workspace,
    replay: &Replay,
    (thread, position): (ThreadId, Position),
) -> Option<Address> {
    let history = sources.histories.get(thread).filter(|_| position > replay.epoch.parts[&thread].start)?;
    Some(workspace.paths.pc(history, position - 1)? + 4)
}

/// Runs a thread on from the gap before a position. Returns why it has halted, the candidate that the scout has found,
/// and how many instructions it has run.
fn run_freely(
    sources: Sources<'_>,
    workspace: &mut Workspace,
    replay: &mut Replay,
    (thread, position): (ThreadId, Position),
    guide: &Guide,
    mut scout: Scout<'_>,
) -> (Halt, Option<Candidate>, u64) {
    let (mut halt, mut count) = (Halt::Lost, 0);
    replay.with_thread(sources, thread, |runner| {
        if let Some(mut run) = FreeRun::new(runner, &mut workspace.blocks, position, guide) {
            halt = run.run(u64::MAX, &mut scout).err().unwrap_or(Halt::Lost);
            count = run.count;
        }
    });
    (halt, scout.into_candidate(), count)
}

/// Whether a cause of a gap leaves the code and the log whole, and the order of the thread's trace too.
fn hides_only_trace(cause: &Gap) -> bool {
    may_hide_instructions(cause) || matches!(cause, Gap::Discontinuity(_) | Gap::Dropped | Gap::MovedByDebugger)
}
