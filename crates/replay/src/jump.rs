//! Going straight to a place in the history.

use std::collections::BTreeMap;

use etmdb_core::ThreadId;
use etmdb_history::{Histories, History, Position};

use crate::error::{Error, Result};
use crate::times::others_when;
use crate::view::View;

/// A place in one thread's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// Its first instruction.
    Begin,
    /// Its end, which takes every other thread to its own.
    End,
    /// The call of the innermost function.
    Call,
    /// The instruction with this number.
    Instruction(Position),
}

/// Where a jump puts the threads. All go along, so that a continue from there meets the hits that are nearest in time.
pub struct Jump {
    /// The thread whose place gives the time.
    pub(crate) lead: ThreadId,
    pub(crate) positions: BTreeMap<ThreadId, Position>,
}

impl Jump {
    /// Returns the jump that takes a thread to a destination.
    pub fn to(view: &mut View<'_>, thread: ThreadId, destination: Destination) -> Result<Self> {
        let histories = view.histories();
        // A thread that has no history can bring the others back too.
        if destination == Destination::End && !view.places().is_at_end() {
            return Ok(Self { lead: thread, positions: ends(histories) });
        }
        let (here, history) = (view.position(thread), view.history(thread)?);
        let position = match destination {
            Destination::Begin => history.first(),
            Destination::End => history.last(),
            Destination::Call => view.cursor().call_of(history, here).ok_or(Error::CallNotInHistory)?,
            Destination::Instruction(position) => position,
        };
        check_inside(history, position)?;
        let mut positions =
            if position == history.last() { ends(histories) } else { others_when(histories, thread, position) };
        positions.insert(thread, position);
        Ok(Self { lead: thread, positions })
    }

    /// Moves the threads, and makes `selected` the current one.
    pub fn make(self, view: &mut View<'_>, selected: ThreadId) {
        for (thread, position) in self.positions {
            if let Ok(history) = view.history(thread) {
                view.move_to(thread, position.clamp(history.first(), history.last()));
            }
        }
        view.places.set_lead(self.lead);
        view.places.select(selected);
    }
}

fn ends(histories: &Histories) -> BTreeMap<ThreadId, Position> {
    histories.iter().map(|(thread, history)| (thread, history.last())).collect()
}

/// Fails unless a thread can stand at this position.
pub(crate) fn check_inside(history: &History, wanted: Position) -> Result<()> {
    let (first, last) = (history.first(), history.last());
    if (first..=last).contains(&wanted) { Ok(()) } else { Err(Error::NoSuchInstruction { wanted, first, last }) }
}
