//! Follows, along one order of the threads, which memory may hold something else in another order.

use std::collections::BTreeMap;
use std::sync::Arc;

use rangemap::{RangeMap, RangeSet};

use super::execution::Execution;
use crate::forward::concurrency::Clock;

/// The stores of a window so far.
///
/// A store is open if its value differs between the orders, or if another thread's earlier store to the same memory comes
/// after it in any of them.
#[derive(Default)]
pub struct OpenStores {
    /// The memory whose last store is open.
    memory: Arc<RangeSet<u64>>,
    /// The index and the latest time of the last piece that stored to each address, by the slot of its thread.
    last: BTreeMap<usize, RangeMap<u64, (usize, u64)>>,
}

impl OpenStores {
    /// Takes the next piece, with the earliest that it can have run and what it follows in every order. Its stores to
    /// `open` are known to be open. Returns the memory that is in doubt at any time in it, if there is any.
    pub fn note(
        &mut self,
        own: &Execution,
        (earliest, clock): (u64, &Clock),
        mut open: RangeSet<u64>,
    ) -> Option<Arc<RangeSet<u64>>> {
        let stored = own.stores.footprint.ranges().iter().filter(|range| !range.is_empty());
        for range in stored.clone() {
            for (&slot, theirs) in self.last.iter().filter(|&(&slot, _)| slot != own.slot) {
                let may_follow = |&(index, latest): &(usize, u64)| clock[slot] as usize <= index && latest >= earliest;
                let unordered = theirs.overlapping(range).filter(|(_, piece)| may_follow(piece));
                open.extend(unordered.map(|(theirs, _)| theirs.start.max(range.start)..theirs.end.min(range.end)));
            }
            self.last.entry(own.slot).or_default().insert(range.clone(), (own.index, own.latest));
        }
        if !open.is_empty() {
            Arc::make_mut(&mut self.memory).extend(open.iter().cloned());
        }
        let during = self.memory.clone();
        // A range that may only have been written to, as by a call, settles nothing.
        let certain = own.accesses.iter().filter(|access| access.is_store && access.change.is_some());
        for range in certain.map(|store| &store.range).filter(|range| !open.overlaps(range)) {
            if self.memory.overlaps(range) {
                Arc::make_mut(&mut self.memory).remove(range.clone());
            }
        }
        (!during.is_empty()).then_some(during)
    }
}
