//! The line of the program that an instruction in a library ran for.

use std::collections::HashMap;
use std::convert::Infallible;

use etmdb_core::ThreadId;
use etmdb_history::{Cursor, History, Position};
use etmdb_replay::View;

use super::levels::{FrameSource, few_places, levels_at};
use super::place::{Place, is_own_code};

/// How many instructions back the program's own code is looked for.
const LOOK_BACK: u64 = 1 << 22;

/// Where in its own code a program was at some instruction.
#[derive(Default)]
pub struct Site {
    /// The position of the program's last instruction.
    pub position: Position,
    /// The library's function that the instruction is in, unless it is the program's own.
    pub by: Option<String>,
    /// The innermost few frames at `position`, without those of a library that are inlined there.
    pub frames: Vec<Place>,
}

impl Site {
    pub fn of(view: &mut View<'_>, (thread, position): (ThreadId, Position)) -> Self {
        let Ok(history) = view.history(thread) else { return Self::default() };
        let cursor = view.cursor();
        let own = own_position(cursor, history, position).unwrap_or(position);
        let levels = levels_at(cursor, history, own, FrameSource::Trace);
        let all = few_places(&levels, |place| !place.is_in_system());
        let frames = if all.is_empty() { few_places(&levels, |_| true) } else { all };
        let inner = history.space_at(position).zip(cursor.pc(history, position)).filter(|_| own != position);
        Self { position: own, by: inner.and_then(|(space, pc)| Place::all(space, pc).last()?.function), frames }
    }
}

/// Returns the position of the program's own instruction that has led to one, by calls or by a jump.
///
/// The stack would not do, since a function that ends with a jump to a library is no longer on it.
pub fn own_position(cursor: &mut Cursor, history: &History, position: Position) -> Option<Position> {
    if is_own_code(history.space_at(position)?, cursor.pc(history, position)?) {
        return Some(position);
    }
    let floor = (position - LOOK_BACK).max(history.first());
    let floor = history.gaps_between(floor, position).next_back().map_or(floor, |(after, _)| after);
    let (mut end, mut length, mut lowest) = (position, 64, cursor.depth(history, position)?);
    let (mut is_own, mut latest) = (HashMap::new(), None);
    while end > floor {
        let (start, mut runs) = ((end - length).max(floor), Vec::new());
        let Ok(()) = cursor.runs_in::<Infallible>(history, start..end, |visit| {
            let last = visit.run.address_at(visit.space, u64::from(visit.run.count) - 1);
            let is_own = *is_own.entry(last).or_insert_with(|| is_own_code(visit.space, last));
            runs.push((visit.position + u64::from(visit.run.count) - 1, visit.depth, is_own));
            Ok(())
        });
        for (last, depth, is_own) in runs.into_iter().rev() {
            if is_own && depth <= lowest {
                return Some(last);
            }
            latest = latest.or(is_own.then_some(last));
            lowest = lowest.min(depth);
        }
        end = start;
        length *= 4;
    }
    // Depths say little where a runtime has switched stacks.
    latest
}
