//! Shares decoded trace out among the threads' histories.

use std::collections::BTreeMap;
use std::sync::Arc;

use gdbstub_target::ThreadId;

use super::summary::{Content, Piece, Summariser};
use super::{History, Position};
use crate::decode::{self, Blocks, Chunk, Gap, Loss, TraceId};
use crate::image::Address;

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
    }

    /// Decodes a chunk, which must be newer than those before it.
    pub fn append(&mut self, chunk: Chunk) {
        if let Some(loss) = chunk.loss {
            self.lose(Gap::Lost(loss), chunk.thread);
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

    /// Like [`Self::append`], except that where a buffer wrapped, history starts again.
    ///
    /// What is kept is then the unbroken run up to the stop, rather than scraps from earlier stops as well.
    pub fn append_newest(&mut self, chunk: Chunk) {
        if chunk.loss == Some(Loss::Wrapped) {
            self.restart();
        }
        self.append(chunk);
    }

    fn join(&mut self, piece: Piece, chunk_thread: Option<ThreadId>) {
        let thread = match &self.attribution {
            Attribution::ByContext => piece.thread.or(chunk_thread),
            Attribution::BySource(sources) if !sources.contains_key(&piece.source) => return,
            Attribution::BySource(sources) => sources.get(&piece.source).copied(),
        };
        // Linux's idle task has the ID 0, and is no one thread.
        let thread = thread.filter(|thread| thread.0 != 0);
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
                    self.thread(thread).add_gap(gap.clone(), next);
                }
                if gap.loses_trace() && matches!(self.attribution, Attribution::ByContext) {
                    self.lose(gap, chunk_thread);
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
