//! Shares decoded trace out among the threads' histories.

use std::collections::BTreeMap;
use std::sync::Arc;

use gdbstub_target::ThreadId;

use super::order::{self, Item};
use super::stints::{self, Blackout, Stint};
use super::summary::{Content, Piece, Summariser};
use super::{History, Position};
use crate::capture::{Entry, Journal, Period};
use crate::decode::{self, Blocks, Chunk, Gap, TraceId};
use crate::image::Address;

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
    /// What was lost while no thread was known, for the threads that are still to appear.
    lost: Vec<Gap>,
    /// How many instructions ran in no known thread.
    unattributed: u64,
    journal: Journal,
    blocks: Blocks,
    summariser: Summariser,
}

impl Histories {
    pub fn new(attribution: Attribution) -> Self {
        Self {
            attribution,
            threads: BTreeMap::new(),
            missing: BTreeMap::new(),
            lost: Vec::new(),
            unattributed: 0,
            journal: Journal::default(),
            blocks: Blocks::default(),
            summariser: Summariser::default(),
        }
    }

    pub fn get(&self, thread: ThreadId) -> Option<&History> {
        self.threads.get(&thread)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ThreadId, &History)> {
        self.threads.iter().map(|(&thread, history)| (thread, history))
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
        let first_numbers = self.iter().map(|(thread, history)| (thread, history.end().0)).collect();
        self.journal = Journal { first_numbers, entries: Vec::new() };
    }

    /// Decodes a chunk, which must be newer than those before it.
    pub fn append(&mut self, chunk: Chunk) {
        if let Some(loss) = chunk.loss {
            self.lose(Gap::Lost(loss), chunk.thread.filter(|_| matches!(self.attribution, Attribution::ByContext)));
        }
        let chunk = Arc::new(chunk);
        let only = match &self.attribution {
            Attribution::BySource(sources) if sources.len() == 1 => sources.keys().next().copied(),
            _ => None,
        };
        let _ = decode::decode_chunk(&chunk, only, &mut self.blocks, &mut self.summariser);
        for piece in std::mem::take(&mut self.summariser.pieces) {
            self.join(piece, chunk.thread);
        }
    }

    /// Adds to a live history, and notes that in its journal.
    pub fn apply(&mut self, entry: Entry) {
        if entry.restarts() {
            self.restart();
        }
        match &entry {
            Entry::Trace(chunk) => self.append(chunk.clone()),
            Entry::Together(chunks, periods) => self.append_concurrent(chunks, periods, |_| true),
            Entry::Stop { thread, pc, code } => self.thread(*thread).stop_at(*pc, code),
            Entry::Moved(thread) => self.thread(*thread).add_gap(Gap::MovedByDebugger, None),
        }
        self.journal.push(entry);
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// The histories that wrote this journal, with the same instruction numbers.
    pub fn from_journal(journal: &Journal) -> Self {
        let mut histories = Self::new(Attribution::ByContext);
        let start = |(&thread, &number)| (thread, History::starting_at(Position(number)));
        histories.threads = journal.first_numbers.iter().map(start).collect();
        journal.entries.iter().for_each(|entry| histories.apply(entry.clone()));
        histories
    }

    /// Decodes chunks that several CPUs may have traced at the same time, and joins the threads that are `wanted`.
    pub fn append_concurrent(&mut self, chunks: &[Chunk], periods: &[Period], wanted: impl Fn(ThreadId) -> bool) {
        let mut threads: BTreeMap<ThreadId, Vec<Stint>> = BTreeMap::new();
        let mut blackouts = Vec::new();
        for lane in stints::split(chunks, periods, &mut self.blocks, &mut self.summariser).into_values() {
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
        self.add(piece, thread.filter(|&thread| thread != IDLE));
        if let Some(gap) = lost {
            self.lose(gap, chunk_thread);
        }
    }

    fn add(&mut self, piece: Piece, thread: Option<ThreadId>) {
        match piece.content {
            Content::Instructions(summary) => {
                if let Some(thread) = thread {
                    self.thread(thread).append(summary);
                }
            }
            Content::Gap { gap, next, repeats } => {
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
