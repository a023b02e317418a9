//! The owner of the histories, and of all that is worked out from them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use etmdb_capture::{Entry, ProcessFacts};
use etmdb_core::ThreadId;
use etmdb_history::{Cursor, Histories, Position};
use etmdb_image::AddressSpace;

use crate::bookmarks::{Bookmark, Bookmarks};
use crate::breakpoints::Breakpoints;
use crate::context::{Context, ValueCache};
use crate::decoder::{BackgroundDecoder, LONG_RUN};
use crate::end_state::EndState;
use crate::error::Result;
use crate::jump::Jump;
use crate::places::Places;
use crate::view::{Analysis, View};

/// Why a history starts where it does, when that is no loss of trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The process was forked there.
    Fork {
        /// The process that forked it.
        parent: u32,
    },
    /// The process ran another program before, whose history has been dropped.
    Exec,
}

/// What belongs to one client, and goes with it.
#[derive(Default)]
struct ClientState {
    breakpoints: Breakpoints,
    values: ValueCache,
}

/// The histories of one process's threads, and a client's place in them.
pub struct Replayer {
    decoder: BackgroundDecoder,
    /// Counts the changes to the histories. Every cache that a longer history would outdate has it in its key.
    generation: u64,
    /// Whether the last run has yet to be counted against the bound on history.
    is_untrimmed: bool,
    /// The histories that began at a fork or an exec, and at what position.
    origins: BTreeMap<ThreadId, (Position, Origin)>,
    cursor: Cursor,
    analysis: Analysis,
    places: Places,
    bookmarks: Bookmarks,
    client: ClientState,
}

impl Replayer {
    /// Starts with every thread at the end of its history, and `current` selected.
    pub fn new(histories: Histories, current: ThreadId) -> Self {
        Self {
            decoder: BackgroundDecoder::new(histories),
            generation: 0,
            is_untrimmed: false,
            origins: BTreeMap::new(),
            cursor: Cursor::default(),
            analysis: Analysis::default(),
            places: Places::new(current),
            bookmarks: Bookmarks::default(),
            client: ClientState::default(),
        }
    }

    /// Waits for the last run to be decoded, and returns what can be asked about the past.
    pub fn view<'a>(&'a mut self, end: &'a mut dyn EndState) -> View<'a> {
        let ClientState { breakpoints, values } = &mut self.client;
        let histories = self.decoder.wait();
        let cx = Context { histories, generation: self.generation, end, cursor: &mut self.cursor, values };
        let (places, analysis) = (&mut self.places, &mut self.analysis);
        View { cx, places, breakpoints, analysis, shows_present_memory: false }
    }

    /// Whether the end state alone answers for a thread, so that there is no need to wait for a [`View`].
    pub fn is_present(&self, end: &dyn EndState, thread: ThreadId) -> bool {
        self.places.is_at_end() && end.has_thread(thread)
    }

    /// Returns the code at the end of the thread's history.
    pub fn latest_code(&self, end: &mut dyn EndState, thread: ThreadId) -> Arc<AddressSpace> {
        end.code(thread, self.decoder.ready().and_then(|histories| histories.get(thread)))
    }

    /// Waits for the last run to be decoded, and returns the histories.
    pub fn wait(&mut self) -> &Histories {
        self.decoder.wait()
    }

    /// Waits no longer than `patience`, and returns whether the last run is decoded.
    pub fn wait_for(&mut self, patience: Duration) -> bool {
        self.decoder.wait_for(patience)
    }

    /// Returns how much of the last run is decoded, which is 100 only when a wait has found it done.
    pub fn percent_decoded(&self) -> u64 {
        self.decoder.percent()
    }

    /// Starts to decode what a live process has done up to a stop. It first waits for the run before.
    pub fn add_run(&mut self, entries: Vec<Entry>) {
        self.add(entries, LONG_RUN);
    }

    /// Does the same with an epoch of a process that is about to go on, and so must not wait for that.
    pub fn add_epoch(&mut self, entries: Vec<Entry>) {
        self.add(entries, LONG_RUN / 64);
    }

    /// Decodes entries, on another thread if they have `long` bytes of trace.
    fn add(&mut self, entries: Vec<Entry>, long: u64) {
        self.generation += 1;
        self.is_untrimmed = true;
        // A history that starts again numbers its frames afresh.
        if entries.iter().any(Entry::restarts) {
            self.analysis = Analysis::default();
            self.bookmarks.note_restart();
        }
        let bytes = entries.iter().flat_map(Entry::chunks).map(|chunk| chunk.bytes.len() as u64).sum();
        self.decoder.start(bytes, long, |histories| {
            for entry in entries {
                let foreign_threads: BTreeSet<_> = entry.foreign_threads().map(|(thread, _)| thread).collect();
                histories.apply(entry);
                // Only one process is replayed. The journal keeps the others, for a recording.
                histories.retain(|thread| !foreign_threads.contains(&thread));
            }
        });
    }

    /// Waits for the last run, and adds an entry for something that has happened while the process was stopped.
    pub fn add_entry(&mut self, entry: Entry) {
        self.histories_to_change().apply(entry);
    }

    /// Waits for the last run, and adds snapshots and edits. The oldest snapshots make room, within `history_limit`.
    pub fn add_evidence(&mut self, entries: Vec<Entry>, history_limit: u64) {
        let histories = self.decoder.wait();
        for entry in entries {
            histories.apply(entry);
        }
        // This needs no new generation: the end state's revision has changed, and only values read these entries.
        histories.limit_snapshots(etmdb_history::snapshot_limit(history_limit));
    }

    /// Waits for the last run, and replaces what the journal says of the process as a whole.
    pub fn set_facts(&mut self, facts: ProcessFacts) {
        self.decoder.wait().set_facts(facts);
    }

    /// Frees the recovered values if they are stale. They would otherwise take memory while the process runs.
    pub fn free_stale_values(&mut self, end: &dyn EndState) {
        self.client.values.free_unless(&(self.generation, end.revision()));
    }

    /// Waits for the last run, and drops the oldest runs if that has taken the history beyond `limit` bytes.
    pub fn trim(&mut self, limit: u64) {
        if !self.is_untrimmed {
            return;
        }
        self.is_untrimmed = false;
        let histories = self.decoder.wait();
        if histories.end_run(limit) {
            log::info!("dropped the oldest history, to keep {} bytes", histories.bytes());
            self.analysis.anchoring.prune(histories);
            self.generation += 1;
        }
    }

    /// Waits for the last run, and deletes all history. Instruction numbers go on from where they were.
    pub fn delete_history(&mut self) {
        self.histories_to_change().restart();
        self.origins.clear();
        self.forget_analysis();
    }

    /// Leaves the process for a child that it has forked, which gets these empty histories.
    pub fn follow_fork(&mut self, parent: u32, child: ThreadId, histories: Histories) {
        self.decoder = BackgroundDecoder::new(histories);
        self.generation += 1;
        self.origins = [(child, (Position::FIRST, Origin::Fork { parent }))].into();
        self.cursor = Cursor::default();
        self.places.select(child);
        self.bookmarks.delete_all();
        self.forget_analysis();
    }

    /// Waits for the last run, and drops each history through the last code that `is_other` accepts. A client has the
    /// symbols of one program, and would put their names on another's code. Returns the threads that had run any.
    pub fn drop_other_programs(&mut self, is_other: impl Fn(&AddressSpace) -> bool) -> Vec<ThreadId> {
        let histories = self.decoder.wait();
        let threads: Vec<_> = histories.iter().map(|(thread, _)| thread).collect();
        let mut cut = Vec::new();
        for thread in threads {
            let history = histories.thread(thread);
            if history.drop_through(&is_other) {
                self.origins.insert(thread, (history.first(), Origin::Exec));
                cut.push(thread);
            }
        }
        if !cut.is_empty() {
            histories.drop_snapshots();
            self.generation += 1;
            self.forget_analysis();
        }
        cut
    }

    /// Returns why a thread's history starts at `first`, if that is at a fork or an exec.
    pub fn origin(&self, thread: ThreadId, first: Position) -> Option<Origin> {
        let &(position, origin) = self.origins.get(&thread)?;
        (position == first).then_some(origin)
    }

    /// Drops what belonged to a client that has gone, and puts every thread at its end. The bookmarks stay.
    pub fn forget_client(&mut self) {
        self.client = ClientState::default();
        self.places.return_to_end();
    }

    /// Returns where all the threads stand.
    pub fn places(&self) -> &Places {
        &self.places
    }

    /// Returns the same, to select a thread or to put back an earlier copy.
    pub fn places_mut(&mut self) -> &mut Places {
        &mut self.places
    }

    /// Returns the client's breakpoints.
    pub fn breakpoints(&self) -> &Breakpoints {
        &self.client.breakpoints
    }

    /// Returns the client's breakpoints, to change them.
    pub fn breakpoints_mut(&mut self) -> &mut Breakpoints {
        &mut self.client.breakpoints
    }

    /// Returns the bookmarks.
    pub fn bookmarks(&mut self) -> &mut Bookmarks {
        &mut self.bookmarks
    }

    /// Waits for the last run, and makes a bookmark in a thread.
    pub fn add_bookmark(&mut self, thread: ThreadId) -> Result<Bookmark> {
        self.bookmarks.add(self.decoder.wait(), &mut self.cursor, &self.places, thread)
    }

    /// Waits for the last run, and returns the jump to a bookmark.
    pub fn jump_to_bookmark(&mut self, number: u64) -> Result<Jump> {
        self.bookmarks.jump_to(self.decoder.wait(), number)
    }

    fn histories_to_change(&mut self) -> &mut Histories {
        self.generation += 1;
        self.decoder.wait()
    }

    /// Drops what refers to positions or frames of a history that has been deleted.
    fn forget_analysis(&mut self) {
        self.places.return_to_end();
        self.places.forget_moves();
        self.bookmarks.note_restart();
        self.analysis = Analysis::default();
        // Every key is stale by now. This only gives the memory back.
        self.client.values = ValueCache::default();
    }
}
