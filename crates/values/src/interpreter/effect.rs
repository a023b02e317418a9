//! What a window's instructions did to memory.

use bytes::Bytes;

use super::time::Time;
use crate::algebra::Value;
use crate::semantics::Access;

/// An index among a window's threads.
pub type ThreadIndex = usize;

/// One thing that an instruction or the kernel did to memory.
pub struct Effect {
    pub time: Time,
    pub thread: ThreadIndex,
    /// How many of the graph's operations came before it.
    pub operations: usize,
    pub kind: EffectKind,
}

pub enum EffectKind {
    Load {
        access: Access<Value>,
        value: Value,
        /// Which of the window's versions of the code has the constants.
        space: u32,
        /// Whether something that we do not see may write there.
        is_volatile: bool,
    },
    /// A store, which happened if `condition` is 1.
    Store { access: Access<Value>, value: Value, condition: Value },
    /// A write of a whole range.
    Fill { address: Value, length: Value, content: Content },
    /// A change of mapping or protection.
    Remap { address: Value, length: Value },
    /// Anything writable may have been written.
    ClobberMemory,
    /// Anything at all may have happened.
    Gap,
}

/// What a fill leaves in memory.
pub enum Content {
    Unknown,
    Zero,
    Bytes(Bytes),
}
