//! Finds the stretches of trace that can lie in only one place along a thread's path.

use std::ops::Range;

use memchr::memmem;

use super::jumps::Jump;

/// The trace between two gaps, at the earliest place that it can have.
pub struct Stretch {
    /// The indexes of its jumps in the path.
    pub jumps: Range<usize>,
    /// Whether it starts or ends at a snapshot, and so cannot move.
    pub is_anchored: bool,
}

/// Returns whether each stretch is still at its place when they are all put as late as they can be.
pub fn are_fixed(path: &[Jump], stretches: &[Stretch]) -> Vec<bool> {
    let (mut fixed, mut limit) = (vec![true; stretches.len()], path.len());
    for (Stretch { jumps, is_anchored }, is_fixed) in stretches.iter().zip(&mut fixed).rev() {
        let mut shift = 0;
        if !is_anchored {
            let (room, own) = (path[jumps.start..limit].as_flattened(), path[jumps.clone()].as_flattened());
            shift = memmem::rfind(room, own).unwrap_or(0) / size_of::<Jump>();
            // Straight code has no jump to be known by.
            *is_fixed = shift == 0 && !jumps.is_empty();
        }
        limit = jumps.start + shift;
    }
    fixed
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a jump, and those in capitals are in stretches. The first and the last stretch are anchored.
    fn fixed(text: &str) -> Vec<bool> {
        let path = Vec::from_iter(text.bytes().map(|letter| [0x80 | letter.to_ascii_lowercase(), 0, 0, 0]));
        let indexes = Vec::from_iter(0..text.len());
        let is_traced = |index: &usize| text.as_bytes()[*index].is_ascii_uppercase();
        let runs = indexes.chunk_by(|a, b| is_traced(a) == is_traced(b)).filter(|run| is_traced(&run[0]));
        let ranges = runs.map(|run| run[0]..run[0] + run.len());
        let stretch = |jumps: Range<usize>| Stretch { is_anchored: jumps.start == 0 || jumps.end == text.len(), jumps };
        are_fixed(&path, &Vec::from_iter(ranges.map(stretch)))
    }

    #[test]
    fn a_stretch_is_fixed_unless_it_can_slide_along_a_loop() {
        assert_eq!(fixed("ABxCDyEF"), [true; 3]);
        assert_eq!(fixed("ABxLLllEF"), [true, false, true]);
        // The end of the loop holds the stretch that has it, and that holds no earlier one.
        assert_eq!(fixed("ABxLLlLLCyEF"), [true, false, true, true]);
        // The room that a later stretch can make counts too.
        assert_eq!(fixed("AxCDcDCdcdcE"), [true, false, false, true]);
        // A repetition beyond a fixed stretch does not.
        assert_eq!(fixed("AxCDyGHcdE"), [true; 4]);
    }
}
