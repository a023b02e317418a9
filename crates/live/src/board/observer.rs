//! What a running process does between two stops, for whoever has to keep up with it.

use etmdb_core::ThreadId;
use serde::{Deserialize, Serialize};

use super::memory::ReadMemory;

/// Something that a running process does without a stop for the debugger. The thread concerned is stopped meanwhile.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum TraceeEvent {
    /// `parent` has started `thread`, which has yet to run. The parent is stopped too.
    ThreadBorn {
        parent: ThreadId,
        thread: ThreadId,
        /// Whether the process had only one thread before.
        is_second: bool,
    },
    /// The thread is about to be set running.
    ThreadRuns(ThreadId),
    /// The thread is about to be given a signal, and so may run a handler.
    SignalArrives(ThreadId),
    /// The thread is about to exit. The last thread's exit is the last chance to see the memory in which they ran.
    ThreadExiting { thread: ThreadId, is_last: bool },
    /// `parent` has started a child process, which has yet to run.
    ChildBorn { parent: ThreadId, child: ThreadId },
    /// `caller` has called exec and become the main thread. The memory is that of the new program.
    Executed { caller: ThreadId, main: ThreadId },
}

/// Hears of each [`TraceeEvent`] before its thread goes on.
pub trait Observer {
    fn notify(&mut self, event: TraceeEvent, memory: &dyn ReadMemory);
}
