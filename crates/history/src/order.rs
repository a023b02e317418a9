//! Puts one thread's stints in order across CPUs. Where nothing proves the order, there is a gap.

use std::collections::{BTreeMap, VecDeque};

use etmdb_core::ThreadId;
use etmdb_decode::Gap;

use super::stints::{Blackout, LaneId, Stint, When};
use super::summary::Piece;

pub(super) enum Item {
    Piece(Piece),
    Gap(Gap),
}

/// `stints` and each list of `blackouts` are in their true order within a lane.
pub(super) fn merge(thread: ThreadId, stints: Vec<Stint>, blackouts: &[Vec<Blackout>], mut emit: impl FnMut(Item)) {
    let mut queues: BTreeMap<LaneId, VecDeque<Stint>> = BTreeMap::new();
    stints.into_iter().for_each(|stint| queues.entry(stint.when.lane).or_default().push_back(stint));
    let mut blackouts: Vec<&[Blackout]> = blackouts.iter().map(Vec::as_slice).collect();
    // The newest stint taken from each lane.
    let mut taken: BTreeMap<LaneId, When> = BTreeMap::new();
    let mut previous: Option<When> = None;
    loop {
        let heads = || queues.values().filter_map(VecDeque::front).map(|stint| &stint.when);
        let is_held_back = |when: &When| heads().any(|other| other.precedes(when));
        let lane = heads().min_by_key(|when| (is_held_back(when), when.likely_order())).map(|when| when.lane);
        let stint = lane.and_then(|lane| queues.get_mut(&lane)?.pop_front());
        let next = stint.as_ref().map(|stint| &stint.when);

        for lane in &mut blackouts {
            let is_past = |blackout: &Blackout| previous.as_ref().is_some_and(|last| blackout.when.precedes(last));
            *lane = &lane[lane.iter().take_while(|blackout| is_past(blackout)).count()..];
            let mut between = lane.iter().take_while(|blackout| next.is_none_or(|next| !next.precedes(&blackout.when)));
            let found =
                between.find(|blackout| blackout.thread.is_none_or(|only| only == thread) && !is_past(blackout));
            found.into_iter().for_each(|blackout| emit(Item::Gap(blackout.gap.clone())));
        }

        let Some(Stint { when, pieces, .. }) = stint else { return };
        let is_placed = taken.values().all(|earlier| earlier.precedes(&when))
            && queues.values().filter_map(VecDeque::front).all(|later| when.precedes(&later.when));
        let doubt = || (!is_placed).then_some(Item::Gap(Gap::Unordered));
        doubt().into_iter().chain(pieces.into_iter().map(Item::Piece)).chain(doubt()).for_each(&mut emit);
        taken.insert(when.lane, when.clone());
        previous = Some(when);
    }
}
