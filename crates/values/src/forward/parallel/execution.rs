//! One run of one piece, with the accesses that it made and the races among them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_history::Position;
use rangemap::RangeSet;

use crate::algebra::KnownBits;
use crate::forward::concurrency::{Atomic, Clock, Racer};
use crate::forward::gaps::Way;
use crate::forward::memory::{Access, AccessLog, Footprint, MOST_VALUES, Outcome, Stores};
use crate::interpreter::intersect;
use crate::path::Moment;
use crate::semantics::RegisterFile;

/// After so many races with unknown values, a load from one address never has a value. Each means running pieces again.
const RACES_OF_A_SITE: u32 = 3;

/// A piece as one world has run it. The moments of its accesses are their positions.
pub struct Execution {
    pub thread: ThreadId,
    /// The indexes of its thread and of its piece.
    pub slot: usize,
    pub index: usize,
    /// How it orders others, if it is atomic.
    pub atomic: Option<Atomic>,
    /// Its way, if it is a gap. All its accesses then have the position after that.
    pub way: Option<Arc<Way>>,
    /// The [`Piece::latest`](crate::forward::concurrency::Piece::latest) of its piece.
    pub latest: u64,
    /// What came before it.
    pub clock: Clock,
    /// The registers before it, if other worlds may have had others.
    pub registers: Option<Box<RegisterFile<KnownBits>>>,
    pub accesses: Vec<Access>,
    /// The memory from which it has taken values.
    pub loads: Footprint,
    pub stores: Arc<Stores>,
    /// What its racing loads were given, and a race of each.
    pub outcomes: Vec<(Outcome, [Racer; 2])>,
    /// The memory that is unknown after it because another thread stored there too, and one such race.
    pub overwritten: Option<(RangeSet<u64>, [Racer; 2])>,
}

impl Execution {
    pub fn racer(&self, access: &Access) -> Racer {
        Racer { thread: self.thread, position: Position(access.moment.0), is_store: access.is_store }
    }

    /// Returns its first store to any of a range.
    pub fn store_to(&self, range: &Range<u64>) -> Option<Racer> {
        self.stores.to(range).next().map(|store| self.racer(store))
    }

    /// Returns each load that took a value from where another piece stores, with each such store.
    pub fn loads_racing_with<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a Access, &'a Access)> {
        let meets = other.stores.footprint.ranges().iter().any(|range| self.loads.overlaps(range));
        let loads = self.accesses.iter().take(if meets { usize::MAX } else { 0 });
        let known = loads.filter(|access| !access.is_store && access.value.is_some());
        known.flat_map(|load| other.stores.to(&load.range).map(move |store| (load, store)))
    }

    /// Whether it and another piece touch the same memory, and one of them stores there.
    pub fn races_with(&self, other: &Self) -> bool {
        self.loads_racing_with(other).chain(other.loads_racing_with(self)).next().is_some()
            || self.stores_shared_with(other).next().is_some()
    }

    /// Returns the memory that it and another piece both store to.
    pub fn stores_shared_with<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Range<u64>> {
        let (own, theirs) = (&self.stores.footprint, &other.stores.footprint);
        own.ranges().iter().filter(|range| theirs.overlaps(range)).flat_map(|own| {
            let theirs = theirs.ranges().iter().filter(|theirs| intersect(own, theirs));
            theirs.map(|theirs| own.start.max(theirs.start)..own.end.min(theirs.end))
        })
    }
}

/// The stores that have turned out to race with one load, though they were run after it.
struct LaterStores {
    /// Their values, with `None` for any that are not known.
    values: Vec<Option<u64>>,
    /// Whether any of them is not atomic.
    has_plain: bool,
    first_race: [Racer; 2],
}

/// The races that have been found by running a store after a load. They hold in every world.
#[derive(Default)]
pub struct Races {
    /// The stores, by the thread, the position and the address of the load.
    loads: BTreeMap<(ThreadId, Position, u64), LaterStores>,
    /// How often each instruction has lost its value at each address, and its last race.
    sites: BTreeMap<(Address, u64), (u32, [Racer; 2])>,
    /// The sites that have lost it too often.
    racing_sites: Arc<[(Address, u64)]>,
}

impl Races {
    /// Notes a race of a load with a store. Returns whether that gives the load a value with which it has not been run.
    pub fn add(&mut self, (loader, load): (&Execution, &Access), (storer, store): (&Execution, &Access)) -> bool {
        let (value, race) =
            (store.change_of(&load.range).map(|[_, stored]| stored), [loader.racer(load), storer.racer(store)]);
        if value == load.value {
            return false;
        }
        let later = self.loads.entry((race[0].thread, race[0].position, load.range.start));
        let LaterStores { values, has_plain, .. } =
            later.or_insert(LaterStores { values: Vec::new(), has_plain: false, first_race: race });
        *has_plain |= storer.atomic.is_none();
        if values.contains(&value) {
            return false;
        }
        values.push(value);
        if value.is_none() || values.len() == MOST_VALUES {
            let site = (load.pc, load.range.start);
            let (count, last) = self.sites.entry(site).or_insert((0, race));
            (*count, *last) = (*count + 1, race);
            if *count == RACES_OF_A_SITE {
                self.racing_sites = self.racing_sites.iter().copied().chain([site]).collect();
            }
        }
        true
    }

    /// Whether a plain store has turned out to race with a thread's load.
    pub fn has_plain_store(&self, thread: ThreadId, load: &Access) -> bool {
        self.loads.get(&(thread, Position(load.moment.0), load.range.start)).is_some_and(|later| later.has_plain)
    }

    /// Returns a log for a thread's piece, which knows of those stores and of the ones in the pieces `beside` it.
    pub fn log_for(&self, thread: ThreadId, positions: &Range<Position>, beside: &[Arc<Execution>]) -> AccessLog {
        let mut log = AccessLog::default();
        for (&(_, position, address), later) in
            self.loads.range((thread, positions.start, 0)..(thread, positions.end, 0))
        {
            log.later_stores.extend(later.values.iter().map(|&value| Outcome {
                moment: Moment(position.0),
                address,
                value,
            }));
        }
        log.earlier_stores = beside.iter().map(|other| other.stores.clone()).collect();
        log.racing_sites = self.racing_sites.clone();
        log
    }

    /// Returns the outcome of a load that such a log has found to race, and one of its races.
    pub fn outcome(&self, thread: ThreadId, load: &Access, beside: &[Arc<Execution>]) -> Option<(Outcome, [Racer; 2])> {
        let (own, address) = (Racer { thread, position: Position(load.moment.0), is_store: false }, load.range.start);
        let race = (beside.iter().find_map(|other| Some([own, other.store_to(&load.range)?])))
            .or_else(|| self.loads.get(&(thread, own.position, address)).map(|later| later.first_race))
            .or_else(|| self.sites.get(&(load.pc, address)).map(|&(_, race)| race))?;
        Some((Outcome { moment: load.moment, address, value: load.value }, race))
    }
}
