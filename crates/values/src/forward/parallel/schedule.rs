//! The order that has been settled so far, and how it becomes a plan.

use std::ops::Range;
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_history::{Leg, Position};
use rangemap::RangeSet;

use crate::forward::concurrency::{Clock, Concurrency, Doubts, Piece, Racer};
use crate::forward::epoch::Epoch;
use crate::forward::gaps::Way;
use crate::forward::loss::{Cause, Loss};
use crate::forward::memory::{Access, Outcome};
use crate::forward::plan::{Crossing, Forgetting, Intervention, Plan};
use crate::path::Moment;

/// One step of the order.
pub enum Step {
    /// These pieces of the thread in this slot run. There is no doubt about them, and they have no race.
    Pieces(usize, Range<usize>),
    /// The piece of the last step is a gap with this way. The flag says whether every order has the same accesses in it.
    Cross(Arc<Way>, bool),
    /// What is known of the piece in the last step.
    Notes(Box<Notes>),
    Forget(Box<Forgetting>),
    /// This memory differs between the orders that fit, or is stored to in a gap, from one of these timestamps to the other.
    Ambiguous(Range<u64>, RangeSet<u64>),
    /// All the pieces so far came before all the others.
    Quiet,
}

/// What is known of one piece, besides its place.
pub struct Notes {
    pub clock: Clock,
    /// What its racing loads are given, with their positions for moments.
    pub outcomes: Vec<(Outcome, [Racer; 2])>,
    pub overwritten: Option<(RangeSet<u64>, [Racer; 2])>,
    pub doubts: Option<Doubts>,
    /// Its accesses whose addresses are in doubt, with their positions for moments.
    pub wavering: Vec<Access>,
}

/// Returns the plan of some steps. With a `failure`, they are all that can be replayed of the epoch.
pub fn plan(epoch: &Epoch, threads: Vec<(ThreadId, Vec<Piece>)>, steps: Vec<Step>, failure: Option<Cause>) -> Plan {
    let mut concurrency = Concurrency { threads, ..Concurrency::default() };
    let (mut legs, mut outcomes, mut interventions, mut rest) =
        (Vec::new(), Vec::new(), Vec::new(), epoch.parts.clone());
    let (mut moment, mut last) = (epoch.span.start, (0, 0));
    for step in steps {
        match step {
            Step::Pieces(slot, indexes) => {
                let (thread, pieces) = &concurrency.threads[slot];
                let positions = pieces[indexes.start].positions.start..pieces[indexes.end - 1].positions.end;
                moment.0 += positions.end - positions.start;
                last = (slot, indexes.end - 1);
                rest.entry(*thread).and_modify(|part| part.start = positions.end);
                match legs.last_mut() {
                    _ if positions.is_empty() => {}
                    Some(Leg::Traced(own, earlier)) if own == thread => earlier.end = positions.end,
                    _ => legs.push(Leg::Traced(*thread, positions)),
                }
            }
            Step::Cross(way, is_certain) => {
                interventions.push((moment, Intervention::Cross(Crossing { is_certain, ..way.crossing.clone() })));
            }
            Step::Notes(notes) => {
                let piece = &mut concurrency.threads[last.0].1[last.1];
                let end = piece.positions.end;
                let moment_of = |position: Position| Moment(moment.0 - (end - position));
                piece.clock = notes.clock;
                for (outcome, race) in notes.outcomes {
                    let moment = moment_of(Position(outcome.moment.0));
                    outcomes.push(Outcome { moment, ..outcome });
                    concurrency.races.insert(moment, race);
                }
                if let Some((memory, race)) = notes.overwritten {
                    concurrency.races.insert(moment, race);
                    interventions
                        .push((moment, Intervention::Forget(Forgetting { memory, ..Forgetting::new(Cause::Race) })));
                }
                concurrency.doubts.extend(notes.doubts.map(|doubts| (last, doubts)));
                let place = |access: Access| Access { moment: moment_of(Position(access.moment.0)), ..access };
                concurrency.wavering.extend(notes.wavering.into_iter().map(place));
            }
            Step::Forget(forgetting) => interventions.push((moment, Intervention::Forget(*forgetting))),
            Step::Ambiguous(time, memory) => concurrency.ambiguous.push((time, memory)),
            Step::Quiet => {}
        }
    }
    // Every instruction must have a moment, even if it is never replayed.
    legs.extend(rest.into_iter().map(|(thread, positions)| Leg::Traced(thread, positions)));
    concurrency.wavering.sort_by_key(|access| access.moment);
    let failure = failure.map(|cause| Loss { moment, cause });
    Plan { interventions, outcomes, failure, concurrency: Some(concurrency), ..Plan::of_legs(epoch.span.start, &legs) }
}
