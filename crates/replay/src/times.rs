//! How the positions of different threads relate in time.

use std::collections::BTreeMap;

use etmdb_core::ThreadId;
use etmdb_history::{Histories, History, Position};

/// Returns the thread's history, unless it is empty.
pub(crate) fn recorded(histories: &Histories, thread: ThreadId) -> Option<&History> {
    histories.get(thread).filter(|history| history.instructions() > 0)
}

/// Returns where a thread was when another was at a position, if timestamps say.
pub(crate) fn position_when(
    histories: &Histories,
    thread: ThreadId,
    (other, position): (ThreadId, Position),
) -> Option<Position> {
    if thread == other {
        return None;
    }
    let timed = |thread| recorded(histories, thread).filter(|history| history.is_timed());
    Some(timed(thread)?.position_at(timed(other)?.time_at(position)))
}

/// Returns where the other threads were when one was at a position, as far as timestamps say.
pub(crate) fn others_when(histories: &Histories, thread: ThreadId, position: Position) -> BTreeMap<ThreadId, Position> {
    let placed = |(other, _)| Some((other, position_when(histories, other, (thread, position))?));
    histories.iter().filter_map(placed).collect()
}

/// Whether another thread ran between two positions of this one.
pub(crate) fn passes_others(histories: &Histories, thread: ThreadId, from: Position, to: Position) -> bool {
    let is_one_time = recorded(histories, thread).is_none_or(|history| history.time_at(from) == history.time_at(to));
    !is_one_time && others_when(histories, thread, from) != others_when(histories, thread, to)
}
