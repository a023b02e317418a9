//! The instructions of a window, with what the trace says of the way from each to the next.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_decode::isa::{Isa, a64};
use etmdb_decode::{Exit, Gap, Run};
use etmdb_history::{Cursor, FrameKind, Histories, History, Position};
use etmdb_image::AddressSpace;

use super::call_sites::is_svc;
use super::timeline::{Moment, Timeline, Turn};

/// How a thread came to the start of a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// By the start of its history.
    First,
    /// By its own previous instruction.
    Flowed,
    /// The same, but leaving frames other than by a return.
    Unwound,
    /// From the SVC at this address.
    Returned(Address),
    /// GDB set its pc.
    Moved,
    /// The kernel started a handler.
    Diverted,
    /// After a gap.
    Unseen,
}

/// Where a thread went after a run.
#[derive(Clone, Copy)]
pub struct Departure {
    pub to: Address,
    /// If not, the trace lacks the tag and the low bits of the address.
    pub was_fetched: bool,
}

pub struct Leg {
    pub thread: ThreadId,
    pub position: Position,
    pub run: Run,
    pub space: Arc<AddressSpace>,
    pub arrival: Arrival,
    /// Whether other threads have run since this one did, or a state was taken.
    pub starts_turn: bool,
    pub departure: Option<Departure>,
    depth: u64,
}

/// `distrusts_stops` makes a gap of each place at which a debugger may have had the process stopped.
pub fn read(
    cursor: &mut Cursor,
    histories: &Histories,
    timeline: &Timeline,
    span: Range<Moment>,
    distrusts_stops: bool,
) -> Vec<Leg> {
    let mut legs = Vec::new();
    for Turn { thread, positions, .. } in timeline.turns(span) {
        let Some(history) = histories.get(thread) else { continue };
        for mut leg in read_turn(cursor, history, thread, &positions) {
            if distrusts_stops && history.starts_chunk(leg.position) {
                leg.arrival = Arrival::Unseen;
            }
            legs.push(leg);
        }
    }
    legs
}

/// Whether a thread that was seen at `pc` at a position had done nothing there that the history leaves out.
pub fn leads_to(cursor: &mut Cursor, history: &History, thread: ThreadId, position: Position, pc: Address) -> bool {
    match read_turn(cursor, history, thread, &(position..position + 1)).first() {
        None => history.has_end_stack() && history.end_pc() == Some(pc),
        Some(leg) if leg.arrival == Arrival::Diverted => leg.run.start != pc,
        Some(leg) => leg.arrival != Arrival::Unseen,
    }
}

fn read_turn(cursor: &mut Cursor, history: &History, thread: ThreadId, positions: &Range<Position>) -> Vec<Leg> {
    // The instructions on either side are needed too.
    let mut legs: Vec<Leg> = Vec::new();
    for part in [
        (positions.start - 1).max(history.first())..positions.start,
        positions.clone(),
        positions.end..positions.end + 1,
    ] {
        let Ok(()) = cursor.runs_in(history, part, |visit| {
            let (position, run, space, depth) = (visit.position, visit.run, visit.space.clone(), visit.depth);
            let (starts_turn, arrival) = (position == positions.start, Arrival::Flowed);
            legs.push(Leg { thread, position, run, space, arrival, starts_turn, departure: None, depth });
            Ok::<_, Infallible>(())
        });
    }
    let mut gaps = history.gaps_between(positions.start - 1, positions.end).peekable();
    for index in 1..legs.len() {
        let Ok([before, leg]) = legs.get_disjoint_mut([index - 1, index]) else { break };
        let exit = before.run.exit;
        let expected = (before.depth + u64::from(exit == Exit::Call)).saturating_sub(u64::from(exit == Exit::Return));
        leg.arrival = match gaps.next_if(|&(after, _)| after <= leg.position) {
            Some((_, [Gap::MovedByDebugger])) => Arrival::Moved,
            Some(_) => Arrival::Unseen,
            None if leg.depth != expected && is_handler(cursor, history, leg.position) => Arrival::Diverted,
            None if is_system_call(&before.space, &before.run) => Arrival::Returned(before.run.end - 4),
            None if leg.depth != expected || exit == Exit::Unwind => Arrival::Unwound,
            None if exit == Exit::Return && !a64::follows_call(&leg.space, leg.run.start) => Arrival::Unwound,
            None => Arrival::Flowed,
        };
        if let Arrival::Flowed | Arrival::Unwound = leg.arrival {
            before.departure = Some(Departure { to: leg.run.start, was_fetched: true });
        }
    }
    if let Some(last) = legs.last_mut().filter(|_| positions.end == history.end() && history.has_end_stack()) {
        last.departure = history.end_pc().map(|to| Departure { to, was_fetched: false });
    }
    legs.retain(|leg| positions.contains(&leg.position));
    // A snapshot at the start of a history is from before whatever was lost there.
    if let Some(first) = legs.first_mut().filter(|leg| leg.position == history.first()) {
        first.arrival =
            if matches!(history.lost_before(), [] | [Gap::Dropped]) { Arrival::First } else { Arrival::Unseen };
    }
    legs
}

fn is_handler(cursor: &mut Cursor, history: &History, position: Position) -> bool {
    matches!(cursor.innermost(history, position), Some(FrameKind::Handler(_)))
}

fn is_system_call(space: &AddressSpace, run: &Run) -> bool {
    run.isa == Isa::A64 && run.exit == Exit::Fall && is_svc(space, run.end - 4)
}
