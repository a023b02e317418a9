//! Takes a thread through a gap while others run.
//!
//! A gap is one plain piece. So it can be crossed only if the thread had no atomic access, call or race in it.

use std::ops::{ControlFlow, Range};

use etmdb_core::{Address, ThreadId};
use etmdb_history::Position;
use etmdb_image::AddressSpace;

use super::atomics::Mark;
use super::schedule::Step;
use crate::forward::epoch::Sources;
use crate::forward::free_run::Lookout;
use crate::forward::gaps::{Search, Way, WayFinder, unplaced_stretches};
use crate::forward::replay::Replay;
use crate::forward::runner::Workspace;

/// How many ways through one gap are tried in one world.
const MOST_TRIES: usize = 64;

/// Returns the first way through a gap with which a thread runs some trace after it by itself. The replay is left as
/// it was.
pub fn find_way(
    sources: Sources<'_>,
    workspace: &mut Workspace,
    (finder, replay): (&mut WayFinder, &mut Replay),
    thread: ThreadId,
    traced: Range<Position>,
) -> Option<Way> {
    let ends_epoch = traced.end == replay.epoch.parts[&thread].end;
    let place = (thread, traced.start);
    let mut search = Search::new(place, (!traced.is_empty()).then_some(traced), replay.checkpoint());
    let mut try_ways = || {
        for _ in 0..MOST_TRIES {
            let way = finder.find(sources, workspace, replay, &search)?;
            if !way.crossing.is_certain || way.is_guessing {
                return None;
            }
            replay.restore(search.start.clone());
            replay.cross(sources, workspace, &way.crossing);
            search.follow(sources, workspace, replay);
            let short_by = match replay.divergence {
                Some(_) => 1,
                None if ends_epoch => finder.run_to_snapshot(sources, workspace, replay, (thread, 0)).unwrap_or(1),
                None => 0,
            };
            if short_by == 0 {
                return Some(way);
            }
            finder.refute(&mut search, &way, short_by, replay.moment);
        }
        None
    };
    let way = try_ways();
    replay.restore(search.start);
    way
}

/// A lookout that ends a run at any instruction that a plain piece cannot have.
pub struct PlainOnly<'a>(pub &'a AddressSpace);

impl Lookout for PlainOnly<'_> {
    fn ran(&mut self, start: Address, count: u64) -> ControlFlow<()> {
        let mut marks = (0..count).filter_map(|index| Mark::of(self.0.word(start + 4 * index)?));
        if marks.all(|mark| matches!(mark, Mark::Barrier)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }
}

/// Returns the index of the first step that crosses a gap after which the trace could also lie elsewhere.
pub fn first_unplaced(
    sources: Sources<'_>,
    workspace: &mut Workspace,
    finder: &mut WayFinder,
    steps: &[Step],
) -> Option<usize> {
    let of_thread = |(thread, history)| {
        let ways = steps.iter().enumerate().filter_map(|(index, step)| match step {
            Step::Cross(way, _) if way.crossing.thread == thread => Some((index, &**way)),
            _ => None,
        });
        let (indexes, ways): (Vec<_>, Vec<_>) = ways.unzip();
        unplaced_stretches(&mut finder.numbers, &mut workspace.paths, history, &ways).first().map(|&way| indexes[way])
    };
    sources.histories.iter().filter_map(of_thread).min()
}
