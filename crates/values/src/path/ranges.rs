//! The instructions of a window, with what the trace says of the way from each to the next.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::system_calls::is_svc;
use etmdb_core::{Address, ThreadId};
use etmdb_decode::isa::{Isa, a64};
use etmdb_decode::{Exit, Gap, Run};
use etmdb_history::{Cursor, FrameKind, Histories, History, Position};
use etmdb_image::AddressSpace;

use super::timeline::{Moment, Timeline, Turn};

/// How a thread came to the start of a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Entered {
    /// Its history starts here.
    HistoryStart,
    /// Its own previous instruction led here.
    Normally,
    /// Its own previous instruction led here, but left frames other than by a return.
    ByUnwinding,
    /// It came back from the SVC at this address.
    FromSystemCall(Address),
    /// A debugger set its pc.
    ByDebugger,
    /// The kernel started a signal handler.
    BySignal,
    /// A gap in the trace hides how.
    AfterGap,
}

/// Where a thread went after a run.
#[derive(Clone, Copy)]
pub struct Successor {
    pub to: Address,
    /// Whether the instruction there was fetched. If not, the trace lacks the tag and the low bits of the address.
    pub was_fetched: bool,
}

/// Consecutive instructions that one thread ran, with how it came to them and where it went next.
pub struct ExecutedRange {
    pub thread: ThreadId,
    /// The position of the first instruction.
    pub position: Position,
    pub run: Run,
    pub space: Arc<AddressSpace>,
    pub entered: Entered,
    /// Whether other threads have run since this one did, or a state was taken.
    pub starts_turn: bool,
    /// Where the last instruction itself sent the thread, if that is known.
    pub successor: Option<Successor>,
    /// How many frames deep the thread was.
    depth: u64,
}

/// Returns the ranges that ran in a span of a timeline, in order.
///
/// `distrusts_stops` makes a gap of each place at which a debugger may have had the process stopped.
pub fn executed_ranges(
    cursor: &mut Cursor,
    histories: &Histories,
    timeline: &Timeline,
    span: Range<Moment>,
    distrusts_stops: bool,
) -> Vec<ExecutedRange> {
    let mut ranges = Vec::new();
    for Turn { thread, positions, .. } in timeline.turns(span) {
        let Some(history) = histories.get(thread) else { continue };
        for mut range in read_turn(cursor, history, thread, &positions) {
            if distrusts_stops && history.starts_chunk(range.position) {
                range.entered = Entered::AfterGap;
            }
            ranges.push(range);
        }
    }
    ranges
}

/// Whether a thread that was seen at `pc` at a position had done nothing there that the history leaves out.
pub fn leads_to(cursor: &mut Cursor, history: &History, thread: ThreadId, position: Position, pc: Address) -> bool {
    match read_turn(cursor, history, thread, &(position..position + 1)).first() {
        None => history.has_end_stack() && history.end_pc() == Some(pc),
        Some(range) if range.entered == Entered::BySignal => range.run.start != pc,
        Some(range) => range.entered != Entered::AfterGap,
    }
}

/// Returns the ranges that one thread ran at some positions.
fn read_turn(
    cursor: &mut Cursor,
    history: &History,
    thread: ThreadId,
    positions: &Range<Position>,
) -> Vec<ExecutedRange> {
    // The instructions on either side are needed too.
    let mut ranges: Vec<ExecutedRange> = Vec::new();
    for part in [
        (positions.start - 1).max(history.first())..positions.start,
        positions.clone(),
        positions.end..positions.end + 1,
    ] {
        let Ok(()) = cursor.runs_in(history, part, |visit| {
            let (position, run, space, depth) = (visit.position, visit.run, visit.space.clone(), visit.depth);
            let (starts_turn, entered) = (position == positions.start, Entered::Normally);
            ranges.push(ExecutedRange { thread, position, run, space, entered, starts_turn, successor: None, depth });
            Ok::<_, Infallible>(())
        });
    }
    let mut gaps = history.gaps_between(positions.start - 1, positions.end).peekable();
    for index in 1..ranges.len() {
        let Ok([before, range]) = ranges.get_disjoint_mut([index - 1, index]) else { break };
        let exit = before.run.exit;
        let expected = (before.depth + u64::from(exit == Exit::Call)).saturating_sub(u64::from(exit == Exit::Return));
        range.entered = match gaps.next_if(|&(after, _)| after <= range.position) {
            Some((_, [Gap::MovedByDebugger])) => Entered::ByDebugger,
            Some(_) => Entered::AfterGap,
            None if range.depth != expected && is_handler(cursor, history, range.position) => Entered::BySignal,
            None if is_system_call(&before.space, &before.run) => Entered::FromSystemCall(before.run.end - 4),
            None if range.depth != expected || exit == Exit::Unwind => Entered::ByUnwinding,
            None if exit == Exit::Return && !a64::follows_call(&range.space, range.run.start) => Entered::ByUnwinding,
            None => Entered::Normally,
        };
        if let Entered::Normally | Entered::ByUnwinding = range.entered {
            before.successor = Some(Successor { to: range.run.start, was_fetched: true });
        }
    }
    if positions.end == history.end()
        && history.has_end_stack()
        && let Some(last) = ranges.last_mut()
    {
        last.successor = history.end_pc().map(|to| Successor { to, was_fetched: false });
    }
    ranges.retain(|range| positions.contains(&range.position));
    // A snapshot at the start of a history is from before whatever was lost there.
    if let Some(first) = ranges.first_mut().filter(|range| range.position == history.first()) {
        first.entered = if matches!(history.lost_before(), [] | [Gap::Dropped]) {
            Entered::HistoryStart
        } else {
            Entered::AfterGap
        };
    }
    ranges
}

/// Whether the trace has a signal handler start at a position.
pub fn enters_handler(cursor: &mut Cursor, history: &History, position: Position) -> bool {
    is_handler(cursor, history, position)
        && (position == history.first() || cursor.depth(history, position) != cursor.depth(history, position - 1))
}

fn is_handler(cursor: &mut Cursor, history: &History, position: Position) -> bool {
    matches!(cursor.innermost(history, position), Some(FrameKind::Handler(_)))
}

/// Whether a run ends at an SVC.
pub fn is_system_call(space: &AddressSpace, run: &Run) -> bool {
    run.isa == Isa::A64 && run.exit == Exit::Fall && is_svc(space, run.end - 4)
}

/// Whether a cause of a gap is one for which a crossing may have instructions. A TRBE that has filled its buffer
/// starts its tracer again, and so gives that gap `NotTraced` too.
pub fn may_hide_instructions(cause: &Gap) -> bool {
    cause.loses_trace() || matches!(cause, Gap::StopMismatch | Gap::NotTraced)
}
