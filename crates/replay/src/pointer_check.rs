//! Judges a pointer into the heap: which block it is from, and whether it is stale or out of bounds.

use etmdb_core::{Address, ThreadId};
use etmdb_history::Position;

use crate::context::Recovered;
use crate::heap_blocks::{Block, BlockSearch};
use crate::heap_log::HeapCall;
use crate::trail::{Holder, Trail, TrailEnd, TrailSearch};
use crate::view::View;

/// How many stores a pointer is followed through, on the way to its allocation.
const MOST_STORES: usize = 24;

/// What is known of a pointer at a place.
pub struct PointerFacts {
    /// What is wrong with it, if anything.
    pub verdict: Verdict,
    /// Whether the pointer was followed to the allocation of the verdict's block, with no doubt on the way.
    pub is_proven: bool,
    /// Whether it was made from that allocation's result by more than adding constants.
    pub is_derived: bool,
    /// The block that holds the address at that place.
    pub live: Option<Block>,
    /// The blocks that have held it, oldest first. They are all there only after a whole search.
    pub blocks: Vec<Block>,
    /// How many of the calls that were searched had unknown values, counting gaps.
    pub unknown_calls: u64,
}

/// How a pointer relates to the heap.
pub enum Verdict {
    /// It points into this block, which is in use.
    Live(Block),
    /// It points into this block, which has been released.
    Stale(Block),
    /// It is from this block or next to it, and points outside it.
    OutOfBounds(Block),
    /// No block that is known has held its address so far.
    NotInHeap,
    /// The code has no allocator that is known.
    NoAllocator,
}

enum Stage {
    Following(Box<TrailSearch>),
    Searching(Box<BlockSearch>, Option<Trail>),
}

/// The search for some [`PointerFacts`]. It is made a little at a time.
pub struct PointerCheck {
    address: Address,
    place: (ThreadId, Position),
    is_whole: bool,
    stage: Option<Stage>,
}

impl PointerCheck {
    /// Begins to judge an address at a place. `holder` has the pointer, or the one that the address was made from.
    ///
    /// Unless the search `is_whole`, it ends as soon as the verdict is known.
    pub fn new(
        view: &mut View<'_>,
        place: (ThreadId, Position),
        address: Address,
        holder: Option<Holder>,
        is_whole: bool,
    ) -> Self {
        let stage = match holder {
            Some(holder) => Stage::Following(Box::new(TrailSearch::new(view, place, holder, MOST_STORES))),
            None => Stage::Searching(Box::new(BlockSearch::new(view, address, place, None)), None),
        };
        Self { address, place, is_whole, stage: Some(stage) }
    }

    /// Returns how much of the search through the allocators' calls is done.
    pub fn percent_done(&self, view: &mut View<'_>) -> u64 {
        let Some(Stage::Searching(search, _)) = &self.stage else { return 0 };
        100 - (100 * search.spans_left()).div_ceil(view.values().spans().max(1)) as u64
    }

    /// Works for a moment. Returns the facts once, when they are known.
    pub fn advance(&mut self, view: &mut View<'_>) -> Option<PointerFacts> {
        self.stage = Some(match self.stage.take()? {
            Stage::Following(mut search) => {
                if !search.advance(view) {
                    self.stage = Some(Stage::Following(search));
                    return None;
                }
                let trail = search.finish(view);
                let search = BlockSearch::new(view, self.address, self.place, allocation_of(&trail));
                // A pointer that the program has made itself is to its stack or its variables.
                if !self.is_whole && matches!(trail.end, TrailEnd::Made(_)) {
                    return Some(self.judge(view, search, None));
                }
                Stage::Searching(Box::new(search), Some(trail))
            }
            Stage::Searching(mut search, trail) => {
                search.advance(view);
                let order = view.order();
                let has_holder =
                    search.blocks.iter().any(|block| block.is_allocated_by(&order, self.place) == Some(true));
                let is_settled =
                    has_holder && (search.owner.is_some() || trail.as_ref().and_then(allocation_of).is_none());
                if search.spans_left() == 0 || is_settled && !self.is_whole {
                    return Some(self.judge(view, *search, trail));
                }
                Stage::Searching(search, trail)
            }
        });
        None
    }

    /// Works to the end, and returns the facts.
    pub fn finish(mut self, view: &mut View<'_>) -> PointerFacts {
        loop {
            if let Some(facts) = self.advance(view) {
                return facts;
            }
        }
    }

    fn judge(&self, view: &mut View<'_>, search: BlockSearch, trail: Option<Trail>) -> PointerFacts {
        let (order, &Self { address, place, .. }) = (view.order(), self);
        let BlockSearch { mut blocks, owner, nearest, unknown_calls, .. } = search;
        let holds = |block: &Block| address - block.start < block.size_at(&order, place).unwrap_or(1).max(1);
        let live = blocks.iter().find(|block| block.may_be_live_at(&order, place) && holds(block)).cloned();
        let is_released = |block: &Block| block.is_released_by(&order, place) == Some(true);
        let of_owner = owner.and_then(|block| match block.is_released_by(&order, place)? {
            // A pointer may be moved to a new block by adding the distance between the two.
            true => block.has_held(address).then_some(Verdict::Stale(block)),
            false if holds(&block) => Some(Verdict::Live(block)),
            false => Some(Verdict::OutOfBounds(block)),
        });
        let has_no_doubt = |trail: &Trail| {
            trail.hops.iter().all(|hop| hop.is_save || hop.write.as_ref().is_ok_and(|write| write.doubts.is_empty()))
        };
        let is_proven = of_owner.is_some() && trail.as_ref().is_some_and(has_no_doubt);
        let histories = view.histories();
        let Recovered { heap, .. } = view.cx.recovered();
        let verdict = of_owner
            .or_else(|| live.clone().map(Verdict::Live))
            .or_else(|| blocks.iter().find(|block| is_released(block)).cloned().map(Verdict::Stale))
            .or(nearest.map(Verdict::OutOfBounds))
            .unwrap_or(if heap.has_allocator(histories) { Verdict::NotInHeap } else { Verdict::NoAllocator });
        blocks.reverse();
        PointerFacts {
            verdict,
            is_proven,
            is_derived: trail.is_some_and(|trail| trail.is_derived),
            live,
            blocks,
            unknown_calls,
        }
    }
}

fn allocation_of(trail: &Trail) -> Option<HeapCall> {
    if let TrailEnd::Allocated(call) = trail.end { Some(call) } else { None }
}

/// Returns the call of an allocator that is under way at a place, if there is one.
pub fn allocator_call_at(view: &mut View<'_>, (thread, position): (ThreadId, Position)) -> Option<HeapCall> {
    // An allocator's own calls go no deeper than this, even as it aborts.
    const DEEPEST: usize = 12;
    let (histories, history) = (view.histories(), view.history(thread).ok()?);
    let outward = std::iter::successors(Some(position), |&inner| view.cursor().call_of(history, inner));
    let places = Vec::from_iter(outward.take(DEEPEST));
    let Recovered { values, heap, .. } = view.cx.recovered();
    let entry = places.into_iter().rev().find_map(|position| heap.entry_of(histories, (thread, position)))?;
    let span = values.span_of((thread, entry));
    let calls = std::iter::repeat_with(|| heap.calls(values, histories, span)).flatten().next()?;
    calls.iter().find(|call| call.place() == (thread, entry)).copied()
}
