//! Finds out which stretches of an epoch touch some watched memory.

use std::collections::BTreeSet;
use std::sync::Arc;

use etmdb_capture::EVERYWHERE;
use rangemap::RangeSet;

use super::check::{Check, Progress};
use super::epoch::{Epoch, Sources};
use super::memory::{Finding, WatchedRange};
use super::replay::{Replay, Workspace};
use crate::path::Moment;
use crate::state::PageCounter;

/// How far a search has come.
pub enum Searched {
    /// It has done some work, and has nothing to show yet.
    Working,
    /// There is no finding on the way to this moment.
    Clear(Moment),
    Found(Finding),
    /// The epoch cannot be replayed.
    Unknown,
}

/// What a scan has learnt of an epoch.
pub struct Scanned {
    /// The starts of the stretches with findings, or `None` if the epoch cannot be replayed.
    pub stretches: Option<BTreeSet<Moment>>,
    /// All the memory that the epoch may have touched.
    pub footprint: RangeSet<u64>,
}

/// A check that notes the accesses to some memory, and keeps no checkpoints.
pub struct Scan {
    check: Check,
    stretches: BTreeSet<Moment>,
}

impl Scan {
    pub fn new(sources: Sources<'_>, epoch: Arc<Epoch>, watched: &[WatchedRange]) -> Self {
        Self { check: Check::new(sources, epoch, watched, &PageCounter::default()), stretches: BTreeSet::new() }
    }

    pub fn start(&self) -> Moment {
        self.check.replay.epoch.span.start
    }

    /// Runs one stretch. Returns the result after the last.
    pub fn step(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Option<Scanned> {
        let progress = self.check.step(sources, workspace);
        let Replay { memory, epoch, .. } = &mut self.check.replay;
        match progress {
            Progress::Ran(stretch) => {
                if !memory.take_findings().is_empty() {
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
                let footprint = memory.touched.union(&memory.swept).collect();
                Some(Scanned { stretches: Some(std::mem::take(&mut self.stretches)), footprint })
            }
            Progress::Failed(_) => Some(Scanned { stretches: None, footprint: [EVERYWHERE].into() }),
        }
    }
}
