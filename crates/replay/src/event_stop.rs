//! The stops that lie between two instructions: at a signal, and at either end of a system call.

use std::sync::Arc;

use etmdb_capture::Delivery;
use etmdb_core::StopReason;
use etmdb_history::Position;

/// Where a thread stands among the events at one position, in the order in which it meets them going forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    /// It has met none, as while it waits in a system call.
    Waiting,
    /// The system call before the position has returned.
    Returned,
    /// It has received the signal with this ordinal.
    Signalled(u64),
    /// It is about to run the instruction, as at any ordinary stop.
    Ready,
    /// The thread is entering the system call that the SVC at its position makes.
    Entering,
}

/// A stop at such an event.
#[derive(Clone, Debug)]
pub(crate) struct EventStop {
    pub position: Position,
    pub phase: Phase,
    pub reason: StopReason,
    /// The signal whose handler has yet to start. The thread shows the registers that this has saved.
    pub pending: Option<Arc<Delivery>>,
}
