//! Who a synthetic stack is for.

use etmdb_core::Architecture;
use etmdb_frames::Link;

/// The client that frames are built for, and what recovered values add to them.
#[derive(Clone, Copy)]
pub struct UnwindRequest {
    /// The architecture of the process.
    pub architecture: Architecture,
    /// What will unwind the frames.
    pub unwinder: Unwinder,
    /// Whether GDB takes a frame with no unwind table to be gone at a `ret`, as versions after 13 do.
    pub sees_returns: bool,
    /// How many of the innermost frames the client needs at least.
    pub reach: usize,
    /// What the recovered values say of x29.
    pub fp: Option<u64>,
    /// What they say of x30.
    pub link: Link,
    /// Whether the instructions that sign x30 may have had an effect.
    pub may_sign: bool,
    /// Whether the innermost frame is an interrupt's handler that should seem to have been called.
    pub shows_handler_as_call: bool,
}

/// How a client unwinds, which decides what it must be given where a register or a slot is not known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UnwinderStyle {
    /// What will unwind the frames.
    pub unwinder: Unwinder,
    /// Whether it takes a frame with no unwind table to be gone at a `ret`.
    pub sees_returns: bool,
}

impl Default for UnwinderStyle {
    fn default() -> Self {
        Self { unwinder: Unwinder::Other, sees_returns: false }
    }
}

/// What will unwind the frames.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unwinder {
    /// GDB alone, which some registers have to suit.
    Gdb,
    /// GDB with the unwinder in gdb/etmdb.py, which can be told of any frame.
    Script,
    /// Another client, whose mistakes we do not know.
    Other,
}
