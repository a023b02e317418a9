//! Who a synthetic stack is for.

use etmdb_core::Architecture;

use crate::link::Link;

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
}

impl UnwindRequest {
    /// Returns a request for frames that are to be worked out from the trace and the anchors alone.
    pub fn new(architecture: Architecture, unwinder: Unwinder, reach: usize) -> Self {
        Self { architecture, unwinder, reach, fp: None, link: Link::Untouched, may_sign: false, sees_returns: false }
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
