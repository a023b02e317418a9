//! What a window's instructions did to memory, and the rules for when two addresses may be the same.

use bytes::Bytes;

use super::time::Time;
use crate::algebra::Value;
use crate::semantics::Access;

/// Among a window's threads.
pub type ThreadIndex = usize;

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
    Store {
        access: Access<Value>,
        value: Value,
        condition: Value,
    },
    Fill {
        address: Value,
        length: Value,
        content: Content,
    },
    /// A change of mapping or protection.
    Remap {
        address: Value,
        length: Value,
    },
    /// Anything writable may have been written.
    ClobberMemory,
    /// Anything at all may have happened.
    Gap,
}

pub enum Content {
    Unknown,
    Zero,
    Bytes(Bytes),
}
