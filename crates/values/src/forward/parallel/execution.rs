//! One run of one piece, with the accesses that it made and the races among them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_history::Position;
use rangemap::RangeSet;

use crate::algebra::KnownBits;
use crate::forward::concurrency::{Clock, Racer};
use crate::forward::memory::{Access, AccessLog, Footprint};
use crate::interpreter::intersect;
use crate::path::Moment;
use crate::semantics::RegisterFile;

/// After so many races, a load from one address is vetoed whenever it runs. Each race means running pieces again.
const RACES_OF_A_SITE: u32 = 3;

/// A piece as one world has run it. The moments of its accesses are their positions.
pub struct Execution {
    pub thread: ThreadId,
    /// The indexes of its thread and of its piece.
    pub slot: usize,
    pub index: usize,
    pub is_atomic: bool,
    /// The [`Piece::latest`](crate::forward::concurrency::Piece::latest) of its piece.
    pub latest: u64,
    /// What came before it.
    pub clock: Clock,
    /// The registers before it, if other worlds may have had others.
    pub registers: Option<Box<RegisterFile<KnownBits>>>,
    pub accesses: Vec<Access>,
    /// The memory from which it has taken values.
    pub loads: Footprint,
    pub stores: Arc<Footprint>,
    /// The races for which its loads were vetoed, by the positions of those.
    pub vetoes: Vec<(Position, [Racer; 2])>,
    /// The memory that is unknown after it because another thread stored there too, and one such race.
    pub overwritten: Option<(RangeSet<u64>, [Racer; 2])>,
}

impl Execution {
    pub fn racer(&self, access: &Access) -> Racer {
        Racer { thread: self.thread, position: Position(access.moment.0), is_store: access.is_store }
    }

    /// Whether another run of the same piece has loaded and stored the same memory.
    pub fn has_addresses_of(&self, other: &Self) -> bool {
        self.loads.ranges() == other.loads.ranges() && self.stores.ranges() == other.stores.ranges()
    }

    /// Returns its first store to any of a range.
    pub fn store_to(&self, range: &Range<u64>) -> Option<Racer> {
        let mut stores = self.accesses.iter().filter(|access| access.is_store);
        self.stores
            .overlaps(range)
            .then(|| stores.find(|store| intersect(&store.range, range)))?
            .map(|own| self.racer(own))
    }

    /// Returns each load that took a value from where another piece stores, with that race.
    pub fn loads_racing_with<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a Access, [Racer; 2])> {
        let meets = other.stores.ranges().iter().any(|range| self.loads.overlaps(range));
        let loads = self.accesses.iter().take(if meets { usize::MAX } else { 0 });
        let known = loads.filter(|access| !access.is_store && access.value.is_some());
        known.filter_map(|load| Some((load, [self.racer(load), other.store_to(&load.range)?])))
    }

    /// Returns the memory that it and another piece both store to.
    pub fn stores_shared_with<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Range<u64>> {
        let meeting = self.stores.ranges().iter().filter(|range| other.stores.overlaps(range));
        meeting.flat_map(|own| {
            let theirs = other.stores.ranges().iter().filter(|theirs| intersect(own, theirs));
            theirs.map(|theirs| own.start.max(theirs.start)..own.end.min(theirs.end))
        })
    }
}

/// The loads that have turned out to race with a store that was run after them. They give no value in any world.
#[derive(Default)]
pub struct Vetoes {
    loads: BTreeMap<(ThreadId, Position), [Racer; 2]>,
    /// How often each instruction has raced at each address, and its last race.
    sites: BTreeMap<(Address, u64), (u32, [Racer; 2])>,
    /// The sites that have raced too often.
    racing_sites: Arc<[(Address, u64)]>,
}

impl Vetoes {
    /// Vetoes a load, which is the first of a race.
    pub fn add(&mut self, load: &Access, race: [Racer; 2]) {
        self.loads.insert((race[0].thread, race[0].position), race);
        let site = (load.pc, load.range.start);
        let (count, last) = self.sites.entry(site).or_insert((0, race));
        (*count, *last) = (*count + 1, race);
        if *count == RACES_OF_A_SITE {
            self.racing_sites = self.racing_sites.iter().copied().chain([site]).collect();
        }
    }

    /// Returns a log for a thread's piece, which vetoes those loads and any from what the pieces `beside` it store to.
    pub fn log_for(&self, thread: ThreadId, positions: &Range<Position>, beside: &[Arc<Execution>]) -> AccessLog {
        let own = self.loads.range((thread, positions.start)..(thread, positions.end));
        let mut log = AccessLog::default();
        log.racing_moments = own.map(|(&(_, position), _)| Moment(position.0)).collect();
        log.racing_memory = beside.iter().map(|other| other.stores.clone()).collect();
        log.racing_sites = self.racing_sites.clone();
        log
    }

    /// Returns the race for which such a log has vetoed a load.
    pub fn race_of(&self, thread: ThreadId, load: &Access, beside: &[Arc<Execution>]) -> Option<[Racer; 2]> {
        let own = Racer { thread, position: Position(load.moment.0), is_store: false };
        let present = beside.iter().find_map(|other| Some([own, other.store_to(&load.range)?]));
        let earlier = || self.sites.get(&(load.pc, load.range.start)).map(|&(_, race)| race);
        present.or_else(|| self.loads.get(&(thread, own.position)).copied()).or_else(earlier)
    }
}
