//! What must not be shown at one place of a thread, because other threads ran at the same time.

use std::ops::{ControlFlow, Range};

use etmdb_core::ThreadId;
use etmdb_history::{Cursor, History, Position};
use rangemap::RangeMap;

use super::blocks::spread_doubt;
use super::concurrency::Concurrency;
use super::loss::{Cause, Loss};
use super::memory::Access;
use super::registers::RegisterMask;
use crate::path::{Moment, visit_runs};

/// The doubts at the place that was last asked about. They are kept while the next places are in the same piece.
#[derive(Default)]
pub struct Veil {
    /// The indexes of the thread and the piece.
    piece: Option<(usize, usize)>,
    /// The position that `registers` are for.
    position: Position,
    /// The registers that depend on the order of threads.
    pub registers: RegisterMask,
    /// The memory that other threads may have changed by then, or not yet, once that has been looked for.
    pub memory: Option<RangeMap<u64, Loss>>,
}

impl Veil {
    /// Goes to a position of a thread, which is in the piece of the instruction at `within`.
    pub fn go_to(
        &mut self,
        concurrency: &Concurrency,
        cursor: &mut Cursor,
        (thread, history): (ThreadId, &History),
        (within, position): (Position, Position),
    ) {
        let piece = concurrency.piece_at(thread, within);
        let Some((slot, index)) = piece else { return *self = Self::default() };
        let doubts = concurrency.doubts.get(&(slot, index));
        if self.piece != piece || self.position > position {
            self.memory.take_if(|_| self.piece != piece);
            self.piece = piece;
            self.position = concurrency.threads[slot].1[index].positions.start;
            self.registers = doubts.map(|doubts| doubts.registers).unwrap_or_default();
        }
        let Some(doubts) = doubts else { return };
        visit_runs(cursor, history, self.position..position, |space, run, _| {
            for pc in run.addresses(space) {
                let is_load_doubtful = doubts.loads.binary_search(&self.position).is_ok();
                spread_doubt(&mut self.registers, space.word(pc).unwrap_or(0), pc, is_load_doubtful);
                self.position = self.position + 1;
            }
            ControlFlow::Continue(())
        });
    }

    /// Returns the instructions of other threads whose stores [`Self::note_stores`] still needs.
    pub fn unsearched(&self, concurrency: &Concurrency) -> Option<Vec<(ThreadId, Range<Position>)>> {
        self.piece.filter(|_| self.memory.is_none()).map(|piece| concurrency.beside(piece).collect())
    }

    /// Takes the accesses of those instructions. The place is at `moment`.
    pub fn note_stores(&mut self, concurrency: &Concurrency, accesses: Vec<Access>, moment: Moment) {
        let ambiguous = self.piece.into_iter().flat_map(|piece| concurrency.ambiguous_at(piece));
        let mut memory: RangeMap<_, _> =
            ambiguous.map(|range| (range.clone(), Loss { moment, cause: Cause::AmbiguousOrder })).collect();
        for Access { moment, range, .. } in
            accesses.into_iter().filter(|access| access.is_store && !access.range.is_empty())
        {
            memory.insert(range, Loss { moment, cause: Cause::ConcurrentStore });
        }
        self.memory = Some(memory);
    }
}
