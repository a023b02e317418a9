//! One order of the threads so far: how far each has come, and what it is known to have come after.

use std::collections::BTreeMap;
use std::sync::Arc;

use etmdb_core::ThreadId;
use rustc_hash::FxHashSet;

use super::execution::Execution;
use crate::forward::concurrency::{Atomic, Clock, Piece};
use crate::forward::process::Checkpoint;

/// Each thread with its pieces.
pub type Threads = [(ThreadId, Vec<Piece>)];

/// What a world can do next.
pub enum Options {
    /// It runs a piece of this thread, whose place among the others does not matter.
    Plain(usize),
    /// It runs an atomic piece of any of these threads. There are none if its evidence contradicts itself.
    Atomic(Vec<usize>),
    Finished,
}

/// The pieces that have run, and that nothing orders with one that is about to.
#[derive(Default)]
pub struct Beside {
    /// The pieces that race with the next one, wherever both touch the same memory.
    pub racing: Vec<Arc<Execution>>,
    /// The atomic pieces that the next one follows, but whose stores it may miss if it only loads.
    pub stale: Vec<Arc<Execution>>,
}

#[derive(Clone)]
pub struct World {
    /// The process, unless the replay itself stands there.
    pub state: Option<Checkpoint>,
    /// The index of each thread's next piece.
    pub next: Vec<u32>,
    /// What each thread has acquired.
    clocks: Vec<Clock>,
    /// What has been released at each address, and the latest that any release there can have been.
    released: BTreeMap<u64, (Clock, u64)>,
    /// The pieces that have run, and that may not have come before all that are still to.
    recent: Vec<Arc<Execution>>,
    /// Its node in the window, unless it has done nothing there yet.
    pub node: Option<usize>,
}

impl World {
    pub fn new(threads: usize) -> Self {
        let (next, released, recent) = (vec![0; threads], BTreeMap::new(), Vec::new());
        Self { state: None, clocks: vec![Clock::from(&next[..]); threads], next, released, recent, node: None }
    }

    /// Returns how many pieces it has run.
    pub fn level(&self) -> u64 {
        self.next.iter().copied().map(u64::from).sum()
    }

    /// Returns the next piece of each thread that has one.
    pub fn waiting<'a>(&self, threads: &'a Threads) -> impl Iterator<Item = (usize, &'a Piece)> {
        threads
            .iter()
            .zip(&self.next)
            .enumerate()
            .filter_map(|(slot, ((_, own), &next))| Some((slot, own.get(next as usize)?)))
    }

    /// Whether it has run all that a thread's piece comes after by system calls.
    pub fn allows(&self, slot: usize, piece: &Piece) -> bool {
        piece.clock.iter().zip(&self.next).enumerate().all(|(other, (needed, done))| other == slot || needed <= done)
    }

    /// Returns what it can do next. That depends only on how far it has come, so worlds that have parted meet again.
    pub fn options(&self, threads: &Threads) -> Options {
        let Some(deadline) = self.waiting(threads).map(|(_, piece)| piece.latest).min() else {
            return Options::Finished;
        };
        let ready =
            || self.waiting(threads).filter(|&(slot, piece)| piece.earliest <= deadline && self.allows(slot, piece));
        match ready().filter(|(_, piece)| piece.kind.atomic().is_none()).min_by_key(|(_, piece)| piece.earliest) {
            Some((slot, _)) => Options::Plain(slot),
            None => Options::Atomic(ready().map(|(slot, _)| slot).collect()),
        }
    }

    /// Whether all that it has run came before all that it has not.
    pub fn is_quiet(&self) -> bool {
        self.recent.is_empty()
    }

    /// Returns what a thread's next piece comes after.
    pub fn clock_for(&self, slot: usize, piece: &Piece) -> Clock {
        combine(&self.clocks[slot], &piece.clock, u32::max)
    }

    /// Returns the pieces that it has run beside a thread's next, whose clock that is.
    pub fn beside(&self, slot: usize, piece: &Piece, clock: &Clock) -> Beside {
        let mut beside = Beside::default();
        for other in &self.recent {
            if other.slot == slot || other.latest < piece.earliest || clock[other.slot] as usize > other.index {
                continue;
            }
            match piece.kind.atomic().zip(other.atomic) {
                None => beside.racing.push(other.clone()),
                Some((own, theirs)) if own.may_only_load && (theirs.is_store_late || !own.acquires) => {
                    beside.stale.push(other.clone());
                }
                Some(_) => {}
            }
        }
        beside
    }

    /// Notes that a thread's next piece has run.
    pub fn note(&mut self, threads: &Threads, execution: Arc<Execution>) {
        let Execution { slot, index, latest, .. } = *execution;
        let mut clock = execution.clock.clone();
        if let Some(Atomic { acquires, releases, .. }) = execution.atomic
            && let Some(address) = execution.accesses.last().map(|access| access.range.start)
        {
            if let Some((released, _)) = self.released.get(&address).filter(|_| acquires) {
                clock = combine(&clock, released, u32::max);
            }
            if releases && execution.stores.footprint.overlaps(&(address..address + 1)) {
                let own = (0..).zip(&*clock).map(|(other, &done)| if other == slot { index as u32 + 1 } else { done });
                let own: Clock = own.collect();
                let (all, last) = self.released.entry(address).or_insert_with(|| (own.clone(), latest));
                (*all, *last) = (combine(all, &own, u32::max), latest.max(*last));
            }
        }
        self.clocks[slot] = clock;
        self.next[slot] += 1;
        self.recent.push(execution);
        self.forget_past(threads);
    }

    /// Drops what every piece that is still to run is known to come after.
    pub fn forget_past(&mut self, threads: &Threads) {
        let waiting = Vec::from_iter(self.waiting(threads));
        let clocks = &self.clocks;
        self.recent.retain(|old| {
            waiting.iter().any(|&(slot, piece)| {
                let is_acquired = clocks[slot][old.slot].max(piece.clock[old.slot]) as usize > old.index;
                slot != old.slot && old.latest >= piece.earliest && !is_acquired
            })
        });
        let now = waiting.iter().map(|(_, piece)| piece.earliest).min().unwrap_or(u64::MAX);
        self.released.retain(|_, (_, latest)| *latest >= now);
    }

    /// Takes in a world that has come as far. Of the order, it keeps what holds in both.
    pub fn absorb(&mut self, other: Self) {
        for (own, theirs) in self.clocks.iter_mut().zip(&other.clocks) {
            *own = combine(own, theirs, u32::min);
        }
        self.released.retain(|address, (own, latest)| {
            let Some((theirs, their_latest)) = other.released.get(address) else { return false };
            (*own, *latest) = (combine(own, theirs, u32::min), (*latest).max(*their_latest));
            true
        });
        // Most of what two worlds have run is from before they parted.
        let shared = FxHashSet::from_iter(self.recent.iter().map(Arc::as_ptr));
        for theirs in other.recent.into_iter().filter(|theirs| !shared.contains(&Arc::as_ptr(theirs))) {
            let is_same = |own: &Arc<Execution>| {
                (own.slot, own.index) == (theirs.slot, theirs.index) && own.accesses == theirs.accesses
            };
            if !self.recent.iter().rev().any(is_same) {
                self.recent.push(theirs);
            }
        }
    }
}

/// Returns the clock that has what `pick` makes of the two counts of each thread.
pub fn combine(one: &Clock, other: &Clock, pick: fn(u32, u32) -> u32) -> Clock {
    let picked = || one.iter().zip(other.iter()).map(|(&a, &b)| pick(a, b));
    if Arc::ptr_eq(one, other) || picked().eq(one.iter().copied()) { one.clone() } else { picked().collect() }
}
