//! How a caller names a piece of memory.

use etmdb_core::{Address, ThreadId};

use crate::algebra::{Value, Word};
use crate::interpreter::Time;
use crate::semantics::Reg;
use crate::solver::Window;

/// The place of some memory.
#[derive(Clone, Copy, Debug)]
pub enum Location {
    /// An address.
    At(Address),
    /// An offset above the thread's stack pointer, whose own value need not be known.
    AboveSp(u64),
}

impl Location {
    /// Returns its address for a thread at a time in a window.
    pub(super) fn address(self, window: &Window, thread: ThreadId, time: Time) -> Option<Value> {
        match self {
            Self::At(address) => Some(Value::of(address.0)),
            Self::AboveSp(offset) => Some(window.register(thread, Reg::SP, time)?.plus(offset)),
        }
    }
}
