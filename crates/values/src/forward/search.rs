//! Finds out which stretches of an epoch touch some watched memory.

use std::collections::BTreeSet;
use std::sync::Arc;

use etmdb_capture::EVERYWHERE;
use etmdb_core::Address;
use etmdb_history::Position;
use rangemap::RangeSet;

use super::check::{Check, Progress};
use super::epoch::{Epoch, Sources};
use super::memory::{GapFinding, WatchedRange};
use super::plan::Plan;
use super::replay::Replay;
use super::runner::Workspace;
use crate::path::Moment;
use crate::state::PageCounter;

/// How far a search has come.
pub enum Searched {
    /// It has done some work, and has nothing to show yet.
    Working,
    /// There is no finding on the way to this position.
    Clear(Position),
    /// The instruction at a position has touched the range with the index `hit`, or without one, may have touched any.
    /// With `in_gap`, it was the instruction at that address in the gap after it.
    Found { position: Position, hit: Option<usize>, in_gap: Option<Address> },
    /// The epoch cannot be replayed.
    Unknown,
}

/// What a scan has learnt of an epoch.
pub struct Scanned {
    /// The starts of the stretches with findings, or `None` if the epoch cannot be replayed.
    pub stretches: Option<BTreeSet<Moment>>,
    /// All the memory that the epoch may have touched.
    pub footprint: RangeSet<u64>,
    pub in_gaps: Vec<GapFinding>,
    pub plan: Arc<Plan>,
}

/// A check that notes the accesses to some memory, and keeps no checkpoints.
pub struct Scan {
    check: Check,
    stretches: BTreeSet<Moment>,
    watched: Vec<WatchedRange>,
}

impl Scan {
    pub fn new(sources: Sources<'_>, epoch: (Arc<Epoch>, Option<Arc<Plan>>), watched: &[WatchedRange]) -> Self {
        let check = Check::new(sources, epoch, watched, &PageCounter::default());
        Self { check, stretches: BTreeSet::new(), watched: watched.to_vec() }
    }

    pub fn start(&self) -> Moment {
        self.check.replay.epoch.span.start
    }

    /// Runs one stretch. Returns the result after the last.
    pub fn step(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Option<Scanned> {
        let progress = self.check.step(sources, workspace);
        let (Replay { memory, epoch, gap_findings, .. }, plan) = (&mut self.check.replay, self.check.plan.clone()?);
        match progress {
            Progress::Planning if plan.failure.is_none() => None,
            Progress::Ran(stretch) => {
                let mut findings = memory.take_findings();
                plan.qualify(&mut findings, &stretch, &self.watched);
                if !findings.is_empty() {
                    self.stretches.insert(stretch.start);
                }
                None
            }
            Progress::Restarted => {
                self.stretches.clear();
                None
            }
            Progress::Passed => {
                // The kernel's work just before the snapshot counts as the last instruction's.
                if !memory.take_findings().is_empty() {
                    self.stretches.insert(epoch.stretch(Moment(epoch.span.end.0 - 1)).start);
                }
                let mut footprint: RangeSet<u64> = memory.touched.union(&memory.swept).collect();
                footprint
                    .extend(plan.concurrency.iter().flat_map(|own| &own.wavering).map(|access| access.range.clone()));
                let (stretches, in_gaps) = (Some(std::mem::take(&mut self.stretches)), std::mem::take(gap_findings));
                Some(Scanned { stretches, footprint, in_gaps, plan })
            }
            Progress::Planning | Progress::Failed(_) => {
                Some(Scanned { stretches: None, footprint: [EVERYWHERE].into(), in_gaps: Vec::new(), plan })
            }
        }
    }
}
