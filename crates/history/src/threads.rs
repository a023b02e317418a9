//! Shares decoded trace out among the threads' histories.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use etmdb_capture::{Entry, Journal, Period};
use etmdb_core::{Address, ThreadId};
use etmdb_decode::{Chunk, Gap, Part, TraceId, Worker};
use etmdb_image::AddressSpace;

use super::budget::Budget;
use super::contradictions::Contradictions;
use super::order::{
    Item, {self},
};
use super::stints::{Blackout, Splitter, Stint};
use super::summariser::Summariser;
use super::summary::{Clocks, Content, Digest, Piece};
use super::{History, Position};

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
    pub first_address: Address,
    /// How many times the trace gave an address in it.
    pub visits: u64,
}

pub struct Histories {
    attribution: Attribution,
    threads: BTreeMap<ThreadId, History>,
    /// By file, where one is known.
    missing: BTreeMap<Option<Arc<str>>, MissingCode>,
    pub(super) contradictions: Contradictions,
    /// What was lost while no thread was known, for the threads that are still to appear.
    lost: Vec<Gap>,
    /// How many instructions ran in no known thread.
    unattributed: u64,
    journal: Journal,
    budget: Budget,
    /// The version of the code in the newest entry.
    version: u64,
    jobs: NonZeroUsize,
    /// Kept from stop to stop, for its cache of blocks.
    worker: Option<Box<Worker<Summariser>>>,
    clocks: Clocks,
}

impl Histories {
    pub fn new(attribution: Attribution) -> Self {
        Self {
            attribution,
            threads: BTreeMap::new(),
            missing: BTreeMap::new(),
            contradictions: Contradictions::default(),
            lost: Vec::new(),
            unattributed: 0,
            journal: Journal::default(),
            budget: Budget::default(),
            version: 0,
            jobs: NonZeroUsize::MIN,
            worker: None,
            clocks: Clocks::default(),
        }
    }

    /// Decodes with this many threads, which changes nothing but the speed.
    pub fn with_jobs(self, jobs: NonZeroUsize) -> Self {
        Self { jobs, ..self }
    }

    pub fn get(&self, thread: ThreadId) -> Option<&History> {
        self.threads.get(&thread)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ThreadId, &History)> {
        self.threads.iter().map(|(&thread, history)| (thread, history))
    }

    /// The code at the end of a thread's history. One that has none takes that of the others.
    pub fn latest_code(&self, thread: ThreadId) -> Arc<AddressSpace> {
        let mut all = self.get(thread).into_iter().chain(self.threads.values());
        all.find_map(|history| history.space_at(history.end())).cloned().unwrap_or_else(|| AddressSpace::new([]))
    }

    pub fn missing_code(&self) -> impl Iterator<Item = (Option<&str>, MissingCode)> {
        self.missing.iter().map(|(file, &missing)| (file.as_deref(), missing))
    }

    pub fn unattributed(&self) -> u64 {
        self.unattributed
    }

    pub fn retain(&mut self, mut keep: impl FnMut(ThreadId) -> bool) {
        self.threads.retain(|&thread, _| keep(thread));
    }

    /// The thread's history, which is empty if it is new.
    pub fn thread(&mut self, thread: ThreadId) -> &mut History {
        self.budget.note_change(thread);
        self.threads.entry(thread).or_insert_with(|| {
            let mut history = History::starting_at(Position::FIRST);
            self.lost.iter().for_each(|gap| history.add_gap(gap.clone(), None));
            history
        })
    }

    /// Forgets all history so far. Instruction numbers go on from where they were.
    pub fn restart(&mut self) {
        self.threads.values_mut().for_each(History::restart);
        self.lost.clear();
        self.contradictions = Contradictions::default();
        self.budget = Budget::default();
        let first_numbers = self.iter().map(|(thread, history)| (thread, history.end().0)).collect();
        self.journal = Journal { first_numbers, entries: Vec::new() };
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
            Part::Chunk(index) => {
                before_each(this);
                thread = chunks[index].thread;
                if let Some(loss) = chunks[index].loss {
                    this.lose(Gap::Lost(loss), thread.filter(|_| matches!(this.attribution, Attribution::ByContext)));
                }
            }
            Part::Segment(digest) => digest.pieces.into_iter().for_each(|piece| this.join(piece, thread)),
        });
    }

    fn decode(
        &mut self,
        chunks: &[Chunk],
        only: Option<TraceId>,
        finds_stints: bool,
        mut each: impl FnMut(&mut Self, Part<Digest>),
    ) {
        let chunks: Vec<_> = chunks.iter().cloned().map(Arc::new).collect();
        let mut worker = self.worker.take().unwrap_or_default();
        worker.reducer.finds_stints = finds_stints;
        let mut follows_loss = false;
        worker.decode(&chunks, only, self.jobs, |mut part| {
            match &mut part {
                Part::Chunk(index) => follows_loss = chunks[*index].loss.is_some(),
                // Such a timestamp dates the loss, and none of its source's instructions.
                Part::Segment(digest) if follows_loss && digest.pieces.is_empty() => {}
                Part::Segment(digest) => self.clocks.carry(digest),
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
            let (chunks, mut rest): (Vec<_>, _) = (alone.flat_map(Entry::chunks).cloned().collect(), group.iter());
            self.append_with(&chunks, |this| this.apply_up_to_trace(&mut rest));
            self.apply_up_to_trace(&mut rest);
        }
    }

    /// Stops after an [`Entry::Trace`], which is left to be decoded.
    fn apply_up_to_trace(&mut self, entries: &mut std::slice::Iter<'_, Entry>) {
        for entry in entries {
            if entry.restarts() {
                self.restart();
            }
            let code =
                entry.code().filter(|code| std::mem::replace(&mut self.version, code.version()) != code.version());
            self.budget.spend(entry.bytes() + code.map_or(0, |code| size_of_val(code.mappings())));
            self.journal.push(entry.clone());
            match entry {
                Entry::Trace(_) => return,
                Entry::Together(chunks, periods) => self.append_concurrent(chunks, periods, |_| true),
                Entry::Stop { thread, pc, code } => self.thread(*thread).stop_at(*pc, code),
                Entry::Moved(thread) => self.thread(*thread).add_gap(Gap::MovedByDebugger, None),
            }
        }
    }

    /// About how many bytes a live history takes: its trace, and the index of that.
    pub fn bytes(&self) -> u64 {
        self.budget.bytes()
    }

    /// Ends a run of a live process, and drops the oldest runs if the history takes more than `limit` bytes. The
    /// newest always stays. Returns whether any went.
    pub fn end_run(&mut self, limit: u64) -> bool {
        self.budget.end_run(self.journal.entries.len(), |thread| self.threads.get(&thread).map(History::cut));
        let runs = self.budget.excess(limit);
        self.journal.entries.drain(..runs.iter().map(|run| run.entries).sum::<usize>());
        let cuts: BTreeMap<_, _> = runs.iter().flat_map(|run| run.cuts.iter().copied()).collect();
        for (thread, cut) in cuts {
            let Some(history) = self.threads.get_mut(&thread) else { continue };
            history.drop_before(cut);
            self.journal.first_numbers.insert(thread, history.first().0);
        }
        !runs.is_empty()
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// Builds the histories that wrote this journal, with the same instruction numbers.
    pub fn replay(&mut self, journal: &Journal) {
        let start = |(&thread, &number)| (thread, History::starting_at(Position(number)));
        self.threads = journal.first_numbers.iter().map(start).collect();
        self.apply_all(&journal.entries);
    }

    /// Decodes chunks that several CPUs may have traced at the same time, and joins the threads that are `wanted`.
    pub fn append_concurrent(&mut self, chunks: &[Chunk], periods: &[Period], wanted: impl Fn(ThreadId) -> bool) {
        let mut threads: BTreeMap<ThreadId, Vec<Stint>> = BTreeMap::new();
        let mut blackouts = Vec::new();
        let mut splitter = Splitter::new(chunks, periods);
        self.decode(chunks, None, true, |_, part| splitter.add(part));
        for lane in splitter.finish().into_values() {
            let mut nameless = Vec::new();
            for stint in lane.stints {
                match stint.thread {
                    Some(thread) if thread != IDLE => threads.entry(thread).or_default().push(stint),
                    thread => {
                        self.unattributed += stint.pieces.iter().map(Piece::instructions).sum::<u64>();
                        if thread.is_none() {
                            stint.pieces.into_iter().for_each(|piece| self.add(piece, None));
                            nameless.push(Blackout { when: stint.when, thread, gap: Gap::UnknownThread });
                        }
                    }
                }
            }
            blackouts.extend([lane.blackouts, nameless].into_iter().filter(|list| !list.is_empty()));
        }
        // A thread whose trace is all lost still has that to report.
        for thread in blackouts.iter().flatten().filter_map(|blackout| blackout.thread) {
            threads.entry(thread).or_default();
        }
        for (thread, stints) in threads.into_iter().filter(|(thread, _)| wanted(*thread)) {
            order::merge(thread, stints, &blackouts, |item| match item {
                Item::Piece(piece) => self.add(piece, Some(thread)),
                Item::Gap(gap) => self.thread(thread).add_gap(gap, None),
            });
        }
    }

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
        self.unattributed += if thread.is_none() { piece.instructions() } else { 0 };
        self.add(piece, thread);
        if let Some(gap) = lost {
            self.lose(gap, chunk_thread);
        }
    }

    fn add(&mut self, piece: Piece, thread: Option<ThreadId>) {
        match piece.content {
            Content::Instructions(summary) => {
                if let Some(thread) = thread {
                    self.budget.spend(summary.weight());
                    self.thread(thread).append(summary);
                }
            }
            Content::Gap { gap, next, repeats, contradicted } => {
                if let (Gap::Contradiction { address, .. }, Some(space)) = (&gap, contradicted) {
                    // Where the code has led out of every file, the blame is with the file that it came from.
                    let is_in_file = !space.bytes_at(*address).is_empty();
                    let origin = next.filter(|_| !is_in_file).map(|place| place.address);
                    self.contradictions.add(&space, origin.unwrap_or(*address));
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

    /// Trace of this thread is missing, or of any thread if none is named.
    fn lose(&mut self, gap: Gap, thread: Option<ThreadId>) {
        if let Some(thread) = thread {
            return self.thread(thread).add_gap(gap, None);
        }
        self.threads.values_mut().for_each(|history| history.add_gap(gap.clone(), None));
        if !self.lost.iter().any(|known| known.kind() == gap.kind()) {
            self.lost.push(gap);
        }
    }
}
