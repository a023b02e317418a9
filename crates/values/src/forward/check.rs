//! Replays a whole epoch, to learn how much of the replay can be trusted.

use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::system_calls::Doubt;
use rangemap::{RangeMap, RangeSet};

use super::epoch::{Epoch, Sources};
use super::loss::Cause;
use super::memory::{PAGE, WatchedRange, page_range};
use super::process::Checkpoint;
use super::replay::{Replay, Workspace};
use crate::path::{Moment, is_svc};
use crate::semantics::Reg;
use crate::state::{PageCounter, to_register_file};

/// How many times an epoch is replayed, each time with more memory withheld, before it is given up.
const ROUNDS: u32 = 3;
/// How many separate ranges may be withheld.
const MOST_WITHHELD: usize = 1 << 16;

/// What one step of a [`Check`] has come to.
pub enum Progress {
    /// It has run this stretch, and will go on.
    Ran(Range<Moment>),
    /// Something has written unseen. It has withheld that memory, and starts again.
    Restarted,
    /// The replay agrees with the trace, the log and the next snapshot.
    Passed,
    /// The replay went wrong at this moment or before, and no memory can be blamed.
    Failed(Moment),
}

/// A replay of an epoch from its start to its end.
pub struct Check {
    pub replay: Replay,
    withheld: RangeMap<u64, Cause>,
    watched: Vec<WatchedRange>,
    pages: PageCounter,
    round: u32,
}

impl Check {
    pub fn new(sources: Sources<'_>, epoch: Arc<Epoch>, watched: &[WatchedRange], pages: &PageCounter) -> Self {
        let changed_files = sources.evidence.unstable.iter().flat_map(|unstable| unstable.changed_files.iter());
        let withheld: RangeMap<_, _> =
            changed_files.map(|range| (range.clone(), Cause::Memory(Doubt::ChangedFile))).collect();
        let first = Checkpoint::first(&epoch, &sources.evidence.syscalls, withheld.clone(), pages);
        let mut replay = Replay::new(epoch, first);
        replay.memory.watch(watched);
        Self { replay, withheld, watched: watched.to_vec(), pages: pages.clone(), round: 1 }
    }

    /// Runs the next stretch, or judges the replay if there is none.
    pub fn step(&mut self, sources: Sources<'_>, workspace: &mut Workspace) -> Progress {
        let replay = &mut self.replay;
        if replay.moment < replay.epoch.span.end {
            let stretch = replay.epoch.stretch(replay.moment);
            replay.run_to(sources, workspace, stretch.end);
            return Progress::Ran(stretch);
        }
        replay.settle(sources);
        let unseen = unseen_writes(replay);
        let divergence = replay.divergence.or_else(|| (!registers_agree(sources, replay)).then_some(replay.moment));
        if unseen.is_empty() {
            return divergence.map_or(Progress::Passed, Progress::Failed);
        }
        self.withheld.extend(unseen.into_iter().map(|range| (range, Cause::UnseenWrite)));
        if self.round == ROUNDS || self.withheld.len() > MOST_WITHHELD {
            return Progress::Failed(divergence.unwrap_or(replay.moment));
        }
        let epoch = replay.epoch.clone();
        let first = Checkpoint::first(&epoch, &sources.evidence.syscalls, self.withheld.clone(), &self.pages);
        self.replay = Replay::new(epoch, first);
        self.replay.memory.watch(&self.watched);
        self.round += 1;
        Progress::Restarted
    }
}

/// Returns the words that a finished replay has used, and that the next snapshot has otherwise.
fn unseen_writes(replay: &mut Replay) -> RangeSet<u64> {
    let Some(arrival) = &replay.epoch.arrival else { return RangeSet::new() };
    let touched = replay.memory.touched.clone();
    let contents = replay.memory.contents();
    let pages = touched.into_iter().flat_map(|range| range.step_by(PAGE));
    let differences = pages.flat_map(|page| contents.differences(page_range(page), arrival));
    differences.map(|address| address & !7..(address & !7).saturating_add(8)).collect()
}

/// Whether the registers of a finished replay are those of the next snapshot.
fn registers_agree(sources: Sources<'_>, replay: &Replay) -> bool {
    let Some(arrival) = &replay.epoch.arrival else { return true };
    arrival.threads.iter().all(|(id, theirs)| {
        let Some(thread) = replay.threads.named.get(id) else { return true };
        // A call that is to be restarted has its number and first argument back.
        let code = sources.histories.latest_code(*id);
        let is_at_call =
            thread.call.is_some() || thread.next.is_some_and(|next| is_svc(&code, next - 4) || is_svc(&code, next));
        let (ours, theirs) = (thread.registers.to_file(), to_register_file(theirs));
        let mut compared = Reg::all().filter(|&register| !is_at_call || register != Reg::x(0) && register != Reg::x(8));
        compared.all(|register| !ours[register.index()].differs_from(theirs[register.index()]))
    })
}
