//! The epochs of one timeline: those in use, and the search through the others.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::EVERYWHERE;
use etmdb_history::Direction;
use rangemap::RangeSet;
use rayon::iter::{IndexedParallelIterator, IntoParallelRefMutIterator, ParallelIterator};

use super::checked_epoch::{CheckedEpoch, Present};
use super::epoch::{Epoch, Sources};
use super::loss::Loss;
use super::memory::{Finding, WatchedRange};
use super::replay::Workspace;
use super::search::{Scan, Scanned, Searched};
use crate::evidence::Intervals;
use crate::path::Moment;
use crate::state::PageCounter;

/// How many checked epochs are kept.
const EPOCHS: usize = 2;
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
    /// The start of the last stretch that was searched, and its findings.
    findings: Option<(Moment, Vec<Finding>)>,
}

/// Replays the epochs of a timeline on demand.
pub struct Engine {
    /// The epochs, by their starts.
    epochs: BTreeMap<Moment, Arc<Epoch>>,
    /// The epochs in use, with the most recently used last.
    checked: Vec<CheckedEpoch>,
    /// [`Scanned::footprint`], by the start of each epoch that has ever been scanned.
    footprints: BTreeMap<Moment, RangeSet<u64>>,
    watch: Watch,
    /// A workspace for each core.
    workspaces: Vec<Workspace>,
    pages: PageCounter,
}

impl Engine {
    /// Returns `None` if no part of the timeline can be replayed.
    pub fn new(Sources { histories, evidence, timeline }: Sources<'_>) -> Option<Self> {
        let is_aarch32 = histories.iter().any(|(_, history)| history.is_aarch32());
        if is_aarch32 || evidence.unstable.is_none() || evidence.has_hidden_threads || evidence.has_hidden_edits {
            return None;
        }
        let intervals = Intervals::new(timeline, evidence);
        let epochs = intervals.all(evidence).filter_map(|interval| Epoch::new(&interval, evidence));
        let epochs: BTreeMap<_, _> = epochs.map(|epoch| (epoch.span.start, Arc::new(epoch))).collect();
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MOST_CORES);
        let signature_bits = epochs.values().next()?.processor.signature_bits;
        Some(Self {
            workspaces: (0..cores.min(epochs.len())).map(|_| Workspace::new(signature_bits)).collect(),
            epochs,
            checked: Vec::new(),
            footprints: BTreeMap::new(),
            watch: Watch::default(),
            pages: PageCounter::default(),
        })
    }

    fn epoch(&self, moment: Moment) -> Option<&Arc<Epoch>> {
        self.epochs.range(..=moment).next_back().map(|(_, epoch)| epoch).filter(|epoch| moment < epoch.span.end)
    }

    /// Returns the epoch of an instruction, unless it has none, and the workspace to replay it with.
    fn take_up(&mut self, sources: Sources<'_>, moment: Moment) -> Option<(&mut CheckedEpoch, &mut Workspace)> {
        match self.checked.iter().position(|checked| checked.epoch().span.contains(&moment)) {
            Some(index) => self.checked[index..].rotate_left(1),
            None => {
                let epoch = self.epoch(moment)?.clone();
                self.checked.drain(..self.checked.len().saturating_sub(EPOCHS - 1));
                self.checked.push(CheckedEpoch::new(sources, epoch, &self.pages));
            }
        }
        Some((self.checked.last_mut()?, self.workspaces.first_mut()?))
    }

    /// Does a little of the check of an instruction's epoch. Returns true when there is no more to do.
    pub fn prepare(&mut self, sources: Sources<'_>, moment: Moment) -> bool {
        self.take_up(sources, moment).is_none_or(|(epoch, workspace)| epoch.check(sources, workspace, moment))
    }

    /// Returns the epoch of an instruction, checked, and the workspace to replay it with.
    fn checked(&mut self, sources: Sources<'_>, moment: Moment) -> Option<(&mut CheckedEpoch, &mut Workspace)> {
        while !self.prepare(sources, moment) {}
        self.take_up(sources, moment)
    }

    /// Returns the process just before or just after an instruction, or why nothing is known of it.
    ///
    /// Returns `None` if the instruction is in no epoch.
    pub fn at(&mut self, sources: Sources<'_>, moment: Moment, is_after: bool) -> Option<Result<Present<'_>, Loss>> {
        let (epoch, workspace) = self.checked(sources, moment)?;
        Some(epoch.at(sources, workspace, Moment(moment.0 + u64::from(is_after)), !is_after))
    }

    /// Returns the process just before an instruction, for a caller that will next ask about a later one.
    pub fn in_passing(&mut self, sources: Sources<'_>, moment: Moment) -> Option<Present<'_>> {
        let (epoch, workspace) = self.checked(sources, moment)?;
        epoch.run_on(sources, workspace, moment);
        epoch.at(sources, workspace, moment, true).ok()
    }

    /// Returns the process before an instruction and before the kernel's work for it, and the memory that is not to be
    /// trusted anywhere in its epoch.
    pub fn start_of(&mut self, sources: Sources<'_>, moment: Moment) -> Option<(Option<Present<'_>>, RangeSet<u64>)> {
        let (epoch, workspace) = self.checked(sources, moment)?;
        let withheld = if epoch.failure().is_some() { [EVERYWHERE].into() } else { epoch.withheld() };
        Some((epoch.at(sources, workspace, moment, false).ok(), withheld))
    }

    /// Does a little of the search of `span` for the first or the last finding that is `wanted`.
    pub fn search(
        &mut self,
        sources: Sources<'_>,
        (span, direction): (Range<Moment>, Direction),
        watched: &[WatchedRange],
        wanted: impl Fn(Moment) -> bool,
    ) -> Searched {
        let is_forward = direction == Direction::Forward;
        let nearest = if is_forward { span.start } else { Moment(span.end.0 - 1) };
        let beyond = |passed: &Range<Moment>| Searched::Clear(if is_forward { passed.end } else { passed.start });
        let Some(epoch) = self.epoch(nearest).cloned() else { return Searched::Unknown };
        if self.watch.ranges != watched {
            self.watch = Watch { ranges: watched.to_vec(), ..Watch::default() };
        }
        if !self.may_touch(epoch.span.start) {
            return beyond(&epoch.span);
        }
        let stretch = epoch.stretch(nearest);
        let is_in_use = self.checked.iter().any(|checked| Arc::ptr_eq(checked.epoch(), &epoch));
        match self.watch.scanned.get(&epoch.span.start) {
            Some(None) => return Searched::Unknown,
            Some(Some(stretches)) if !stretches.contains(&stretch.start) => return beyond(&stretch),
            None if !is_in_use => {
                self.scan_from(sources, epoch.span.start, direction);
                return Searched::Working;
            }
            _ => {}
        }
        if self.watch.findings.as_ref().is_none_or(|(start, _)| *start != stretch.start) {
            if !self.prepare(sources, nearest) {
                return Searched::Working;
            }
            let Some((checked, workspace)) = self.take_up(sources, nearest).filter(|(own, _)| own.failure().is_none())
            else {
                return Searched::Unknown;
            };
            let findings = checked.findings(sources, workspace, stretch.clone(), watched);
            self.watch.findings = Some((stretch.start, findings));
        }
        let findings = self.watch.findings.as_ref().map_or(&[][..], |(_, findings)| findings);
        let index = |moment| findings.partition_point(|finding| finding.moment < moment);
        let mut found = findings[index(span.start)..index(span.end)].iter().filter(|finding| wanted(finding.moment));
        let found = if is_forward { found.next() } else { found.next_back() };
        found.map_or(beyond(&stretch), |&finding| Searched::Found(finding))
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
        let Watch { ranges, scans, scanned, .. } = &mut self.watch;
        scans.retain(|scan| next.iter().any(|(start, _)| **start == scan.start()));
        for (start, epoch) in next {
            if scans.iter().all(|scan| scan.start() != *start) {
                scans.push(Scan::new(sources, epoch.clone(), ranges));
            }
        }
        let steps = |(scan, workspace): (&mut Scan, &mut Workspace)| {
            (0..SCAN_STEPS).find_map(|_| scan.step(sources, workspace)).map(|result| (scan.start(), result))
        };
        let results: Vec<_> = scans.par_iter_mut().zip(&mut self.workspaces).filter_map(steps).collect();
        for (start, Scanned { stretches, footprint }) in results {
            scanned.insert(start, stretches);
            self.footprints.insert(start, footprint);
        }
        scans.retain(|scan| !scanned.contains_key(&scan.start()));
    }
}
