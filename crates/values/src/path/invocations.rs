//! Finds the calls of some functions in a history.

use std::ops::Range;

use etmdb_core::{Address, ThreadId};
use etmdb_decode::Exit;
use etmdb_history::{Cursor, Direction, History, Position};

use super::ranges::may_hide_instructions;

/// How many entries, and how many instructions, are looked back over for a call that is under way. One call of an
/// allocator enters only a few more of its functions.
const EARLIER_ENTRIES: usize = 8;
const LOOK_BACK: u64 = 1 << 24;
/// After so many instructions with no call, the index is asked for the next.
const IDLE: u64 = 1 << 18;

/// Some functions whose calls are wanted.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Spied {
    /// The addresses at which they are entered, sorted.
    pub entries: Vec<Address>,
    /// The entry addresses of the functions whose results are not wanted, sorted.
    pub without_result: Vec<Address>,
}

impl Spied {
    pub(crate) fn wants_result(&self, function: Address) -> bool {
        self.without_result.binary_search(&function).is_err()
    }
}

/// One call of such a function, unless it was made within another.
#[derive(Clone, Copy, Debug)]
pub struct Invocation {
    /// The thread that made it.
    pub thread: ThreadId,
    /// The position of the function's first instruction.
    pub entry: Position,
    /// The function, or `None` for a gap before `entry`, which may hide any call.
    pub function: Option<Address>,
    /// The position of the caller's next instruction, if the history has the return.
    pub returned: Option<Position>,
    /// x0 to x3 at the entry, where they are known.
    pub arguments: [Option<u64>; 4],
    /// x0 at the return, if that is wanted and known.
    pub result: Option<u64>,
}

/// Returns the calls that are entered at some positions of a thread, and the gaps there, in order and with no values.
pub fn find_invocations(
    cursor: &mut Cursor,
    (thread, history): (ThreadId, &History),
    positions: Range<Position>,
    spied: &Spied,
) -> Vec<Invocation> {
    let blank =
        |entry, function| Invocation { thread, entry, function, returned: None, arguments: [None; 4], result: None };
    let (floor, mut at) = ((positions.start - LOOK_BACK).max(history.first()), positions.start);
    for _ in 0..EARLIER_ENTRIES {
        let Some(earlier) = cursor.find(history, floor..at, Direction::Backward, &spied.entries) else { break };
        at = earlier;
    }
    let mut found = Vec::new();
    while let Some(start) = cursor.find(history, at..positions.end, Direction::Forward, &spied.entries) {
        // Depths mean nothing across a gap.
        let end = history.gaps_between(start, history.end()).next().map_or(history.end(), |(after, _)| after);
        let (mut open_depth, mut last_seen, mut has_returned) = (None, start, false);
        let stopped = cursor.runs_in(history, start..end, |visit| {
            if open_depth.take_if(|depth| visit.depth < *depth).is_some()
                && let Some(Invocation { returned, .. }) = found.last_mut()
            {
                *returned = has_returned.then_some(visit.position);
                last_seen = visit.position;
            }
            has_returned = visit.run.exit == Exit::Return;
            if open_depth.is_some() {
                return Ok(());
            } else if visit.position >= positions.end || visit.position - last_seen > IDLE {
                return Err(visit.position);
            }
            if spied.entries.binary_search(&visit.run.start).is_ok() {
                found.push(blank(visit.position, Some(visit.run.start)));
                open_depth = Some(visit.depth);
            }
            Ok(())
        });
        at = stopped.err().unwrap_or(end);
    }
    found.retain(|call| call.entry >= positions.start);
    let gaps = history.gaps_between(positions.start - 1, positions.end - 1);
    let losses = gaps.filter(|(_, causes)| causes.iter().any(may_hide_instructions));
    found.extend(losses.map(|(after, _)| blank(after, None)));
    found.sort_by_key(|call| (call.entry, call.function));
    found
}
