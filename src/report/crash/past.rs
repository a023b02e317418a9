//! The recovered values of one process, asked for without a debugger.

use std::ops::Range;

use etmdb_core::{Registers, ThreadId, Watch};
use etmdb_history::Position;
use etmdb_values::{Location, Progress, Suspects, Watched};

use super::Subject;

/// How many instructions back a search goes, so that a report does not take minutes.
pub const REACH: u64 = 16_000_000;

/// What a search for the last store to some memory has found.
pub struct Search {
    pub hit: Option<Position>,
    /// How many stores it passed whose addresses are not known.
    pub suspects: u64,
    /// The earliest position that it looked at.
    pub reached: Position,
}

impl Subject<'_> {
    pub(super) fn registers(&mut self, thread: ThreadId, position: Position) -> Registers {
        while !self.values.prepare(self.histories, thread, position) {}
        self.values.registers(self.histories, thread, position)
    }

    /// Constants too.
    pub(super) fn read(
        &mut self,
        thread: ThreadId,
        position: Position,
        location: Location,
        length: usize,
    ) -> Vec<Option<u8>> {
        self.values.read(self.histories, thread, position, location, length)
    }

    /// Among these instructions of the thread. `location` is as at their end.
    pub(super) fn last_store(
        &mut self,
        thread: ThreadId,
        positions: Range<Position>,
        location: Location,
        length: u64,
    ) -> Search {
        let (watched, mut suspects) = ([Watched { location, length, watch: Watch::Write }], Suspects::default());
        let (mut from, to) = (positions.end, positions.start.max(positions.end - REACH));
        // An offset from sp means something else at any other position.
        while from > to && (from == positions.end || matches!(location, Location::At(_))) {
            match self.values.search(self.histories, thread, (from, to), &watched, &mut suspects) {
                Progress::Hit(hit, _) => return Search { hit: Some(hit), suspects: suspects.total(), reached: hit },
                Progress::Reached(position) => from = position,
            }
        }
        Search { hit: None, suspects: suspects.total(), reached: from }
    }
}
