//! The states that a live process had at its stops, from which past values are worked out.

use std::collections::VecDeque;
use std::rc::Rc;

use etmdb_capture::ProcessState;
use etmdb_core::Architecture;
use etmdb_history::Histories;
use etmdb_live::{Copier, Process, present};
use etmdb_values::{Evidence, Snapshot, Values};

use super::{Debugger, Live, Subject};

/// A copy of memory is paid for by the trace since the last, so that stops do not cost more as the process grows.
const BYTES_PER_INSTRUCTION: usize = 8;
/// What may be spent ahead of that, on the first few stops.
const ADVANCE: usize = 64 << 20;
/// The cost of listing the process's memory, in bytes that could be copied in that time.
const OVERHEAD: usize = 4 << 20;
/// About what one takes without its copies.
const LANDMARK_SIZE: usize = 256;

#[derive(Default)]
pub(super) struct Landmarks {
    /// Oldest first, each with the memory that it adds.
    list: VecDeque<(Snapshot, usize)>,
    /// The sum of that memory, and how many of the oldest have lost their copies.
    changes: usize,
    emptied: usize,
    copier: Copier,
    debt: usize,
    /// The sum of the threads' instruction numbers when the debt was last worked out.
    instructions: u64,
    /// Whether GDB has changed the process since it stopped.
    is_edited: bool,
    /// Kept for when the process has ended.
    auxv: Vec<u8>,
}

impl Landmarks {
    pub fn bytes(&self) -> u64 {
        (self.changes + self.copier.cost + self.list.len() * LANDMARK_SIZE) as u64
    }

    fn copy(&mut self, process: &mut dyn Process, limit: u64) -> (Option<Rc<ProcessState>>, usize) {
        let (state, size) = self.copier.copy(process, usize::try_from(limit).unwrap_or(usize::MAX));
        // The first is counted apart, since its pages live on in the later ones.
        let size = if self.list.is_empty() { 0 } else { size };
        self.debt += self.copier.cost + OVERHEAD;
        self.changes += size;
        (Some(Rc::new(state)), size)
    }

    fn add(&mut self, process: &mut dyn Process, histories: &Histories, limit: u64) {
        let (state, size) = self.copy(process, limit);
        self.auxv = process.auxv().unwrap_or_default();
        self.list.push_back((Snapshot::now(histories, state), size));
        self.trim(limit);
    }

    /// Drops the oldest copies. A landmark stays, since GDB may have changed the process there.
    fn trim(&mut self, limit: u64) {
        while self.changes as u64 > limit
            && let Some((landmark, own)) = self.list.get_mut(self.emptied)
        {
            (self.changes, self.emptied) = (self.changes - std::mem::take(own), self.emptied + 1);
            (landmark.arrival, landmark.departure) = (None, None);
        }
    }

    /// One goes only when no history starts before the next. Until then a thread that has kept more than the others
    /// needs it, since GDB may have changed that thread there.
    fn drop_before(&mut self, histories: &Histories) {
        let precedes_all = |(landmark, _): &(Snapshot, usize)| {
            histories.iter().all(|(id, history)| landmark.positions.get(&id).is_none_or(|&at| at <= history.first()))
        };
        while self.list.get(1).is_some_and(precedes_all)
            && let Some((_, own)) = self.list.pop_front()
        {
            (self.changes, self.emptied) = (self.changes - own, self.emptied.saturating_sub(1));
        }
    }
}

impl Live {
    fn has_values(&self) -> bool {
        self.recording.is_some() && self.process.architecture() != Architecture::Arm
    }
}

impl Debugger {
    /// The limit on one copy, and on what the copies have that is not in the oldest. So all take half of the history's.
    fn copy_limit(&self) -> u64 {
        self.history_limit() / 4
    }

    /// To be called before GDB changes a register or memory.
    pub(super) fn note_edit(&mut self) {
        let limit = self.copy_limit();
        self.client.values = None;
        if let Subject::Live(live) = &mut self.subject
            && live.has_values()
            && !std::mem::replace(&mut self.landmarks.is_edited, true)
        {
            self.landmarks.add(&mut *live.process, &self.histories, limit);
        }
    }

    /// To be called before the process runs.
    pub(super) fn note_departure(&mut self) {
        let limit = self.copy_limit();
        (self.client.values, self.client.births) = (None, None);
        let (Subject::Live(live), landmarks) = (&mut self.subject, &mut self.landmarks) else { return };
        let instructions = self.histories.iter().map(|(_, history)| history.end().0).sum::<u64>();
        let new = instructions.saturating_sub(std::mem::replace(&mut landmarks.instructions, instructions));
        landmarks.debt = landmarks.debt.saturating_sub((new as usize).saturating_mul(BYTES_PER_INSTRUCTION));
        landmarks.drop_before(&self.histories);
        if !live.has_values() {
            *landmarks = Landmarks::default();
        } else if std::mem::take(&mut landmarks.is_edited) && !landmarks.list.is_empty() {
            let (state, size) = landmarks.copy(&mut *live.process, limit);
            landmarks
                .list
                .back_mut()
                .into_iter()
                .for_each(|(landmark, own)| (landmark.departure, *own) = (state.clone(), *own + size));
            landmarks.emptied = landmarks.emptied.min(landmarks.list.len() - 1);
            landmarks.trim(limit);
        } else if landmarks.list.is_empty() || new > 0 && landmarks.debt <= ADVANCE {
            landmarks.add(&mut *live.process, &self.histories, limit);
        }
    }

    /// With the histories that they are of.
    pub(super) fn values(&mut self) -> (&mut Values, &Histories) {
        if self.client.values.is_none() {
            let evidence = self.evidence();
            self.client.values = Some(Values::new(&self.histories, evidence));
        }
        (self.client.values.as_mut().expect("they have just been made"), &self.histories)
    }

    fn evidence(&mut self) -> Evidence {
        let (live, now) = match (&mut self.subject, &mut self.ended) {
            (Subject::Live(live), _) => {
                let now = present(&mut *live.process);
                (live, Some(Rc::new(now)))
            }
            (Subject::File(_), Some((live, _))) => (live, None),
            (Subject::File(file), None) => return file.evidence.clone(),
        };
        let kept = self.landmarks.list.iter().map(|(landmark, _)| landmark.clone());
        let is_hidden = |&thread: &_| !live.traces(thread) || !self.settings.trace.filter.is_empty();
        Evidence {
            snapshots: kept.chain([Snapshot::now(&self.histories, now)]).collect(),
            has_hidden_threads: live.names.len() > 1 && live.names.keys().any(is_hidden),
            has_hidden_edits: false,
            log: live.process.syscall_log(),
            unstable: live.process.unstable_memory(),
            overwritten: Default::default(),
            is_process: true,
            auxv: self.landmarks.auxv.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use etmdb_capture::Journal;
    use etmdb_core::ThreadId;
    use etmdb_history::{Attribution, Position};

    use super::*;

    /// How many of the landmarks stay. Each list has a position for each thread, from the first.
    fn kept(stops: &[&[u64]], starts: &[u64]) -> usize {
        let ids = || (1..).map(ThreadId);
        let mut histories = Histories::new(Attribution::ByContext);
        histories.replay(&Journal { first_numbers: ids().zip(starts.iter().copied()).collect(), entries: Vec::new() });
        let landmark = |stop: &&[u64]| {
            let positions = ids().zip(stop.iter().copied().map(Position)).collect();
            (Snapshot { positions, arrival: None, departure: None }, 0)
        };
        let mut landmarks = Landmarks { list: stops.iter().map(landmark).collect(), ..Landmarks::default() };
        landmarks.drop_before(&histories);
        landmarks.list.len()
    }

    #[test]
    fn a_landmark_from_before_any_thread_ran_goes_with_the_oldest_history() {
        let stops: [&[u64]; 4] = [&[], &[10], &[20], &[30]];
        assert_eq!([1, 10, 25].map(|start| kept(&stops, &[start])), [4, 3, 2]);
    }

    #[test]
    fn a_landmark_stays_while_any_thread_has_history_around_it() {
        let stops: [&[u64]; 3] = [&[10, 10], &[20, 20], &[30, 30]];
        assert_eq!([[5, 99], [20, 99], [30, 99]].map(|starts| kept(&stops, &starts)), [3, 2, 1]);
    }
}
