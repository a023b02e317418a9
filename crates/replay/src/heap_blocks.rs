//! Finds the blocks of the heap that have ever held an address, newest first.

use etmdb_core::{Address, ThreadId};
use etmdb_history::Position;
use etmdb_values::Order;
use rustc_hash::FxHashMap;

use crate::context::Recovered;
use crate::heap_log::{HeapCall, HeapEffect};
use crate::view::View;

/// How far an address may be beyond the end of a block, and before its start, to count as near it.
const NEAR_END: u64 = 4096;
const NEAR_START: u64 = 64;

/// One block, from its allocation to its release.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its address.
    pub start: Address,
    /// Its allocation, unless that came before the history, and each resizing that left it in place.
    pub allocations: Vec<HeapCall>,
    /// The calls that were given it to release, in order. More than one is a mistake.
    pub releases: Vec<HeapCall>,
    /// Whether calls with unknown values, or gaps, have come since its allocation.
    pub may_lack_calls: bool,
}

fn size_of(call: &HeapCall) -> u64 {
    if let HeapEffect::Allocation { size, .. } = call.effect { size } else { 0 }
}

impl Block {
    /// Returns its size at a place, or its first if that came before it.
    pub fn size_at(&self, order: &Order<'_>, place: (ThreadId, Position)) -> Option<u64> {
        let last = self.allocations.iter().rfind(|call| order.is_before(call.place(), place) == Some(true));
        last.or(self.allocations.first()).map(size_of)
    }

    /// Whether it has held an address at any time. One of no size holds its own.
    pub fn has_held(&self, address: Address) -> bool {
        address - self.start < self.allocations.iter().map(size_of).max().unwrap_or(0).max(1)
    }

    /// Whether it was allocated before a place, if that is known.
    pub fn is_allocated_by(&self, order: &Order<'_>, place: (ThreadId, Position)) -> Option<bool> {
        self.allocations.first().map_or(Some(true), |call| order.is_before(call.place(), place))
    }

    /// Whether it was released before a place, if that is known.
    pub fn is_released_by(&self, order: &Order<'_>, place: (ThreadId, Position)) -> Option<bool> {
        self.releases.first().map_or(Some(false), |call| order.is_before(call.place(), place))
    }

    /// Whether it may be in use at a place.
    pub fn may_be_live_at(&self, order: &Order<'_>, place: (ThreadId, Position)) -> bool {
        self.is_allocated_by(order, place) != Some(false) && self.is_released_by(order, place) != Some(true)
    }

    /// Returns how many bytes lie between it and an address that it does not hold.
    fn distance(&self, address: Address) -> u64 {
        let size = self.allocations.last().map_or(0, size_of);
        if address < self.start { self.start - address } else { (address - self.start).saturating_sub(size) }
    }
}

/// A search through the allocators' calls, from the end of history. It is made a span at a time.
pub(crate) struct BlockSearch {
    address: Address,
    place: (ThreadId, Position),
    /// An allocation whose block is wanted, wherever that lies.
    wanted: Option<HeapCall>,
    /// How many spans are left.
    spans: usize,
    /// The earliest call that was given each block whose allocation is still to be found.
    next_calls: FxHashMap<Address, HeapCall>,
    /// The calls after those, newest first.
    later_calls: FxHashMap<Address, Vec<HeapCall>>,
    /// The blocks that have held the address, newest first.
    pub blocks: Vec<Block>,
    /// The block of the wanted allocation.
    pub owner: Option<Block>,
    /// The nearest block that does not hold the address, of those that are in use at the place.
    pub nearest: Option<Block>,
    /// How many calls have had unknown values, counting gaps.
    pub unknown_calls: u64,
}

impl BlockSearch {
    pub fn new(view: &mut View<'_>, address: Address, place: (ThreadId, Position), wanted: Option<HeapCall>) -> Self {
        Self {
            address,
            place,
            wanted,
            spans: view.values().spans(),
            next_calls: FxHashMap::default(),
            later_calls: FxHashMap::default(),
            blocks: Vec::new(),
            owner: None,
            nearest: None,
            unknown_calls: 0,
        }
    }

    /// Returns how many spans are left to search.
    pub fn spans_left(&self) -> usize {
        self.spans
    }

    /// Searches a little further.
    pub fn advance(&mut self, view: &mut View<'_>) {
        let Some(span) = self.spans.checked_sub(1) else { return };
        let histories = view.histories();
        let Recovered { values, heap, .. } = view.cx.recovered();
        let Some(calls) = heap.calls(values, histories, span) else { return };
        for &call in calls.iter().rev() {
            match call.effect {
                HeapEffect::Allocation { start, replaces, .. } if replaces == Some(start) => self.note_use(start, call),
                HeapEffect::Allocation { start, replaces, .. } => {
                    self.note_allocation(view, start, Some(call));
                    if let Some(old) = replaces {
                        self.note_use(old, call);
                    }
                }
                HeapEffect::Release(start) => self.note_use(start, call),
                HeapEffect::Nothing => {}
                HeapEffect::Unknown => self.unknown_calls += 1,
            }
        }
        self.spans = span;
        if span == 0 {
            // These were allocated before the history.
            let older =
                self.next_calls.iter().filter(|&(&start, call)| start == self.address || resized_block(call).is_some());
            // What is freed from the middle of a block is a bad pointer, and no block.
            let order = view.order();
            let is_inside = |start, call: &HeapCall| {
                self.blocks.iter().any(|block| block.has_held(start) && block.may_be_live_at(&order, call.place()))
            };
            for start in
                Vec::from_iter(older.filter(|&(&start, call)| !is_inside(start, call)).map(|(&start, _)| start))
            {
                self.note_allocation(view, start, None);
            }
        }
    }

    /// Notes a call that was given a block.
    fn note_use(&mut self, start: Address, call: HeapCall) {
        if let Some(later) = self.next_calls.insert(start, call) {
            self.later_calls.entry(start).or_default().push(later);
        }
    }

    fn note_allocation(&mut self, view: &mut View<'_>, start: Address, allocation: Option<HeapCall>) {
        let next = self.next_calls.remove(&start);
        let later = self.later_calls.remove(&start).unwrap_or_default();
        let calls = || allocation.iter().chain(&next).chain(later.iter().rev());
        let is_allocation =
            |call: &&HeapCall| matches!(call.effect, HeapEffect::Allocation { start: own, .. } if own == start);
        let size = calls().filter(is_allocation).map(size_of).max().unwrap_or(0);
        let is_near = (self.address + NEAR_START) - start < size.saturating_add(NEAR_START + NEAR_END);
        let is_wanted = self.wanted.is_some_and(|wanted| calls().filter(is_allocation).any(|call| *call == wanted));
        if !is_near && !is_wanted {
            return;
        }
        let (allocations, mut releases): (Vec<HeapCall>, Vec<HeapCall>) = calls().partition(is_allocation);
        if releases.len() > 1 {
            let first = releases[0];
            releases.retain(|call| *call == first || !empties_thread_cache(view, call));
        }
        let block = Block { start, allocations, releases, may_lack_calls: self.unknown_calls > 0 };
        if is_wanted {
            self.owner = Some(block.clone());
        }
        if block.has_held(self.address) {
            self.blocks.push(block);
        } else if is_near
            && self.nearest.as_ref().is_none_or(|nearest| block.distance(self.address) < nearest.distance(self.address))
            && block.may_be_live_at(&view.order(), self.place)
        {
            self.nearest = Some(block);
        }
    }
}

/// Returns the block that a call resized in place, if it did.
fn resized_block(call: &HeapCall) -> Option<Address> {
    let HeapEffect::Allocation { start, replaces, .. } = call.effect else { return None };
    replaces.filter(|&old| old == start)
}

/// Whether a release is glibc's own. As a thread exits, that passes the blocks which it has cached to `free` again.
fn empties_thread_cache(view: &mut View<'_>, call: &HeapCall) -> bool {
    let Ok(history) = view.history(call.thread) else { return false };
    let [caller, callee] = [call.entry - 1, call.entry].map(|position| view.cursor().instruction(history, position));
    let Some((caller, callee)) = caller.zip(callee) else { return false };
    let is_own = caller.space.module(caller.address) == callee.space.module(callee.address)
        && !caller.space.is_in_plt(caller.address);
    is_own
        && caller.space.function(caller.address).is_none_or(|function| {
            ["tcache_thread_shutdown", "arena_thread_freeres"].iter().any(|name| function.name().contains(name))
        })
}
