//! Puts one thread's time slices in order across CPUs. Where nothing proves the order, there is a gap.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use etmdb_core::ThreadId;
use etmdb_decode::{Gap, Loss};

use super::summary::Piece;
use super::time_slices::{LaneId, LossInterval, TimeSlice, Timing};

/// How many of the losses in one gap are placed in time.
const MOST_PLACED: usize = 4;

/// The next part of a thread's history.
pub(super) enum Item {
    /// A piece, with the span of its chunk's period.
    Piece(Piece, Range<usize>),
    Gap(Gap),
    /// The last gap hides some of this span, or of the whole run if the loss cannot be placed.
    Lost(Option<Range<usize>>),
}

/// Passes on a thread's pieces and gaps in order. Within a lane, `time_slices` and `losses` must be in their true
/// order.
pub(super) fn merge(
    thread: ThreadId,
    time_slices: Vec<TimeSlice>,
    losses: &[Vec<LossInterval>],
    mut emit: impl FnMut(Item),
) {
    let mut queues: BTreeMap<LaneId, VecDeque<TimeSlice>> = BTreeMap::new();
    for time_slice in time_slices {
        queues.entry(time_slice.timing.lane).or_default().push_back(time_slice);
    }
    let mut losses: Vec<&[LossInterval]> = losses.iter().map(Vec::as_slice).collect();
    // The newest time slice taken from each lane.
    let mut taken: BTreeMap<LaneId, Timing> = BTreeMap::new();
    let mut previous: Option<Timing> = None;
    loop {
        let heads = || queues.values().filter_map(VecDeque::front).map(|time_slice| &time_slice.timing);
        let is_held_back = |timing: &Timing| heads().any(|other| other.precedes(timing));
        let lane = heads().min_by_key(|timing| (is_held_back(timing), timing.likely_order())).map(|timing| timing.lane);
        let time_slice = lane.and_then(|lane| queues.get_mut(&lane)?.pop_front());
        let next = time_slice.as_ref().map(|time_slice| &time_slice.timing);

        for lane in &mut losses {
            let is_past = |loss: &LossInterval| previous.as_ref().is_some_and(|last| loss.timing.precedes(last));
            *lane = &lane[lane.iter().take_while(|loss| is_past(loss)).count()..];
            let between = lane.iter().take_while(|loss| next.is_none_or(|next| !next.precedes(&loss.timing)));
            let mut found = between.filter(|loss| loss.thread.is_none_or(|only| only == thread) && !is_past(loss));
            if let Some(first) = found.next() {
                emit(Item::Gap(first.gap.clone()));
                emit(Item::Lost(span_of(first)));
                // There can be thousands, between each two time slices.
                for loss in found.by_ref().take(MOST_PLACED) {
                    emit(Item::Lost(span_of(loss)));
                }
                if found.next().is_some() {
                    emit(Item::Lost(None));
                }
            }
        }

        let Some(TimeSlice { timing, pieces, .. }) = time_slice else { return };
        let is_placed = taken.values().all(|earlier| earlier.precedes(&timing))
            && queues.values().filter_map(VecDeque::front).all(|later| timing.precedes(&later.timing));
        if !is_placed {
            emit(Item::Gap(Gap::Unordered));
        }
        for piece in pieces {
            emit(Item::Piece(piece, timing.period.span.clone()));
        }
        if !is_placed {
            emit(Item::Gap(Gap::Unordered));
        }
        taken.insert(timing.lane, timing.clone());
        previous = Some(timing);
    }
}

/// Returns the span in which a thread ran unseen, if the loss is known to be of that time alone. The kernel's failures
/// are dated only by their start.
fn span_of(loss: &LossInterval) -> Option<Range<usize>> {
    let is_dated = loss.thread.is_some() && !matches!(loss.gap, Gap::Lost(cause) if cause != Loss::Wrapped);
    is_dated.then(|| loss.timing.period.span.clone())
}
