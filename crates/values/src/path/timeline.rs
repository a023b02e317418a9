//! One order for all the instructions whose effects on memory we follow.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use etmdb_capture::system_calls::number::{CLONE, CLONE3, EXIT};
use etmdb_capture::{Entry, Journal};
use etmdb_core::ThreadId;
use etmdb_decode::{Gap, Loss};
use etmdb_history::{Histories, History, Position};

/// The point just before an instruction of a timeline. Later ones have greater numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub u64);

/// The position of each thread.
pub type Positions = BTreeMap<ThreadId, Position>;

/// Instructions of one thread, with none of any other between them.
#[derive(Clone)]
pub struct Turn {
    pub thread: ThreadId,
    pub positions: Range<Position>,
    pub start: Moment,
}

impl Turn {
    /// Returns the moment of one of its positions, or of its end.
    pub fn moment_at(&self, position: Position) -> Moment {
        Moment(self.start.0 + (position - self.positions.start))
    }

    fn end(&self) -> Moment {
        self.moment_at(self.positions.end)
    }
}

/// An order for the instructions of every thread, if the trace shows that they took turns, or else of one thread alone.
pub struct Timeline {
    turns: Vec<Turn>,
    /// The indexes of each thread's turns.
    threads: BTreeMap<ThreadId, Vec<usize>>,
    start: Moment,
}

impl Timeline {
    /// Returns the timeline of all the threads, if the order of all their instructions is certain.
    pub fn of_all(histories: &Histories) -> Option<Self> {
        let reuses = reuses_of_ids(histories.journal());
        // What a gap hides may have run between any two instructions of the other threads.
        let is_whole = |thread: ThreadId, history: &History| {
            let is_common = |gap: &Gap| matches!(gap, Gap::Lost(Loss::Wrapped) | Gap::Unsynchronised | Gap::Dropped);
            // Threads with one ID share a history, in which nothing is missing from the end of one to the next.
            let is_jump = |causes: &[Gap]| matches!(causes, [Gap::Discontinuity(_)]);
            history.lost_before().iter().all(is_common)
                && history.lost_after().is_empty()
                && history.gaps().all(|(_, causes)| causes == [Gap::MovedByDebugger] || is_jump(causes))
                && history.gaps().filter(|(_, causes)| is_jump(causes)).count()
                    <= reuses.get(&thread).copied().unwrap_or(0)
        };
        let turns = histories.turns()?;
        if histories.iter().all(|(thread, history)| is_whole(thread, history)) { Some(Self::new(turns)) } else { None }
    }

    /// Returns the timeline of one thread alone.
    pub fn of_one(thread: ThreadId, history: &History) -> Self {
        Self::new([(thread, history.first()..history.end())])
    }

    fn new(turns: impl IntoIterator<Item = (ThreadId, Range<Position>)>) -> Self {
        Self::starting_at(Moment(0), turns)
    }

    /// Returns the timeline of some turns, the first of which is at `start`.
    pub fn starting_at(start: Moment, turns: impl IntoIterator<Item = (ThreadId, Range<Position>)>) -> Self {
        let mut timeline = Self { turns: Vec::new(), threads: BTreeMap::new(), start };
        for (thread, positions) in turns.into_iter().filter(|(_, positions)| !positions.is_empty()) {
            timeline.threads.entry(thread).or_default().push(timeline.turns.len());
            timeline.turns.push(Turn { thread, positions, start: timeline.end() });
        }
        timeline
    }

    pub fn end(&self) -> Moment {
        self.turns.last().map_or(self.start, Turn::end)
    }

    pub fn has(&self, thread: ThreadId) -> bool {
        self.threads.contains_key(&thread)
    }

    pub fn threads(&self) -> impl Iterator<Item = ThreadId> {
        self.threads.keys().copied()
    }

    /// Returns the parts of a span before and after each of a thread's turns, which may be empty, and where the thread
    /// stands in them.
    pub fn pauses(&self, thread: ThreadId, span: Range<Moment>) -> Vec<(Range<Moment>, Option<Position>)> {
        let (mut pauses, mut start) = (Vec::new(), span.start);
        for turn in self.turns(span.clone()).filter(|turn| turn.thread == thread) {
            pauses.push((start..turn.start, Some(turn.positions.start)));
            start = turn.end();
        }
        pauses.push((start..span.end, self.position(thread, start)));
        pauses
    }

    /// Returns when the instruction at a position ran.
    pub fn moment(&self, thread: ThreadId, position: Position) -> Option<Moment> {
        let indexes = self.threads.get(&thread)?;
        let turn =
            &self.turns[*indexes.get(indexes.partition_point(|&index| self.turns[index].positions.end <= position))?];
        turn.positions.contains(&position).then(|| Moment(turn.start.0 + (position - turn.positions.start)))
    }

    /// Returns the instruction that a position is next to, and whether the position is after it, as only the end is.
    pub fn locate(&self, histories: &Histories, thread: ThreadId, position: Position) -> Option<(Moment, bool)> {
        let history = histories.get(thread)?;
        let is_after = position == history.end();
        if is_after && !history.has_end_stack() {
            return None;
        }
        Some((self.moment(thread, position - u64::from(is_after))?, is_after))
    }

    /// Returns the thread and the position of the instruction at a moment.
    pub fn instruction(&self, moment: Moment) -> Option<(ThreadId, Position)> {
        self.turns(moment..Moment(moment.0 + 1)).next().map(|turn| (turn.thread, turn.positions.start))
    }

    /// Returns when the threads stood at these positions, unless that was before the timeline began.
    pub fn moment_of_all(&self, positions: &Positions) -> Option<Moment> {
        let mut moment = 0;
        for (thread, indexes) in &self.threads {
            let first = self.turns[indexes[0]].positions.start;
            let position = positions.get(thread).copied().unwrap_or(Position::FIRST);
            moment += position.0.checked_sub(first.0)?;
        }
        Some(Moment(moment))
    }

    /// Returns the position of a thread's next instruction at a moment, or its end.
    pub fn position(&self, thread: ThreadId, moment: Moment) -> Option<Position> {
        let indexes = self.threads.get(&thread)?;
        let later = indexes.partition_point(|&index| self.turns[index].end() <= moment);
        let turn = &self.turns[indexes[later.min(indexes.len() - 1)]];
        Some((turn.positions.start + moment.0.saturating_sub(turn.start.0)).min(turn.positions.end))
    }

    /// Returns the turns in a span. The first and the last are cut to fit.
    pub fn turns(&self, span: Range<Moment>) -> impl Iterator<Item = Turn> {
        let turns = &self.turns[self.turns.partition_point(|turn| turn.end() <= span.start)..];
        turns.iter().take_while(move |turn| turn.start < span.end).map(move |turn| {
            let (start, end) = (turn.start.max(span.start), turn.end().min(span.end));
            let position = |moment: Moment| turn.positions.start + (moment.0 - turn.start.0);
            Turn { thread: turn.thread, positions: position(start)..position(end), start }
        })
    }
}

/// Returns how often the log shows a new thread being given the ID of one that has exited, for each such ID.
fn reuses_of_ids(journal: &Journal) -> BTreeMap<ThreadId, usize> {
    let (mut exited, mut reuses) = (BTreeSet::new(), BTreeMap::new());
    for entry in &journal.entries {
        let Entry::Syscall(call) = entry else { continue };
        let child = ThreadId(call.result as u32);
        if call.number == EXIT {
            exited.insert(call.thread);
        } else if matches!(call.number, CLONE | CLONE3) && exited.remove(&child) {
            *reuses.entry(child).or_default() += 1;
        }
    }
    reuses
}
