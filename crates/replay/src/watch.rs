//! Watchpoints in the past.

use etmdb_core::{Address, Breakpoint, ThreadId, Watch};
use etmdb_history::{Direction, Position};
use etmdb_values::{Location, SearchProgress, Suspects, Watched};

use crate::address_map::AddressMap;
use crate::notice::Notice;
use crate::view::View;

/// A watchpoint, as one move has it.
#[derive(Clone, Copy, Debug)]
pub struct Watchpoint {
    /// The start of the memory that is watched.
    pub address: Address,
    /// Its length in bytes.
    pub length: u64,
    /// Which accesses count.
    pub watch: Watch,
    /// Whether its value was known when the move began.
    pub was_readable: bool,
}

/// An instruction that touches a watchpoint. The thread has stopped just short of it, in the direction of the move.
#[derive(Clone, Debug)]
pub struct Access {
    /// The instruction's position.
    pub instruction: Position,
    /// The address of the instruction that really made the access, if that ran in the gap after `instruction`.
    pub in_gap: Option<Address>,
    /// The position on its other side.
    pub beyond: Position,
    /// The watchpoint that it touches.
    pub watchpoint: Watchpoint,
    /// The value where the thread has stopped, if all of it is known.
    pub before: Option<Vec<u8>>,
    /// The value at `beyond`, likewise.
    pub after: Option<Vec<u8>>,
}

/// The watchpoints of one move, and what it has passed.
pub(crate) struct WatchSearch {
    points: Vec<Watchpoint>,
    suspects: Suspects,
    has_hit: bool,
}

impl WatchSearch {
    /// Takes the client's watchpoints, for a move of this thread.
    pub fn new(view: &mut View<'_>, addresses: &mut dyn AddressMap, thread: ThreadId) -> Self {
        let mut points = Vec::new();
        for &breakpoint in view.breakpoints().all() {
            if let Breakpoint::Watchpoint { address, length, watch } = breakpoint {
                let address = Address(address);
                let was_readable = addresses.known_bytes(view, thread, address, length).is_some();
                points.push(Watchpoint { address, length, watch, was_readable });
            }
        }
        Self { points, suspects: Suspects::default(), has_hit: false }
    }

    pub fn is_empty(&self) -> bool {
        self.points.is_empty()
    }

    /// Searches part of the way from one position to another.
    pub fn search(
        &mut self,
        view: &mut View<'_>,
        addresses: &mut dyn AddressMap,
        thread: ThreadId,
        from: Position,
        to: Position,
    ) -> SearchProgress {
        if self.is_empty() || !view.has_values() {
            return SearchProgress::Reached(to);
        }
        let watched = |point: &Watchpoint| match addresses.location(view, (thread, from), point.address) {
            Some((location, _)) => Watched { location, length: point.length, watch: point.watch },
            // A frame that is not there has nothing to write to.
            None => Watched { location: Location::At(point.address), length: 0, watch: point.watch },
        };
        let watched: Vec<_> = self.points.iter().map(watched).collect();
        let histories = view.histories();
        view.values().search(histories, thread, (from, to), &watched, &mut self.suspects)
    }

    /// Selects the thread, and moves it just short of the instruction that touches the watchpoint with this index.
    pub fn stop_at_access(
        &mut self,
        view: &mut View<'_>,
        addresses: &mut dyn AddressMap,
        thread: ThreadId,
        (instruction, mut index): (Position, usize),
        direction: Direction,
    ) -> Access {
        let (short, beyond) = match direction {
            Direction::Forward => (instruction, instruction + 1),
            Direction::Backward => (instruction + 1, instruction),
        };
        self.has_hit = true;
        view.places.select(thread);
        let [mut befores, mut afters] = [short, beyond].map(|position| {
            view.move_to(thread, position);
            let value = |point: &Watchpoint| addresses.known_bytes(view, thread, point.address, point.length);
            Vec::from_iter(self.points.iter().map(value))
        });
        view.move_to(thread, short);

        // One instruction may store to two watchpoints, and a client looks only at the one that it is told of.
        let is_write = |index: usize| self.points[index].watch == Watch::Write;
        let changes =
            |index: usize| befores[index].is_some() && afters[index].is_some() && befores[index] != afters[index];
        if is_write(index) && befores[index] == afters[index] {
            index = (0..self.points.len()).find(|&other| is_write(other) && changes(other)).unwrap_or(index);
        }
        let (before, after) = (befores.swap_remove(index), afters.swap_remove(index));
        let in_gap = self.suspects.hit_in_gap(thread, instruction);
        Access { instruction, in_gap, beyond, watchpoint: self.points[index], before, after }
    }

    /// Returns what the move has passed that may have been a hit. A step is not warned of untraced threads.
    pub fn notices(&self, view: &mut View<'_>, is_step: bool) -> Vec<Notice> {
        if self.is_empty() {
            return Vec::new();
        } else if !view.has_values() {
            return vec![Notice::WatchpointsUnsupported];
        }
        let mut notices = Vec::new();
        if !is_step && view.values().has_hidden_threads() {
            notices.push(Notice::UntracedThreads);
        }
        if self.suspects.total() > 0 {
            let only_stores = self.points.iter().all(|point| point.watch == Watch::Write);
            notices.push(Notice::PassedSuspects {
                suspects: self.suspects.clone(),
                only_stores,
                has_hit: self.has_hit,
            });
        }
        notices
    }
}
