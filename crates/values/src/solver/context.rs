//! What a solver is given for each question.

use etmdb_history::Histories;

use super::history_reader::HistoryReader;
use crate::evidence::Evidence;
use crate::interpreter::Environment;
use crate::state::PageCounter;

/// What solving needs, besides its own timeline.
pub struct SolverContext<'a> {
    pub histories: &'a Histories,
    pub evidence: &'a Evidence,
    pub reader: &'a mut HistoryReader,
    pub page_counter: &'a PageCounter,
    /// What holds of every window.
    pub environment: &'a Environment,
}

/// What a window is wanted for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Goal {
    /// Only the addresses of its stores are wanted, so it needs no sweeps if the first pass finds them all.
    Stores,
    /// All that can be known is wanted.
    Values,
}
