//! What is known of the order of threads that ran at the same time, and what the lack of more leaves in doubt.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::{ThreadId, Watch};
use etmdb_history::Position;
use rangemap::RangeSet;

use super::memory::{Access, WatchedRange};
use super::registers::RegisterMask;
use crate::interpreter::intersect;
use crate::path::Moment;

/// For each thread, how many of its pieces are known to have come before something.
pub type Clock = Arc<[u32]>;

/// How an atomic or ordered access orders others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Atomic {
    pub acquires: bool,
    pub releases: bool,
    /// Whether it comes after its thread's earlier releases, as every acquire but LDAPR does.
    pub follows_releases: bool,
    /// Whether it may store nothing, as a compare-and-swap that fails does.
    pub may_only_load: bool,
    /// Whether other threads may still miss its store once they have seen its thread's next atomic.
    pub is_store_late: bool,
}

impl Atomic {
    /// Returns one that stores, and may load too.
    pub fn store(acquires: bool, releases: bool) -> Self {
        Self { acquires, releases, follows_releases: acquires, may_only_load: false, is_store_late: false }
    }

    pub fn load_acquire() -> Self {
        Self { may_only_load: true, ..Self::store(true, false) }
    }

    pub fn surely_releases(self) -> bool {
        self.releases && !self.may_only_load
    }
}

/// What a piece does for the order of threads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PieceKind {
    Plain,
    /// It is one atomic or ordered access, or a load-exclusive with its store.
    Atomic(Atomic),
    /// It stands for a gap, and has no instructions.
    Lost,
}

impl PieceKind {
    pub fn atomic(self) -> Option<Atomic> {
        if let Self::Atomic(atomic) = self { Some(atomic) } else { None }
    }
}

/// Some instructions of one thread, which are ordered as one.
#[derive(Clone)]
pub struct Piece {
    pub positions: Range<Position>,
    /// The timestamps between which all its accesses took effect, with the margin for their error.
    pub earliest: u64,
    pub latest: u64,
    pub kind: PieceKind,
    pub ends_in_call: bool,
    /// What came before it, by system calls, and once it is planned by acquires too.
    pub clock: Clock,
}

/// One of the two accesses of a race.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Racer {
    /// The thread that made it.
    pub thread: ThreadId,
    /// The position of its instruction.
    pub position: Position,
    /// Whether it is a store, and not a load.
    pub is_store: bool,
}

/// What differs in one piece between the orders that fit the trace.
#[derive(Default)]
pub struct Doubts {
    /// The registers at its start.
    pub registers: RegisterMask,
    /// The positions of its loads, in order.
    pub loads: Vec<Position>,
    /// The memory that differs at any time in it.
    pub memory: Arc<RangeSet<u64>>,
    /// The latest race that has left a load of its thread in doubt, if one has since the last time that nothing was.
    pub race: Option<[Racer; 2]>,
}

/// The order of an epoch's threads.
#[derive(Default)]
pub struct Concurrency {
    /// Each thread with its pieces. Clocks have the threads in this order.
    pub threads: Vec<(ThreadId, Vec<Piece>)>,
    /// The accesses that have raced, by the moment at which each pair has made a value unknown.
    pub races: BTreeMap<Moment, [Racer; 2]>,
    /// The doubts of the pieces that have any, by the indexes of the thread and the piece.
    pub doubts: BTreeMap<(usize, usize), Doubts>,
    /// The memory that only some of the orders or a gap store to, with the timestamps between which they do.
    pub ambiguous: Vec<(Range<u64>, RangeSet<u64>)>,
    /// The accesses whose addresses differ between the orders, with each of those addresses, by their moments.
    pub wavering: Vec<Access>,
}

impl Concurrency {
    /// Returns the indexes of the thread and of the piece that has an instruction.
    pub fn piece_at(&self, thread: ThreadId, position: Position) -> Option<(usize, usize)> {
        let slot = self.threads.iter().position(|(id, _)| *id == thread)?;
        let pieces = &self.threads[slot].1;
        let index = pieces.partition_point(|piece| piece.positions.end <= position);
        (index < pieces.len()).then_some((slot, index))
    }

    /// Returns the instructions of other threads that may have run at the same time as a piece.
    pub fn beside(&self, (slot, index): (usize, usize)) -> impl Iterator<Item = (ThreadId, Range<Position>)> {
        let own = &self.threads[slot].1[index];
        self.threads.iter().enumerate().filter(move |&(other, _)| other != slot).map(move |(other, (id, pieces))| {
            let first = pieces.partition_point(|piece| piece.latest < own.earliest).max(own.clock[other] as usize);
            let is_after = |piece: &Piece| own.latest < piece.earliest || piece.clock[slot] as usize > index;
            let beside = pieces.get(first..pieces.partition_point(|piece| !is_after(piece))).unwrap_or_default();
            let ends = beside.first().zip(beside.last());
            (*id, ends.map_or(Position::FIRST..Position::FIRST, |(a, b)| a.positions.start..b.positions.end))
        })
    }

    /// Returns the memory that differs between the orders at the time of a piece.
    pub fn ambiguous_at(&self, (slot, index): (usize, usize)) -> impl Iterator<Item = &Range<u64>> {
        let Piece { earliest, latest, .. } = self.threads[slot].1[index];
        let meanwhile = self.ambiguous.iter().filter(move |(time, _)| time.start <= latest && earliest <= time.end);
        let own = self.doubts.get(&(slot, index)).map(|doubts| &*doubts.memory);
        meanwhile.map(|(_, memory)| memory).chain(own).flat_map(RangeSet::iter)
    }

    /// Returns the moments in a span at which some order has an access to what is watched, and another has not.
    pub fn doubtful_accesses(&self, span: &Range<Moment>, watched: &[WatchedRange]) -> impl Iterator<Item = Moment> {
        let index = |moment| self.wavering.partition_point(|access| access.moment < moment);
        let touches = |access: &Access, WatchedRange { range, watch }: &WatchedRange| {
            intersect(range, &access.range) && *watch != if access.is_store { Watch::Read } else { Watch::Write }
        };
        let accesses = self.wavering[index(span.start)..index(span.end)].iter();
        accesses.filter(move |access| watched.iter().any(|own| touches(access, own))).map(|access| access.moment)
    }
}
