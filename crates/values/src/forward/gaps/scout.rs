//! Looks along a free run for the first place at which the trace after a gap may begin.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use etmdb_core::Address;

use super::jumps::{Jump, Jumps};
use crate::forward::free_run::Lookout;

/// How the trace after a gap begins.
pub struct Opening {
    pub pc: Address,
    /// Its first jumps.
    pub jumps: Vec<Jump>,
}

/// A place at which the trace may begin.
pub struct Candidate {
    /// How many instructions come before it.
    pub instructions: u64,
    /// The jumps on the way there.
    pub jumps: Vec<Jump>,
}

/// A [`Lookout`] that matches the path with an [`Opening`], by the algorithm of Knuth, Morris and Pratt.
pub struct Scout<'a> {
    numbers: &'a mut Jumps,
    /// What it looks for. With none, it looks for the next snapshot.
    opening: Option<&'a Opening>,
    /// For each number of jumps that have matched, the most that still match if the next does not.
    borders: Vec<usize>,
    matched: usize,
    /// The least number of instructions that a candidate may have.
    not_before: u64,
    /// How many jumps it may follow.
    most_jumps: usize,
    jumps: Vec<Jump>,
    /// The first address of each of the last stretches of straight code, and how many instructions came before it.
    starts: VecDeque<(Address, u64)>,
    /// The address after the last instruction.
    end: Option<Address>,
    count: u64,
    /// The number of instructions and of jumps before the candidate, once there is one.
    found: Option<(u64, usize)>,
}

impl<'a> Scout<'a> {
    /// Makes ready for a run that follows the instruction before the address `end`, if there is one.
    pub fn new(
        numbers: &'a mut Jumps,
        opening: Option<&'a Opening>,
        end: Option<Address>,
        not_before: u64,
        most_jumps: usize,
    ) -> Self {
        let wanted = opening.map_or(&[][..], |opening| &opening.jumps);
        let mut borders = vec![0; wanted.len() + 1];
        for length in 2..=wanted.len() {
            borders[length] = advance(wanted, &borders, borders[length - 1], wanted[length - 1]);
        }
        let (jumps, starts) = (Vec::new(), VecDeque::new());
        Self {
            numbers,
            opening,
            borders,
            matched: 0,
            not_before,
            most_jumps,
            jumps,
            starts,
            end,
            count: 0,
            found: None,
        }
    }

    /// Returns the candidate, if the run has ended for one.
    pub fn into_candidate(mut self) -> Option<Candidate> {
        let (instructions, jumps) = self.found?;
        self.jumps.truncate(jumps);
        Some(Candidate { instructions, jumps: self.jumps })
    }

    /// Takes the candidate from which the last `matched` jumps were made, if its straight code has the opening's pc.
    fn try_candidate(&mut self, matched: usize) -> ControlFlow<()> {
        let Some((opening, index)) = self.opening.zip(self.starts.len().checked_sub(matched + 1)) else {
            return ControlFlow::Continue(());
        };
        let ((start, before), after) =
            (self.starts[index], self.starts.get(index + 1).map_or(self.count, |next| next.1));
        let offset = (opening.pc - start) / 4;
        if offset >= after - before || before + offset < self.not_before {
            return ControlFlow::Continue(());
        }
        self.found = Some((before + offset, self.jumps.len() - matched));
        ControlFlow::Break(())
    }
}

/// Returns how many of the `wanted` jumps match after one more.
fn advance(wanted: &[Jump], borders: &[usize], mut matched: usize, jump: Jump) -> usize {
    while matched > 0 && wanted.get(matched) != Some(&jump) {
        matched = borders[matched];
    }
    matched + usize::from(wanted.get(matched) == Some(&jump))
}

impl Lookout for Scout<'_> {
    fn ran(&mut self, start: Address, count: u64) -> ControlFlow<()> {
        let wanted = self.opening.map_or(&[][..], |opening| &opening.jumps);
        let from = self.end.replace(start + 4 * count).filter(|&end| end != start);
        if let Some(from) = from {
            let jump = self.numbers.between(from, start);
            self.jumps.push(jump);
            self.matched = advance(wanted, &self.borders, self.matched, jump);
        }
        if from.is_some() || self.starts.is_empty() {
            self.starts.push_back((start, self.count));
            if self.starts.len() > wanted.len() + 1 {
                self.starts.pop_front();
            }
        }
        self.count += count;
        if self.matched == wanted.len() {
            self.try_candidate(self.matched)?;
        }
        if self.jumps.len() > self.most_jumps { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// The trace may show the choice, if it has begun already. So any match so far is a candidate.
    fn before_guess(&mut self) -> ControlFlow<()> {
        let mut matched = self.matched;
        while matched > 0 {
            self.try_candidate(matched)?;
            matched = self.borders[matched];
        }
        self.try_candidate(0)
    }

    fn at_snapshot(&mut self) -> ControlFlow<()> {
        if self.opening.is_some() {
            // The trace may end here. If it has not begun, a loop has only come by with the same registers.
            return self.before_guess();
        } else if self.count < self.not_before {
            return ControlFlow::Continue(());
        }
        self.found = Some((self.count, self.jumps.len()));
        ControlFlow::Break(())
    }
}
