//! A path as the list of its jumps, in a form that can be searched.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use etmdb_core::Address;
use etmdb_history::{Cursor, History, Position};
use rustc_hash::FxHashMap;

use crate::forward::free_run::is_in_vdso;
use crate::forward::runner::exclusive_status;
use crate::path::visit_runs;

/// Stands for a jump between two addresses. Only its first byte has the top bit set, so a search of bytes finds no
/// list of jumps in the middle of one.
pub type Jump = [u8; 4];

/// Numbers the jumps.
#[derive(Default)]
pub struct Jumps(FxHashMap<(Address, Address), Jump>);

impl Jumps {
    /// Returns the jump that goes to `to`, where the instruction at `from` would otherwise have come next.
    pub fn between(&mut self, from: Address, to: Address) -> Jump {
        let number = self.0.len();
        let digit = |index: usize| (number >> (7 * index)) as u8 & 0x7f;
        *self.0.entry((from, to)).or_insert_with(|| [0x80 | digit(0), digit(1), digit(2), digit(3)])
    }

    /// Adds the jumps among the instructions at some positions to a list.
    pub fn list(&mut self, cursor: &mut Cursor, history: &History, positions: Range<Position>, list: &mut Vec<Jump>) {
        let mut end = None;
        visit_runs(cursor, history, positions, |_, run, _| {
            list.extend(end.filter(|&end| end != run.start).map(|end| self.between(end, run.start)));
            end = Some(run.end);
            ControlFlow::Continue(())
        });
    }

    /// Returns the first jumps among those instructions, at most `most`, which a free run would make too. It takes
    /// every store-exclusive to succeed.
    pub fn opening(
        &mut self,
        cursor: &mut Cursor,
        history: &History,
        positions: Range<Position>,
        most: usize,
    ) -> Vec<Jump> {
        let (mut list, mut end) = (Vec::new(), None);
        visit_runs(cursor, history, positions, |space, run, is_taken| {
            list.extend(end.filter(|&end| end != run.start).map(|end| self.between(end, run.start)));
            end = Some(run.end);
            let may_fail = |pc| {
                let store = space.word(pc).filter(|opcode| opcode & 0x3fc0_0000 == 0x0800_0000);
                store.is_some_and(|opcode| exclusive_status(space, (&run, is_taken), pc, opcode) != Some(0))
            };
            if list.len() >= most || run.addresses(space).any(may_fail) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        list
    }
}

/// Adds to `votes` how often each branch of the vDSO was taken at some positions, less how often it was not.
pub fn tally_vdso(
    cursor: &mut Cursor,
    history: &History,
    positions: Range<Position>,
    votes: &mut BTreeMap<Address, i64>,
) {
    let Some(space) = history.space_at(positions.start) else { return };
    let Some(vdso) = space.modules().iter().map(|module| module.range()).find(|range| is_in_vdso(space, range.start))
    else {
        return;
    };
    visit_runs(cursor, history, positions, |_, run, is_taken| {
        if vdso.contains(&run.start) {
            *votes.entry(run.end - 4).or_default() += if is_taken { 1 } else { -1 };
        }
        ControlFlow::Continue(())
    });
}
