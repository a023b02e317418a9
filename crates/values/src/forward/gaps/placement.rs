//! Finds the stretches of trace that can lie in only one place along a thread's path.

use std::ops::Range;

use etmdb_history::{Cursor, History};
use memchr::memmem;

use super::finder::Way;
use super::jumps::{Jump, Jumps};

/// Returns the index of each of a thread's ways after which the trace, up to the next, could also lie elsewhere. The
/// stretches that start or end at a snapshot cannot move.
pub fn unplaced_stretches(numbers: &mut Jumps, cursor: &mut Cursor, history: &History, ways: &[&Way]) -> Vec<usize> {
    let (mut path, mut stretches) = (Vec::new(), Vec::new());
    for [before, after] in ways.array_windows() {
        let start = path.len();
        numbers.list(cursor, history, before.crossing.position..after.crossing.position, &mut path);
        stretches.push(start..path.len());
        path.extend(&after.jumps);
    }
    (0..).zip(are_fixed(&path, &stretches)).filter(|(_, is_fixed)| !is_fixed).map(|(index, _)| index).collect()
}

/// Returns whether each stretch of a path is still at its place when they are all put as late as they can be.
fn are_fixed(path: &[Jump], stretches: &[Range<usize>]) -> Vec<bool> {
    let (mut fixed, mut limit) = (vec![true; stretches.len()], path.len());
    for (jumps, is_fixed) in stretches.iter().zip(&mut fixed).rev() {
        let (room, own) = (path[jumps.start..limit].as_flattened(), path[jumps.clone()].as_flattened());
        let shift = memmem::rfind(room, own).unwrap_or(0) / size_of::<Jump>();
        // Straight code has no jump to be known by.
        *is_fixed = shift == 0 && !jumps.is_empty();
        limit = jumps.start + shift;
    }
    fixed
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a jump, and those in capitals are in stretches.
    fn fixed(text: &str) -> Vec<bool> {
        let path = Vec::from_iter(text.bytes().map(|letter| [0x80 | letter.to_ascii_lowercase(), 0, 0, 0]));
        let indexes = Vec::from_iter(0..text.len());
        let is_traced = |index: &usize| text.as_bytes()[*index].is_ascii_uppercase();
        let runs = indexes.chunk_by(|a, b| is_traced(a) == is_traced(b)).filter(|run| is_traced(&run[0]));
        are_fixed(&path, &Vec::from_iter(runs.map(|run| run[0]..run[0] + run.len())))
    }

    #[test]
    fn a_stretch_is_fixed_unless_it_can_slide_along_a_loop() {
        assert_eq!(fixed("xCDy"), [true]);
        assert_eq!(fixed("xLLll"), [false]);
        // The end of the loop holds the stretch that has it, and that holds no earlier one.
        assert_eq!(fixed("xLLlLLCy"), [false, true]);
        // The room that a later stretch can make counts too.
        assert_eq!(fixed("xCDcDCdcdc"), [false, false]);
        // A repetition beyond a fixed stretch does not.
        assert_eq!(fixed("xCDyGHcd"), [true; 2]);
    }
}
