//! What every question about the past is answered from.

use etmdb_history::{Cursor, Histories};
use etmdb_values::{KernelHistory, Values};

use crate::cache::Cached;
use crate::end_state::EndState;
use crate::heap_log::HeapLog;

/// The recovered values, and what has been found out with them.
pub(crate) struct Recovered {
    pub values: Values,
    pub kernel: KernelHistory,
    pub heap: HeapLog,
}

/// Those, by the generation of the histories and the revision of the end state.
pub(crate) type ValueCache = Cached<(u64, u64), Recovered>;

/// The decoded histories and the end state, with the means to read them.
pub(crate) struct Context<'a> {
    pub histories: &'a Histories,
    /// A number that changes whenever the histories do.
    pub generation: u64,
    pub end: &'a mut dyn EndState,
    pub cursor: &'a mut Cursor,
    pub values: &'a mut ValueCache,
}

impl Context<'_> {
    /// Returns the engine that recovers past values.
    pub fn values(&mut self) -> &mut Values {
        &mut self.recovered().values
    }

    pub fn recovered(&mut self) -> &mut Recovered {
        let key = (self.generation, self.end.revision());
        self.values.get_or_insert_with(key, || Recovered {
            values: Values::new(self.histories, self.end.evidence(self.histories)),
            kernel: KernelHistory::default(),
            heap: HeapLog::default(),
        })
    }

    /// Whether the process is 32-bit Arm, for which only frames are recovered, and no values.
    pub fn is_aarch32(&self) -> bool {
        self.end.architecture().is_aarch32()
    }
}
