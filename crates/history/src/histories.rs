//! Shares decoded trace out among the threads' histories.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, Weak};

use etmdb_capture::{
    Capture, ContradictedFile, Entry, InstructionNumbers, Journal, Period, ProcessFacts, ProcessState,
};
use etmdb_core::{Address, ThreadId};
use etmdb_decode::{Chunk, Decoded, Gap, Loss, ParallelDecoder, TraceId};
use etmdb_image::AddressSpace;

use super::budget::Budget;
use super::contradictions::Contradictions;
use super::course::{self, Course, Parts};
use super::order::{self, Item};
use super::snapshot_budget::SnapshotBudget;
use super::summariser::Summariser;
use super::summary::{Content, PendingTimestamps, Piece, SegmentSummary};
use super::time_slices::{LossInterval, TimeSlice, TimeSlicer};
use super::{History, Position, turns};

/// Linux gives this ID to the idle task of every CPU, so it is no one thread.
const IDLE: ThreadId = ThreadId(0);

/// What counts as a thread.
#[derive(Clone, Debug)]
pub enum Attribution {
    /// The context ID, or else the thread that the chunk names.
    ByContext,
    /// Each of these sources, whatever ran on it. Other sources are left out.
    BySource(BTreeMap<TraceId, ThreadId>),
}

/// Code that the trace went through but that we do not have.
#[derive(Clone, Copy, Debug)]
pub struct MissingCode {
    /// The first address in it that the trace gave.
    pub first_address: Address,
    /// How many times the trace gave an address in it.
    pub visits: u64,
}

/// The history of every thread in a trace.
pub struct Histories {
    attribution: Attribution,
    threads: BTreeMap<ThreadId, History>,
    /// The code that we lack, by the name of its file where that is known.
    missing: BTreeMap<Option<Arc<str>>, MissingCode>,
    contradictions: Contradictions,
    /// What was lost while no thread was known, for the threads that are still to appear.
    lost: Vec<Gap>,
    /// The period of the last such loss.
    lost_in: Range<u64>,
    /// Whether the last run of several CPUs wrapped a buffer that any thread may have written to.
    has_wrapped: bool,
    /// How many instructions ran in no known thread.
    unattributed: u64,
    journal: Journal,
    budget: Budget,
    snapshots: SnapshotBudget,
    /// The version of the code in the newest entry.
    version: u64,
    jobs: NonZeroUsize,
    /// The decoder, which is kept from stop to stop for its cache of blocks.
    worker: Option<Box<ParallelDecoder<Summariser>>>,
    timestamps: PendingTimestamps,
    /// When the trace that is being added was made. This clock only orders the chunks, and has no unit.
    period: Range<u64>,
    /// The time of each snapshot, by that clock.
    snapshot_times: Vec<(Weak<ProcessState>, u64)>,
}

impl Histories {
    /// Makes histories with no threads yet.
    pub fn new(attribution: Attribution) -> Self {
        Self {
            attribution,
            threads: BTreeMap::new(),
            missing: BTreeMap::new(),
            contradictions: Contradictions::default(),
            lost: Vec::new(),
            lost_in: 0..0,
            has_wrapped: false,
            unattributed: 0,
            journal: Journal::default(),
            budget: Budget::default(),
            snapshots: SnapshotBudget::default(),
            version: 0,
            jobs: NonZeroUsize::MIN,
            worker: None,
            timestamps: PendingTimestamps::default(),
            period: 0..0,
            snapshot_times: Vec::new(),
        }
    }

    /// Decodes with this many threads, which changes nothing but the speed.
    pub fn with_jobs(self, jobs: NonZeroUsize) -> Self {
        Self { jobs, ..self }
    }

    /// Returns a thread's history, if it has one.
    pub fn get(&self, thread: ThreadId) -> Option<&History> {
        self.threads.get(&thread)
    }

    /// Returns each thread's history, in the order of their IDs.
    pub fn iter(&self) -> impl Iterator<Item = (ThreadId, &History)> {
        self.threads.iter().map(|(&thread, history)| (thread, history))
    }

    /// Returns the code at the end of a thread's history. A thread with no history takes that of the others.
    pub fn latest_code(&self, thread: ThreadId) -> Arc<AddressSpace> {
        let mut all = self.get(thread).into_iter().chain(self.threads.values());
        all.find_map(|history| history.space_at(history.end())).cloned().unwrap_or_else(|| AddressSpace::new([]))
    }

    /// Returns the code that the trace went through but that we lack, by the name of its file where that is known.
    pub fn missing_code(&self) -> impl Iterator<Item = (Option<&str>, MissingCode)> {
        self.missing.iter().map(|(file, &missing)| (file.as_deref(), missing))
    }

    /// Returns how many instructions ran in no known thread.
    pub fn unattributed(&self) -> u64 {
        self.unattributed
    }

    /// Returns whether the trace has contradicted the code anywhere.
    pub fn has_contradictions(&self) -> bool {
        !self.contradictions.is_empty()
    }

    /// Returns the files of `capture` that the trace contradicts, the worst first.
    pub fn contradicted_files(&self, capture: &Capture) -> Vec<ContradictedFile> {
        self.contradictions.files(capture, &Vec::from_iter(self.threads.values()))
    }

    /// Returns the threads' instructions in the order in which they ran, if they are all in one stream of trace.
    pub fn turns(&self) -> Option<Vec<(ThreadId, Range<Position>)>> {
        turns::in_trace_order(&self.journal, self.iter())
    }

    /// Returns the course of these parts of the histories, which lie between two snapshots. The second may be the end.
    pub fn course(&self, parts: &Parts, snapshots: [Option<&Arc<ProcessState>>; 2]) -> Course {
        let [start, end] = snapshots.map(|state| {
            let is_it = |(own, _): &&(Weak<_>, u64)| state.is_some_and(|state| own.as_ptr() == Arc::as_ptr(state));
            self.snapshot_times.iter().find(is_it).map(|&(_, time)| time)
        });
        let parts = parts.iter().filter_map(|(&thread, part)| Some((thread, self.get(thread)?, part.clone())));
        course::of(parts, start.unwrap_or(0)..end.unwrap_or(u64::MAX))
    }

    /// Drops the histories of the threads that are not to be kept. The journal keeps their trace.
    pub fn retain(&mut self, mut keep: impl FnMut(ThreadId) -> bool) {
        self.threads.retain(|&thread, _| keep(thread));
    }

    /// Returns the thread's history, which is empty if it is new.
    pub fn thread(&mut self, thread: ThreadId) -> &mut History {
        self.budget.note_change(thread);
        self.threads.entry(thread).or_insert_with(|| {
            let mut history = History::starting_at(Position::FIRST);
            for gap in &self.lost {
                history.note_loss(self.lost_in.clone());
                history.add_gap(gap.clone(), None);
            }
            history
        })
    }

    /// Forgets all history so far. Instruction numbers go on from where they were.
    pub fn restart(&mut self) {
        for history in self.threads.values_mut() {
            history.restart();
        }
        self.lost.clear();
        self.contradictions = Contradictions::default();
        self.budget = Budget::default();
        self.snapshots = SnapshotBudget::default();
        let facts = std::mem::take(&mut self.journal.facts);
        self.journal = Journal { first_numbers: self.ends(), facts, ..Journal::default() };
    }

    /// Forgets all history where a buffer has wrapped, but not how the process's memory was mapped.
    fn restart_after_wrap(&mut self) {
        for entry in std::mem::take(&mut self.journal.entries) {
            self.journal.note_dropped(&entry);
        }
        let earlier_areas = std::mem::take(&mut self.journal.earlier_areas);
        self.restart();
        self.journal.earlier_areas = earlier_areas;
    }

    /// Returns where each thread's history ends.
    pub fn ends(&self) -> InstructionNumbers {
        self.iter().map(|(thread, history)| (thread, history.end().0)).collect()
    }

    /// Decodes chunks, each of which must be newer than those before it.
    pub fn append(&mut self, chunks: &[Chunk]) {
        self.append_with(chunks, |_| {});
    }

    fn append_with(&mut self, chunks: &[Chunk], mut before_each: impl FnMut(&mut Self)) {
        let only = match &self.attribution {
            Attribution::BySource(sources) if sources.len() == 1 => sources.keys().next().copied(),
            _ => None,
        };
        let mut thread = None;
        self.decode(chunks, only, false, |this, part| match part {
            Decoded::Chunk(index) => {
                before_each(this);
                this.period = this.period.end..this.period.end + 1;
                thread = chunks[index].thread;
                if let Some(loss) = chunks[index].loss {
                    let loser = match this.attribution {
                        Attribution::ByContext => thread,
                        Attribution::BySource(_) => None,
                    };
                    this.record_loss(Gap::Lost(loss), loser);
                }
            }
            Decoded::Segment(summary) => {
                for piece in summary.pieces {
                    this.join(piece, thread);
                }
            }
        });
    }

    fn decode(
        &mut self,
        chunks: &[Chunk],
        only: Option<TraceId>,
        finds_time_slices: bool,
        mut each: impl FnMut(&mut Self, Decoded<SegmentSummary>),
    ) {
        let chunks: Vec<_> = chunks.iter().cloned().map(Arc::new).collect();
        let mut worker = self.worker.take().unwrap_or_default();
        worker.reducer.finds_time_slices = finds_time_slices;
        let mut follows_loss = false;
        worker.decode(&chunks, only, self.jobs, |mut part| {
            match &mut part {
                Decoded::Chunk(index) => follows_loss = chunks[*index].loss.is_some(),
                // Such a timestamp dates the loss, and none of its source's instructions.
                Decoded::Segment(summary) if follows_loss && summary.pieces.is_empty() => {}
                Decoded::Segment(summary) => self.timestamps.carry(summary),
            }
            each(self, part);
        });
        self.worker = Some(worker);
    }

    /// Adds to a live history, and notes that in its journal.
    pub fn apply(&mut self, entry: Entry) {
        self.apply_all(&[entry]);
    }

    fn apply_all(&mut self, entries: &[Entry]) {
        // One thread's trace is all decoded in one go, so that the jobs can share it out.
        let is_together = |entry: &Entry| matches!(entry, Entry::Together(..));
        for group in entries.chunk_by(|a, b| !is_together(a) && !is_together(b)) {
            let alone = group.iter().filter(|entry| !is_together(entry));
            let chunks: Vec<_> = alone.flat_map(Entry::chunks).cloned().collect();
            let mut rest = group.iter();
            if !chunks.is_empty() {
                self.append_with(&chunks, |this| this.apply_up_to_trace(&mut rest));
            }
            self.apply_up_to_trace(&mut rest);
        }
    }

    /// Applies entries up to and including the next [`Entry::Trace`], whose chunk the caller then decodes.
    fn apply_up_to_trace(&mut self, entries: &mut std::slice::Iter<'_, Entry>) {
        for entry in entries {
            if entry.restarts() {
                self.restart_after_wrap();
            }
            if let Entry::Snapshot { state, .. } = entry
                && entry.starts_epoch()
                && self.journal.has_only_a_loss()
            {
                self.start_after_dropped_epochs(state.threads.keys().copied());
            }
            self.count(entry);
            let mut placed = entry.clone();
            if let Entry::Snapshot { at, .. } | Entry::Edit { at } = &mut placed {
                *at = self.ends();
            }
            self.journal.push(placed);
            if let Entry::Snapshot { state, .. } = entry {
                self.snapshot_times.retain(|(state, _)| state.strong_count() > 0);
                self.snapshot_times.push((Arc::downgrade(state), self.period.end));
            }
            match entry {
                Entry::Trace(_) => return,
                Entry::Together(chunks, periods) => self.append_concurrent(chunks, periods, |_| true),
                Entry::Stop { thread, pc, code } => self.stop(*thread, *pc, code),
                Entry::Moved(thread) => self.thread(*thread).add_gap(Gap::MovedByDebugger, None),
                Entry::Syscall(_) | Entry::Signal(_) | Entry::Snapshot { .. } | Entry::Edit { .. } => {}
            }
        }
    }

    /// Notes that the loss before the first snapshot was of whole epochs of these threads, and so ends exactly there.
    fn start_after_dropped_epochs(&mut self, threads: impl Iterator<Item = ThreadId>) {
        self.lost.clear();
        for thread in threads {
            let history = self.thread(thread);
            history.restart();
            history.add_gap(Gap::Dropped, None);
        }
    }

    /// Counts an entry that is about to join the journal against the bound on history.
    fn count(&mut self, entry: &Entry) {
        match SnapshotBudget::cost(entry) {
            Some(bytes) => self.snapshots.bytes += bytes,
            None => self.budget.spend(entry.bytes()),
        }
        if let Some(code) = entry.code()
            && code.version() != self.version
        {
            self.version = code.version();
            self.budget.spend(size_of_val(code.mappings()) as u64);
        }
        // What a snapshot replaces is freed with the epoch before it, which has thus been charged for that.
        if entry.starts_epoch() {
            self.note_stop();
            self.budget.begin_epoch();
        } else if matches!(entry, Entry::Edit { .. }) && self.budget.is_in_epoch() {
            self.note_stop();
            self.budget.end_epoch();
        }
    }

    fn note_stop(&mut self) {
        self.budget.note_stop(self.journal.entries.len(), |thread| self.threads.get(&thread).map(History::cut));
    }

    /// Returns about how many bytes a live history takes: its trace, the index of that, and the evidence in its epochs.
    pub fn bytes(&self) -> u64 {
        self.budget.bytes()
    }

    /// Ends a run of a live process, and drops the oldest runs or epochs if the history and its snapshots take more
    /// than `limit` bytes. The newest always stays. Returns whether any went.
    pub fn end_run(&mut self, limit: u64) -> bool {
        self.note_stop();
        let runs = self.budget.excess(limit.saturating_sub(self.snapshots.bytes));
        let count = runs.iter().map(|run| run.entries).sum::<usize>();
        for entry in Vec::from_iter(self.journal.entries.drain(..count)) {
            self.snapshots.remove(&entry);
            self.journal.note_dropped(&entry);
        }
        let cuts: BTreeMap<_, _> = runs.iter().flat_map(|run| run.cuts.clone()).collect();
        for (thread, cut) in cuts {
            let Some(history) = self.threads.get_mut(&thread) else { continue };
            history.drop_before(cut);
            self.journal.first_numbers.insert(thread, history.first().0);
        }
        !runs.is_empty()
    }

    /// Drops the oldest snapshots that start no epoch while they take more than `snapshot_limit`.
    /// An edit stays, so that no value is carried across it.
    pub fn limit_snapshots(&mut self, snapshot_limit: u64) {
        let excess = self.snapshots.excess(&self.journal.entries, snapshot_limit, self.budget.newest_run_start());
        self.remove_snapshots(&excess);
    }

    /// Drops every snapshot, as when they are of a program that an exec has replaced.
    pub fn drop_snapshots(&mut self) {
        let snapshots =
            self.journal.entries.iter().enumerate().filter(|(_, entry)| matches!(entry, Entry::Snapshot { .. }));
        self.remove_snapshots(&Vec::from_iter(snapshots.map(|(index, _)| index)));
        self.journal.earlier_areas.clear();
    }

    /// Takes the snapshots at these indexes, which are in order, out of the journal.
    fn remove_snapshots(&mut self, indexes: &[usize]) {
        if indexes.is_empty() {
            return;
        }
        self.budget.remove_entries(indexes);
        let mut indexes = indexes.iter().copied().peekable();
        for (index, entry) in std::mem::take(&mut self.journal.entries).into_iter().enumerate() {
            if indexes.next_if_eq(&index).is_some() {
                self.snapshots.remove(&entry);
                self.journal.note_dropped(&entry);
            } else {
                self.journal.entries.push(entry);
            }
        }
    }

    /// Returns everything that a live history was made from.
    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// Replaces what the journal says of the process as a whole.
    pub fn set_facts(&mut self, facts: ProcessFacts) {
        self.journal.facts = facts;
    }

    /// Builds the histories that wrote this journal, with the same instruction numbers.
    pub fn replay(&mut self, journal: &Journal) {
        let start = |(&thread, &number)| (thread, History::starting_at(Position(number)));
        self.threads = journal.first_numbers.iter().map(start).collect();
        self.journal.facts.clone_from(&journal.facts);
        self.journal.earlier_areas.clone_from(&journal.earlier_areas);
        self.apply_all(&journal.entries);
    }

    /// Decodes chunks that several CPUs may have traced at the same time, and joins the threads that are `wanted`.
    pub fn append_concurrent(&mut self, chunks: &[Chunk], periods: &[Period], wanted: impl Fn(ThreadId) -> bool) {
        self.has_wrapped = chunks.iter().any(|chunk| chunk.loss == Some(Loss::Wrapped) && chunk.thread.is_none());
        let mut threads: BTreeMap<ThreadId, Vec<TimeSlice>> = BTreeMap::new();
        let mut losses = Vec::new();
        let mut slicer = TimeSlicer::new(chunks, periods);
        self.decode(chunks, None, true, |_, part| slicer.add(part));
        for lane in slicer.finish().into_values() {
            let mut nameless = Vec::new();
            for time_slice in lane.time_slices {
                match time_slice.thread {
                    Some(thread) if thread != IDLE => threads.entry(thread).or_default().push(time_slice),
                    thread => {
                        self.unattributed += time_slice.pieces.iter().map(Piece::instructions).sum::<u64>();
                        if thread.is_none() {
                            for piece in time_slice.pieces {
                                self.add(piece, None);
                            }
                            nameless.push(LossInterval { timing: time_slice.timing, thread, gap: Gap::UnknownThread });
                        }
                    }
                }
            }
            losses.extend([lane.losses, nameless].into_iter().filter(|list| !list.is_empty()));
        }
        // A thread whose trace is all lost still has that to report.
        for thread in losses.iter().flatten().filter_map(|loss| loss.thread) {
            threads.entry(thread).or_default();
        }
        // One tick is left on either side, so that even an empty span lies within the run.
        let last = periods.iter().map(|period| period.span.end as u64).max().unwrap_or(0);
        let run = self.period.end..self.period.end.saturating_add(last).saturating_add(2);
        let tick = |rank: usize| run.start.saturating_add(1).saturating_add(rank as u64);
        let is_dated = periods.iter().all(|period| period.shared_clock);
        let period = |span: Option<Range<usize>>| match span {
            Some(span) if is_dated => tick(span.start)..tick(span.end),
            _ => run.clone(),
        };
        for (thread, time_slices) in threads.into_iter().filter(|(thread, _)| wanted(*thread)) {
            order::merge(thread, time_slices, &losses, |item| match item {
                Item::Piece(piece, span) => {
                    self.period = period(Some(span));
                    self.add(piece, Some(thread));
                }
                Item::Gap(gap) => self.thread(thread).add_gap(gap, None),
                Item::Lost(span) => self.thread(thread).note_loss(period(span)),
            });
        }
        self.period = run;
    }

    fn stop(&mut self, thread: ThreadId, pc: Address, code: &Arc<AddressSpace>) {
        let has_wrapped = self.has_wrapped;
        let history = self.thread(thread);
        // Other processes may have overwritten all of its trace, and then no loss names it.
        if has_wrapped && history.instructions() == 0 && history.lost_before().is_empty() {
            history.add_gap(Gap::Lost(Loss::Wrapped), None);
        }
        history.stop_at(pc, code);
    }

    /// Adds a piece to the history of the thread that it belongs to.
    fn join(&mut self, piece: Piece, chunk_thread: Option<ThreadId>) {
        let thread = match &self.attribution {
            Attribution::ByContext => piece.thread.or(chunk_thread),
            Attribution::BySource(sources) if !sources.contains_key(&piece.source) => return,
            Attribution::BySource(sources) => sources.get(&piece.source).copied(),
        };
        let lost = match (&piece.content, &self.attribution) {
            (Content::Gap { gap, .. }, Attribution::ByContext) if gap.loses_trace() => Some(gap.clone()),
            _ => None,
        };
        let thread = thread.filter(|&thread| thread != IDLE);
        if thread.is_none() {
            self.unattributed += piece.instructions();
        }
        self.add(piece, thread);
        if let Some(gap) = lost {
            self.record_loss(gap, chunk_thread);
        }
    }

    fn add(&mut self, piece: Piece, thread: Option<ThreadId>) {
        match piece.content {
            Content::Instructions(summary) => {
                if let Some(thread) = thread {
                    self.budget.spend(summary.weight() as u64);
                    let period = self.period.clone();
                    let history = self.thread(thread);
                    history.period = period;
                    history.append(summary);
                }
            }
            Content::Gap { gap, next, repeats, contradicted } => {
                if let (Gap::Contradiction { address, .. }, Some(space)) = (&gap, contradicted) {
                    // Where the code has led out of every file, the blame is with the file that it came from.
                    let is_in_file = !space.bytes_at(*address).is_empty();
                    let blamed = match next {
                        Some(origin) if !is_in_file => origin.address,
                        _ => *address,
                    };
                    self.contradictions.add(&space, blamed);
                }
                if let Gap::MissingCode { address, file } = &gap {
                    let new = MissingCode { first_address: *address, visits: 0 };
                    self.missing.entry(file.clone()).or_insert(new).visits += repeats;
                }
                if let Some(thread) = thread {
                    self.thread(thread).add_gap(gap, next);
                }
            }
        }
    }

    /// Records that trace of this thread is missing, or of any thread if none is named.
    fn record_loss(&mut self, gap: Gap, thread: Option<ThreadId>) {
        let period = self.period.clone();
        if let Some(thread) = thread {
            self.thread(thread).note_loss(period);
            return self.thread(thread).add_gap(gap, None);
        }
        for history in self.threads.values_mut() {
            history.note_loss(period.clone());
            history.add_gap(gap.clone(), None);
        }
        self.lost_in = period;
        if !self.lost.iter().any(|known| known.kind() == gap.kind()) {
            self.lost.push(gap);
        }
    }
}
