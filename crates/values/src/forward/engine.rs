//! The epochs of one process: those in use, and the search through the others.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::EVERYWHERE;
use etmdb_core::ThreadId;
use etmdb_history::{Direction, Position};
use rangemap::RangeSet;
use rayon::iter::{IndexedParallelIterator, IntoParallelRefMutIterator, ParallelExtend, ParallelIterator};

use super::checked_epoch::{CheckedEpoch, Place, Present};
use super::epoch::{Epoch, Sources};
use super::loss::Loss;
use super::memory::{Finding, GapFinding, WatchedRange};
use super::plan::Plan;
use super::runner::Workspace;
use super::search::{Scan, Scanned, Searched};
use super::spy::Spy;
use crate::path::{Invocation, Moment, Spied, may_hide_instructions};
use crate::state::PageCounter;

/// How many checked epochs are kept, and how many plans.
const EPOCHS: usize = 2;
const PLANS: usize = 8;
/// How many cores a search uses at most. Each takes memory of its own.
const MOST_CORES: usize = 16;
/// How many stretches each core scans before a search can be interrupted.
const SCAN_STEPS: usize = 8;

/// What has been found of one set of watched ranges.
#[derive(Default)]
struct Watch {
    ranges: Vec<WatchedRange>,
    /// The scans that are under way.
    scans: Vec<Scan>,
    /// [`Scanned::stretches`], by the start of each epoch that has been scanned.
    scanned: BTreeMap<Moment, Option<BTreeSet<Moment>>>,
    /// What those scans have found in gaps, by the thread and the position after each.
    in_gaps: BTreeMap<(ThreadId, Position), Vec<(Moment, GapFinding)>>,
    /// The start of the last stretch that was searched, and its findings.
    findings: Option<(Moment, Vec<Finding>)>,
}

/// The search for the calls of one set of functions.
#[derive(Default)]
struct Spying {
    spied: Spied,
    spies: Vec<Spy>,
    /// The calls that nobody has asked for yet, by the start of each epoch.
    found: BTreeMap<Moment, Vec<Invocation>>,
}

/// Replays the epochs of a process on demand.
pub struct Engine {
    /// The epochs, by their starts.
    epochs: BTreeMap<Moment, Arc<Epoch>>,
    /// The epoch of each thread's instructions, by the first of them in it.
    parts: BTreeMap<(ThreadId, Position), Arc<Epoch>>,
    /// The epochs in use, with the most recently used last.
    checked: Vec<CheckedEpoch>,
    /// The plans of the epochs that were last in use or scanned, each with the start of its epoch.
    plans: Vec<(Moment, Arc<Plan>)>,
    /// [`Scanned::footprint`], by the start of each epoch that has ever been scanned.
    footprints: BTreeMap<Moment, RangeSet<u64>>,
    watch: Watch,
    spying: Spying,
    /// A workspace for each core.
    workspaces: Vec<Workspace>,
    pages: PageCounter,
}

impl Engine {
    /// Returns `None` if no part of the histories can be replayed.
    pub fn new(sources @ Sources { histories, evidence }: Sources<'_>) -> Option<Self> {
        let is_aarch32 = histories.iter().any(|(_, history)| history.is_aarch32());
        if is_aarch32 || evidence.unstable.is_none() || evidence.has_hidden_threads || evidence.has_hidden_edits {
            return None;
        }
        let epochs = evidence.snapshots.windows(2).filter_map(|pair| Epoch::new(sources, &pair[0], &pair[1]));
        let epochs: BTreeMap<_, _> = epochs.map(|epoch| (epoch.span.start, Arc::new(epoch))).collect();
        let mut parts = BTreeMap::new();
        for epoch in epochs.values() {
            let own = epoch.parts.iter().filter(|(_, part)| !part.is_empty());
            parts.extend(own.map(|(&thread, part)| ((thread, part.start), epoch.clone())));
        }
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MOST_CORES);
        let signature_bits = epochs.values().next()?.processor.signature_bits;
        Some(Self {
            workspaces: (0..cores.min(epochs.len())).map(|_| Workspace::new(signature_bits)).collect(),
            epochs,
            parts,
            checked: Vec::new(),
            plans: Vec::new(),
            footprints: BTreeMap::new(),
            watch: Watch::default(),
            spying: Spying::default(),
            pages: PageCounter::default(),
        })
    }

    /// Returns the epoch of a thread's instruction.
    fn epoch(&self, thread: ThreadId, instruction: Position) -> Option<&Arc<Epoch>> {
        let (_, epoch) = self.parts.range((thread, Position(0))..=(thread, instruction)).next_back()?;
        epoch.parts[&thread].contains(&instruction).then_some(epoch)
    }

    /// Returns the plan of the epoch that has a place, if that is at hand.
    pub fn plan(&self, place: Place) -> Option<Arc<Plan>> {
        self.plan_of(self.epoch(place.thread, place.instruction)?)
    }

    fn plan_of(&self, epoch: &Epoch) -> Option<Arc<Plan>> {
        let in_use = self.checked.iter().filter_map(|checked| Some((checked.epoch().span.start, checked.plan()?)));
        let mut all = in_use.chain(self.plans.iter().map(|(start, plan)| (*start, plan)));
        all.find(|(start, _)| *start == epoch.span.start).map(|(_, plan)| plan.clone())
    }

    fn keep_plan(&mut self, start: Moment, plan: Arc<Plan>) {
        self.plans.retain(|(other, _)| *other != start);
        self.plans.drain(..self.plans.len().saturating_sub(PLANS - 1));
        self.plans.push((start, plan));
    }

    /// Returns the epoch of a place, unless it has none, and the workspace to replay it with.
    fn take_up(&mut self, sources: Sources<'_>, place: Place) -> Option<(&mut CheckedEpoch, &mut Workspace)> {
        let has_place =
            |epoch: &Epoch| epoch.parts.get(&place.thread).is_some_and(|part| part.contains(&place.instruction));
        match self.checked.iter().rposition(|checked| has_place(checked.epoch())) {
            Some(index) => self.checked[index..].rotate_left(1),
            None => {
                let epoch = self.epoch(place.thread, place.instruction)?.clone();
                let plan = self.plan_of(&epoch);
                if self.checked.len() == EPOCHS {
                    let oldest = self.checked.remove(0);
                    if let Some(plan) = oldest.plan() {
                        self.keep_plan(oldest.epoch().span.start, plan.clone());
                    }
                }
                self.checked.push(CheckedEpoch::new(sources, (epoch, plan), &self.pages));
            }
        }
        Some((self.checked.last_mut()?, self.workspaces.first_mut()?))
    }

    /// Does a little of the check of a place's epoch. Returns true when there is no more to do.
    pub fn prepare(&mut self, sources: Sources<'_>, place: Place) -> bool {
        self.take_up(sources, place).is_none_or(|(epoch, workspace)| epoch.check(sources, workspace, place))
    }

    /// Returns the epoch of a place, checked, and the workspace to replay it with.
    fn checked(&mut self, sources: Sources<'_>, place: Place) -> Option<(&mut CheckedEpoch, &mut Workspace)> {
        while !self.prepare(sources, place) {}
        self.take_up(sources, place)
    }

    /// Returns the process at a place, or why nothing is known of it. Its memory may be read only if it `is_for_memory`.
    ///
    /// Returns `None` if the place is in no epoch.
    pub fn at(&mut self, sources: Sources<'_>, place: Place, is_for_memory: bool) -> Option<Result<Present<'_>, Loss>> {
        let (epoch, workspace) = self.checked(sources, place)?;
        epoch.at(sources, workspace, place, is_for_memory)
    }

    /// Does the same for a caller that will next ask about a later place.
    pub fn in_passing(&mut self, sources: Sources<'_>, place: Place, is_for_memory: bool) -> Option<Present<'_>> {
        let (epoch, workspace) = self.checked(sources, place)?;
        epoch.run_on(sources, workspace, epoch.moment(place)?);
        epoch.at(sources, workspace, place, is_for_memory)?.ok()
    }

    /// Returns the process before the instruction at a place and before the kernel's work for it, and the memory that is
    /// not to be trusted anywhere in its epoch. The threads must have taken turns.
    pub fn start_of(&mut self, sources: Sources<'_>, place: Place) -> Option<(Option<Present<'_>>, RangeSet<u64>)> {
        let (epoch, workspace) = self.checked(sources, place)?;
        let (plan, moment) = (epoch.plan()?.clone(), epoch.moment(place)?);
        if epoch.failure().or(plan.loss_at(moment)).is_some() {
            return Some((None, [EVERYWHERE].into()));
        }
        let withheld = epoch.withheld();
        Some((Some(epoch.at_moment(sources, workspace, &plan, moment, false)), withheld))
    }

    /// Does a little of the search of a thread's instructions, and the gaps after them, for the first or the last finding.
    pub fn search(
        &mut self,
        sources: Sources<'_>,
        (thread, positions): (ThreadId, Range<Position>),
        direction: Direction,
        watched: &[WatchedRange],
    ) -> Searched {
        let is_forward = direction == Direction::Forward;
        let nearest = if is_forward { positions.start } else { positions.end - 1 };
        let Some(epoch) = self.epoch(thread, nearest).cloned() else { return Searched::Unknown };
        if self.watch.ranges != watched {
            self.watch = Watch { ranges: watched.to_vec(), ..Watch::default() };
        }
        let part = &epoch.parts[&thread];
        let mut positions = positions.start.max(part.start)..positions.end.min(part.end);
        let in_gap = match self.search_gaps(sources, &epoch, (thread, &positions), direction) {
            Ok(found) => found,
            Err(unfinished) => return unfinished,
        };
        // A gap comes after its instruction.
        match in_gap {
            Some(found) if is_forward => positions.end = found.position,
            Some(found) => positions.start = found.position,
            None => {}
        }
        let end = if is_forward { positions.end } else { positions.start };
        let searched = match positions.is_empty() {
            true => Searched::Clear(end),
            false => self.search_traced(sources, &epoch, (thread, positions), direction),
        };
        match (searched, in_gap) {
            (Searched::Clear(reached), Some(GapFinding { position, pcs, hit, .. })) if reached == end => {
                Searched::Found { position: position - 1, hit, in_gap: Some(pcs[usize::from(!is_forward)]) }
            }
            (searched, _) => searched,
        }
    }

    /// Returns the nearest finding in the gaps after some instructions of an epoch, or else how the search for it stands.
    fn search_gaps(
        &mut self,
        sources: Sources<'_>,
        epoch: &Epoch,
        (thread, positions): (ThreadId, &Range<Position>),
        direction: Direction,
    ) -> Result<Option<GapFinding>, Searched> {
        let Some(history) = sources.histories.get(thread) else { return Ok(None) };
        let gaps = history.gaps_between(positions.start, positions.end);
        let Some((last_gap, _)) = gaps.rev().find(|(_, causes)| causes.iter().any(may_hide_instructions)) else {
            return Ok(None);
        };
        // A gap at the end of the epoch may go on through later ones.
        let has_gap = |later: &&Arc<Epoch>| later.parts.get(&thread).is_some_and(|part| part.start <= last_gap);
        let mut concerned = self
            .epochs
            .range(epoch.span.start..)
            .map(|(_, epoch)| epoch)
            .take_while(has_gap)
            .map(|epoch| epoch.span.start);
        if let Some(start) = concerned.find(|start| self.may_touch(*start) && !self.watch.scanned.contains_key(start)) {
            self.scan_from(sources, start, direction);
            return Err(Searched::Working);
        }
        let found = self.watch.in_gaps.range((thread, positions.start + 1)..=(thread, positions.end));
        let found = found.flat_map(|(_, all)| all).map(|&(start, finding)| ((finding.position, start), finding));
        let nearest = if direction == Direction::Forward {
            found.min_by_key(|(key, _)| *key)
        } else {
            found.max_by_key(|(key, _)| *key)
        };
        Ok(nearest.map(|(_, finding)| finding))
    }

    /// Does a little of the search of some instructions of an epoch.
    fn search_traced(
        &mut self,
        sources: Sources<'_>,
        epoch: &Arc<Epoch>,
        (thread, positions): (ThreadId, Range<Position>),
        direction: Direction,
    ) -> Searched {
        let (is_forward, start) = (direction == Direction::Forward, epoch.span.start);
        let place = Place {
            thread,
            instruction: if is_forward { positions.start } else { positions.end - 1 },
            is_after: false,
        };
        let all_clear = Searched::Clear(if is_forward { positions.end } else { positions.start });
        let is_in_use = self.checked.iter().any(|checked| Arc::ptr_eq(checked.epoch(), epoch));
        match self.watch.scanned.get(&start) {
            _ if !self.may_touch(start) => return all_clear,
            Some(None) => return Searched::Unknown,
            Some(Some(stretches)) if stretches.is_empty() => return all_clear,
            None if !is_in_use => {
                self.scan_from(sources, start, direction);
                return Searched::Working;
            }
            _ => {}
        }
        let Some(plan) = self.plan_of(epoch) else {
            self.prepare(sources, place);
            return Searched::Working;
        };
        let [first, last] = [positions.start, positions.end - 1].map(|position| plan.timeline.moment(thread, position));
        let (Some(first), Some(last), None) = (first, last, plan.failure) else { return Searched::Unknown };
        let stretch = epoch.stretch(if is_forward { first } else { last });
        let beyond = plan.timeline.position(thread, if is_forward { stretch.end } else { stretch.start });
        let beyond =
            beyond.map_or(all_clear, |position| Searched::Clear(position.clamp(positions.start, positions.end)));
        if matches!(self.watch.scanned.get(&start), Some(Some(stretches)) if !stretches.contains(&stretch.start)) {
            return beyond;
        }
        if self.watch.findings.as_ref().is_none_or(|(start, _)| *start != stretch.start) {
            if !self.prepare(sources, place) {
                return Searched::Working;
            }
            let watched = self.watch.ranges.clone();
            let Some((checked, workspace)) = self.take_up(sources, place).filter(|(own, _)| own.failure().is_none())
            else {
                return Searched::Unknown;
            };
            self.watch.findings =
                Some((stretch.start, checked.findings(sources, workspace, (&plan, stretch), &watched)));
        }
        let findings = self.watch.findings.as_ref().map_or(&[][..], |(_, findings)| findings);
        let index = |moment| findings.partition_point(|finding| finding.moment < moment);
        let mut found =
            findings[index(first)..index(Moment(last.0 + 1))].iter().filter_map(|&Finding { moment, hit }| {
                let (_, position) = plan.timeline.instruction(moment).filter(|(other, _)| *other == thread)?;
                Some(Searched::Found { position, hit, in_gap: None })
            });
        if is_forward { found.next() } else { found.next_back() }.unwrap_or(beyond)
    }

    /// Whether a place is in an epoch.
    pub fn has(&self, place: Place) -> bool {
        self.epoch(place.thread, place.instruction).is_some()
    }

    /// Does a little of the search for the calls of some functions in the epoch of a place, and returns them once that
    /// is done. The other cores meanwhile search the epochs before it.
    pub fn invocations(&mut self, sources: Sources<'_>, place: Place, spied: &Spied) -> Option<Vec<Invocation>> {
        let start = self.epoch(place.thread, place.instruction)?.span.start;
        if self.spying.spied != *spied {
            self.spying = Spying { spied: spied.clone(), ..Spying::default() };
        }
        if let Some(calls) = self.spying.found.remove(&start) {
            return Some(calls);
        }
        let next = Vec::from_iter(self.epochs.range(..=start).rev().take(self.workspaces.len()));
        let is_next = |start: Moment| next.iter().any(|(own, _)| **own == start);
        self.spying.spies.retain(|spy| is_next(spy.start()));
        self.spying.found.retain(|&start, _| is_next(start));
        for (start, epoch) in next {
            if !self.spying.found.contains_key(start) && self.spying.spies.iter().all(|spy| spy.start() != *start) {
                let spy = Spy::new(sources, (epoch.clone(), self.plan_of(epoch)));
                self.spying.spies.push(spy);
            }
        }
        let Spying { spies, found, .. } = &mut self.spying;
        let steps = |(spy, workspace): (&mut Spy, &mut Workspace)| {
            (0..SCAN_STEPS).find_map(|_| spy.step(sources, workspace, spied)).map(|calls| (spy.start(), calls))
        };
        found.par_extend(spies.par_iter_mut().zip(&mut self.workspaces).filter_map(steps));
        spies.retain(|spy| !found.contains_key(&spy.start()));
        found.remove(&start)
    }

    /// Whether the epoch at `start` may touch what is watched, as far as the recorder and earlier searches show.
    fn may_touch(&self, start: Moment) -> bool {
        let footprint = self.footprints.get(&start);
        self.watch.ranges.iter().filter(|watched| !watched.range.is_empty()).any(|watched| {
            self.epochs[&start].may_touch(watched) && footprint.is_none_or(|own| own.overlaps(&watched.range))
        })
    }

    /// Goes on with the scans of the epoch at `first` and of those beyond it, one on each core.
    fn scan_from(&mut self, sources: Sources<'_>, first: Moment, direction: Direction) {
        let is_open = |(start, _): &(&Moment, _)| !self.watch.scanned.contains_key(start) && self.may_touch(**start);
        let cores = self.workspaces.len();
        let next: Vec<_> = match direction {
            Direction::Forward => self.epochs.range(first..).filter(is_open).take(cores).collect(),
            Direction::Backward => self.epochs.range(..=first).rev().filter(is_open).take(cores).collect(),
        };
        let next = Vec::from_iter(next.into_iter().map(|(_, epoch)| (epoch.clone(), self.plan_of(epoch))));
        let Watch { ranges, scans, .. } = &mut self.watch;
        scans.retain(|scan| next.iter().any(|(epoch, _)| epoch.span.start == scan.start()));
        for (epoch, plan) in next {
            if scans.iter().all(|scan| scan.start() != epoch.span.start) {
                scans.push(Scan::new(sources, (epoch, plan), ranges));
            }
        }
        let steps = |(scan, workspace): (&mut Scan, &mut Workspace)| {
            (0..SCAN_STEPS).find_map(|_| scan.step(sources, workspace)).map(|result| (scan.start(), result))
        };
        let results: Vec<_> = scans.par_iter_mut().zip(&mut self.workspaces).filter_map(steps).collect();
        for (start, Scanned { stretches, footprint, in_gaps, plan }) in results {
            self.watch.scanned.insert(start, stretches);
            self.watch.scans.retain(|scan| scan.start() != start);
            for finding in in_gaps {
                self.watch.in_gaps.entry((finding.thread, finding.position)).or_default().push((start, finding));
            }
            self.footprints.insert(start, footprint);
            self.keep_plan(start, plan);
        }
    }
}
