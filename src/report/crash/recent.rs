//! The last calls and source lines of a history.

use etmdb_history::{History, Position};

use super::model::{Call, Step};
use super::past::Past;
use crate::report::Place;
use crate::report::activations::activations;

/// How many instructions back to look.
const LOOK_BACK: u64 = 200_000;

/// Returns the last calls up to a position, oldest first. Where there are source lines, calls within code that has none are left out.
pub fn last_calls(past: &mut Past<'_>, history: &History, last: Position, count: usize) -> Vec<Call> {
    let end = (last + 1).min(history.end());
    let positions = (end - LOOK_BACK).max(history.first())..end;
    // For each depth, whether the call under way there has source lines.
    let mut has_lines = Vec::new();
    let mut calls = Vec::new();
    for call in activations(past.cursor(), history, positions) {
        has_lines.truncate(call.depth);
        has_lines.push(call.address.and_then(|address| call.space.line(address)).is_some());
        if let Some(address) = call.address.filter(|&address| call.has_start && !call.space.is_in_plt(address)) {
            calls.push((has_lines.iter().rev().take(2).any(|&has| has), address, call));
        }
    }
    if calls.iter().any(|&(is_near_source, ..)| is_near_source) {
        calls.retain(|&(is_near_source, ..)| is_near_source);
    }
    let last = calls.drain(calls.len().saturating_sub(count)..).map(|(_, address, call)| Call {
        instruction: call.positions.start,
        depth: call.depth,
        place: Place::all(&call.space, address).last().unwrap_or_default(),
        returned: call.has_end,
        arguments: None,
    });
    last.collect()
}

/// Returns the last source lines up to a position, oldest first, each with the first instruction of that visit to it.
pub fn last_lines(past: &mut Past<'_>, history: &History, last: Position, count: usize) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut later = None;
    let mut position = last + 1;
    while position > (last - LOOK_BACK).max(history.first()) {
        position = position - 1;
        let Some((pc, space)) = past.cursor().pc(history, position).zip(history.space_at(position)) else { continue };
        let Some(line) = space.line(pc) else { continue };
        if later.as_ref() == Some(&line) {
            steps.pop();
        } else if steps.len() == count {
            break;
        }
        steps.push((position, pc, space));
        later = Some(line);
    }
    let steps = steps.into_iter().rev();
    steps.map(|(instruction, pc, space)| Step { instruction, place: Place::new(space, pc) }).collect()
}
