//! The order of all threads' instructions and gaps between two snapshots, as far as the chunks of trace show it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_decode::{Gap, Loss, Segment};

use super::slice::Origin;
use super::{History, Position};

/// Some consecutive positions of each thread.
pub type Parts = BTreeMap<ThreadId, Range<Position>>;

/// What one thread did with no other between.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Leg {
    /// It ran the instructions at these positions.
    Traced(ThreadId, Range<Position>),
    /// It may have run unseen, in the gap before this position.
    Lost(ThreadId, Position),
}

impl Leg {
    /// Returns its thread.
    pub fn thread(&self) -> ThreadId {
        let (Self::Traced(thread, _) | Self::Lost(thread, _)) = *self;
        thread
    }
}

/// What the threads of a process did between two snapshots.
pub struct Course {
    /// The legs. Each thread's are in order.
    pub legs: Vec<Leg>,
    /// Whether that is the true order of them all, so that no two threads ran at once.
    pub is_serial: bool,
}

/// A slice or a gap.
struct Item<'a> {
    leg: Leg,
    period: Range<u64>,
    /// Its period, and then its place in its chunk.
    key: (u64, u64, usize, u64),
    segment: Option<&'a Arc<Segment>>,
}

impl Item<'_> {
    /// Whether it is known to have ended before an item that is sorted after it began.
    fn precedes(&self, later: &Self) -> bool {
        let is_same_stream = self
            .segment
            .zip(later.segment)
            .is_some_and(|(own, other)| Arc::ptr_eq(&own.chunk, &other.chunk) && own.source == other.source);
        is_same_stream || self.period.end <= later.period.start
    }
}

/// Returns the course of these parts of histories, which ran `during` a time.
pub(super) fn of<'a>(
    parts: impl Iterator<Item = (ThreadId, &'a History, Range<Position>)>,
    during: Range<u64>,
) -> Course {
    let mut items: Vec<_> = parts.flat_map(|(thread, history, part)| items(thread, history, part, &during)).collect();
    items.sort_by_key(|item| item.key);
    // Each item is compared with the one that ends last among the turn before it. Earlier turns precede that.
    let (mut is_serial, mut latest): (_, Option<&Item<'_>>) = (true, None);
    for turn in items.chunk_by(|a, b| a.leg.thread() == b.leg.thread()) {
        is_serial &= latest.is_none_or(|latest| turn.iter().all(|item| latest.precedes(item)));
        latest = turn.iter().max_by_key(|item| (item.period.end, item.segment.is_none()));
    }
    let mut legs = Vec::new();
    for Item { leg, .. } in items {
        match (legs.last_mut(), leg) {
            (Some(Leg::Traced(last, positions)), Leg::Traced(thread, more)) if *last == thread => {
                positions.end = more.end;
            }
            (_, leg) => legs.push(leg),
        }
    }
    Course { legs, is_serial }
}

/// Returns the slices and gaps of one thread, with keys that keep them in order.
fn items<'a>(thread: ThreadId, history: &'a History, part: Range<Position>, during: &Range<u64>) -> Vec<Item<'a>> {
    let mut items: Vec<Item<'a>> = Vec::new();
    let slices = history.slices.range(history.slice_index(part.start)..);
    let slices = slices.take_while(|slice| slice.first < part.end).filter(|slice| slice.end() > part.start);
    for slice in slices.filter(|_| !part.is_empty()) {
        let positions = slice.first.max(part.start)..slice.end().min(part.end);
        let (leg, period) = (Leg::Traced(thread, positions.clone()), slice.period.clone());
        let item = match (&slice.origin, items.last()) {
            (Origin::Trace(segment, skip), _) => {
                Item { leg, key: (period.start, period.end, segment.offset(), *skip), period, segment: Some(segment) }
            }
            // An instruction that the kernel carried out follows the one before it.
            (Origin::Emulated(_), Some(last)) => Item { leg, period: last.period.clone(), ..*last },
            (Origin::Emulated(_), None) => Item { leg, key: (0, 0, 0, 0), period: 0..0, segment: None },
        };
        let gap = gap_item(thread, history, positions.start, during, (items.last(), Some(&item)));
        items.extend(gap);
        items.push(item);
    }
    let gap = gap_item(thread, history, part.end, during, (items.last(), None));
    items.extend(gap);
    for index in 1..items.len() {
        items[index].key = items[index].key.max(items[index - 1].key);
    }
    items
}

/// Returns the gap before a position, if the thread may have run in it `during` a time. It lies between two items.
fn gap_item<'a>(
    thread: ThreadId,
    history: &History,
    position: Position,
    during: &Range<u64>,
    (before, after): (Option<&Item<'a>>, Option<&Item<'a>>),
) -> Option<Item<'a>> {
    // These hide nothing that ran between two snapshots. A replay must account for a discontinuity itself.
    let is_idle = |gap: &Gap| {
        matches!(gap, Gap::Dropped | Gap::MovedByDebugger | Gap::Discontinuity(_) | Gap::Lost(Loss::Paused))
    };
    let causes = history.gap_before(position);
    if causes.iter().all(is_idle) {
        return None;
    }
    let losses = &history.losses[history.losses.partition_point(|&(at, _)| at < position)..];
    let periods = losses.iter().take_while(|&&(at, _)| at == position).map(|(_, period)| period);
    let is_placed = periods.clone().next().is_some() && causes.iter().all(|gap| gap.loses_trace() || is_idle(gap));
    let bounds =
        before.map_or(during.start, |item| item.period.start)..after.map_or(during.end, |item| item.period.end);
    let period = if is_placed {
        let own = periods.filter(|period| period.end > during.start && period.start < during.end);
        let start = own.clone().map(|period| period.start).min()?;
        start.max(bounds.start)..own.map(|period| period.end).max()?.min(bounds.end)
    } else {
        bounds
    };
    let key = (period.start, period.end, 0, 0);
    let key = after.map_or(key, |item| key.min(item.key));
    Some(Item { leg: Leg::Lost(thread, position), period, key, segment: None })
}
