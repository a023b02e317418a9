//! The instructions and recovered values of an input, as the replayer gives them.

use std::ops::Range;

use etmdb_capture::Capture;
use etmdb_core::{Registers, ThreadId, Watch};
use etmdb_decode::Exit;
use etmdb_history::{Cursor, Histories, History, Position};
use etmdb_replay::View;
use etmdb_values::{Location, SearchProgress, Suspects, Watched};

/// How many instructions one search passes by inference. Replay has no limit.
const INFERENCE_LIMIT: u64 = 16_000_000;

/// What a search for the last store to some memory has found.
pub struct StoreSearch {
    /// The position of the store, if one was found.
    pub hit: Option<Position>,
    /// How many stores it passed whose addresses are not known.
    pub suspects: u64,
    /// The earliest position that it looked at.
    pub reached: Position,
}

/// An input, with the view that answers questions about its past.
pub struct Past<'a> {
    pub capture: &'a Capture,
    pub histories: &'a Histories,
    view: View<'a>,
}

impl<'a> Past<'a> {
    pub fn new(capture: &'a Capture, view: View<'a>) -> Self {
        Self { capture, histories: view.histories(), view }
    }

    pub fn cursor(&mut self) -> &mut Cursor {
        self.view.cursor()
    }

    /// Returns a thread's history, unless it is empty.
    pub fn history(&self, thread: ThreadId) -> Option<&'a History> {
        self.histories.get(thread).filter(|history| history.instructions() > 0)
    }

    /// Returns what the instruction at a position did to the flow of control.
    pub fn exit_at(&mut self, history: &History, position: Position) -> Option<Exit> {
        self.cursor().runs_in(history, position..position + 1, |visit| Err(visit.run.exit)).err()
    }

    /// Returns whether a thread that was not traced may have written to memory.
    pub fn has_hidden_threads(&mut self) -> bool {
        self.view.values().has_hidden_threads()
    }

    /// Returns the registers that are known at a position.
    pub fn registers(&mut self, thread: ThreadId, position: Position) -> Registers {
        while !self.view.values().prepare(self.histories, thread, position) {}
        self.view.values().registers(self.histories, thread, position)
    }

    /// Returns the bytes of memory at a position, constants included. `None` is a byte that is not known.
    pub fn read(&mut self, thread: ThreadId, position: Position, location: Location, length: usize) -> Vec<Option<u8>> {
        self.view.values().read(self.histories, thread, position, location, length)
    }

    /// Finds the last store to some memory among these instructions of the thread. `location` is as at their end.
    pub fn last_store(
        &mut self,
        thread: ThreadId,
        positions: Range<Position>,
        location: Location,
        length: u64,
    ) -> StoreSearch {
        let watched = [Watched { location, length, watch: Watch::Write }];
        let mut suspects = Suspects::default();
        let mut from = positions.end;
        let to = positions.start;
        // An offset from sp means something else at any other position.
        while from > to
            && suspects.inferred() < INFERENCE_LIMIT
            && (from == positions.end || matches!(location, Location::At(_)))
        {
            match self.view.values().search(self.histories, thread, (from, to), &watched, &mut suspects) {
                SearchProgress::Hit(hit, _) => {
                    return StoreSearch { hit: Some(hit), suspects: suspects.total(), reached: hit };
                }
                SearchProgress::Reached(position) => from = position,
            }
        }
        StoreSearch { hit: None, suspects: suspects.total(), reached: from }
    }
}
