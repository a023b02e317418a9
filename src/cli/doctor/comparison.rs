//! Compares a thread's history with the path that it is known to have taken.

use anyhow::{bail, ensure};
use etmdb_decode::{Gap, Loss};
use etmdb_history::{Cursor, History};
use memchr::memmem;

use super::program::{self, InstructionIndex};
use crate::report::{Causes, counted};

/// A history, as lines of the test program.
pub struct Traced {
    lines: Vec<InstructionIndex>,
    /// The causes of each gap, with the number of instructions before it.
    gaps: Vec<(usize, Vec<Gap>)>,
}

/// The counts of a history that shows nothing false, and lacks nothing but what a sound tracer may lose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub instructions: usize,
    /// The number of gaps at which the tracer overflowed.
    pub overflows: usize,
}

impl Traced {
    pub fn of(history: &History) -> Self {
        let first = history.first();
        let count = history.instructions();
        let mut cursor = Cursor::default();
        let line = |number| cursor.pc(history, first + number).map_or(InstructionIndex::MAX, program::line_at);
        let inner = history.gaps().map(|(position, causes)| (position.0 - first.0, causes));
        let gaps = [(0, history.lost_before())].into_iter().chain(inner).chain([(count, history.lost_after())]);
        let gaps = gaps.filter(|(_, causes)| !causes.is_empty()).map(|(at, causes)| (at as usize, causes.to_vec()));
        Self { lines: (0..count).map(line).collect(), gaps: gaps.collect() }
    }

    /// Fails unless this is the whole of `path`, but for overflows.
    pub fn match_whole(&self, path: &[InstructionIndex]) -> anyhow::Result<Match> {
        self.match_with_gaps(path, &[])
    }

    /// Fails unless this is a gap for a full buffer and then the end of `path`, but for overflows.
    ///
    /// A TRBE pauses when it is full, and some stay paused until etmdb has emptied them. Returns `None` if all is true,
    /// but the path ended in such a pause.
    pub fn match_tail(&self, path: &[InstructionIndex]) -> anyhow::Result<Option<Match>> {
        let paused = Gap::Lost(Loss::Truncated);
        let found = self.match_with_gaps(path, &[Gap::Lost(Loss::Wrapped), paused.clone()])?;
        match self.gaps.last() {
            None => bail!("no gap says that the buffer wrapped"),
            Some((at, _)) if *at < self.lines.len() || found.overflows > 0 => Ok(Some(found)),
            Some((1.., causes)) if causes.contains(&paused) => Ok(None),
            Some((_, causes)) => bail!("the end of the path is lost: {}", Causes(causes)),
        }
    }

    /// Fails unless this is `path`, but for overflows and these `losses`.
    fn match_with_gaps(&self, path: &[InstructionIndex], losses: &[Gap]) -> anyhow::Result<Match> {
        ensure!(!self.lines.is_empty() || !self.gaps.is_empty(), "the sink delivered no instructions");
        self.check_stretches(path)?;
        // These say only how the trace starts again after a loss.
        let is_aftermath = |cause: &&Gap| matches!(cause, Gap::Unsynchronised | Gap::NotTraced);
        let mut overflows = 0;
        for (at, causes) in &self.gaps {
            let own: Vec<_> = causes.iter().filter(|cause| !is_aftermath(cause)).collect();
            if causes.contains(&Gap::Overflow) {
                overflows += 1;
            } else if own.is_empty() || !own.iter().all(|cause| losses.contains(cause)) {
                bail!("there is a gap after {}: {}", counted(*at as u64, "instruction"), Causes(causes));
            }
        }
        Ok(Match { instructions: self.lines.len(), overflows })
    }

    /// Fails unless the stretches between the gaps are parts of `path`, in order. An end with no gap must be its end.
    fn check_stretches(&self, path: &[InstructionIndex]) -> anyhow::Result<()> {
        const FALSE: &str = "the trace is not the path that ran";
        let Some((&(first_gap, _), &(last_gap, _))) = self.gaps.first().zip(self.gaps.last()) else {
            ensure!(self.lines == path, "{FALSE}: {}", difference(&self.lines, path));
            return Ok(());
        };
        let head = &self.lines[..first_gap];
        let Some(mut rest) = path.strip_prefix(head) else { bail!("{FALSE}: {}", difference(head, path)) };
        for pair in self.gaps.windows(2) {
            let (start, end) = (pair[0].0, pair[1].0);
            let Some(place) = memmem::find(rest, &self.lines[start..end]) else {
                bail!("{FALSE}: instructions {} to {end}, between two gaps, are no part of it", start + 1);
            };
            rest = &rest[place + end - start..];
        }
        ensure!(rest.ends_with(&self.lines[last_gap..]), "{FALSE}: what follows the last gap is not its end");
        Ok(())
    }
}

/// Says where `lines` first departs from `path`.
fn difference(lines: &[InstructionIndex], path: &[InstructionIndex]) -> String {
    match lines.iter().zip(path).position(|(traced, ran)| traced != ran) {
        Some(index) => format!("instruction {} should be at {}", index + 1, program::address(path[index])),
        None => format!("it has {} of {}", counted(lines.len() as u64, "instruction"), path.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: &[InstructionIndex] = &[1, 2, 3, 4, 5, 6];
    const WRAPPED: Gap = Gap::Lost(Loss::Wrapped);

    fn traced(lines: &[InstructionIndex], gaps: &[(usize, Gap)]) -> Traced {
        Traced { lines: lines.into(), gaps: gaps.iter().map(|(at, gap)| (*at, vec![gap.clone()])).collect() }
    }

    #[test]
    fn a_whole_path_may_lack_only_what_an_overflow_lost() {
        let found = |lines, gaps: &[_]| traced(lines, gaps).match_whole(PATH).map_err(|error| error.to_string());
        assert_eq!(found(PATH, &[]), Ok(Match { instructions: 6, overflows: 0 }));
        let overflows = [(1, Gap::Overflow), (3, Gap::Overflow)];
        assert_eq!(found(&[1, 3, 4, 6], &overflows), Ok(Match { instructions: 4, overflows: 2 }));
        for (lines, gaps, cause) in [
            (&[][..], &[][..], "delivered no instructions"),
            (&[1, 2, 4, 5, 6], &[], "instruction 3 should be at 0x40100c"),
            (&[1, 2, 3], &[], "it has 3 instructions of 6"),
            (&[1, 2, 6], &[(2, Gap::NotTraced)], "a gap after 2 instructions: tracing was off"),
            (&[2, 3, 4, 6], &overflows, "instruction 1 should be"),
            (&[1, 3, 5, 6], &overflows, "instructions 2 to 3, between two gaps"),
            (&[1, 5, 6, 6], &overflows, "what follows the last gap"),
        ] {
            let failure = found(lines, gaps).unwrap_err();
            assert!(failure.contains(cause), "{failure}");
        }
    }

    #[test]
    fn a_wrap_must_be_a_gap_with_a_true_tail() {
        let found = |lines, gaps: &[_]| traced(lines, gaps).match_tail(PATH).map_err(|error| error.to_string());
        assert_eq!(found(&[5, 6], &[(0, WRAPPED)]), Ok(Some(Match { instructions: 2, overflows: 0 })));
        let paused = Gap::Lost(Loss::Truncated);
        let restarted = Traced { lines: vec![1, 6], gaps: vec![(1, vec![Gap::NotTraced, paused.clone()])] };
        assert_eq!(restarted.match_tail(PATH).unwrap(), Some(Match { instructions: 2, overflows: 0 }));
        assert_eq!(found(&[1, 2], &[(2, paused)]), Ok(None));
        for (lines, gaps, cause) in [
            (&[5, 6][..], &[][..], "instruction 1 should be"),
            (PATH, &[], "no gap says that the buffer wrapped"),
            (&[4, 5], &[(0, WRAPPED)], "is not its end"),
            (&[], &[(0, WRAPPED)], "the end of the path is lost"),
            (&[5, 6], &[(0, WRAPPED), (1, Gap::BadSequence)], "a bad sequence"),
            (&[4, 6], &[(0, WRAPPED), (1, Gap::NotTraced)], "tracing was off"),
        ] {
            let failure = found(lines, gaps).unwrap_err();
            assert!(failure.contains(cause), "{failure}");
        }
    }
}
