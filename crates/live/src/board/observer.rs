//! What a running process does between two stops, for whoever has to keep up with it.

use etmdb_core::{Registers, Signal, ThreadId};
use serde::{Deserialize, Serialize};

use super::memory::ReadMemory;
use crate::kernel_log::{CallEntry, CallReturn};

/// Something that a running process does without a stop for the debugger. The thread concerned is stopped meanwhile.
#[derive(Serialize, Deserialize)]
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
    /// If the thread's own call ends the program, `x7` is that register, which the stop at the call's start hid.
    ThreadExiting { thread: ThreadId, is_last: bool, x7: Option<u64> },
    /// `parent` has started a child process, which has yet to run.
    ChildBorn { parent: ThreadId, child: ThreadId },
    /// `caller` has called exec and become the main thread. The memory is that of the new program.
    Executed { caller: ThreadId, main: ThreadId },
    /// The thread is entering a system call. This and the next two come only while calls are followed.
    CallEntered {
        thread: ThreadId,
        /// Whether the process has no other thread.
        is_alone: bool,
        entry: CallEntry,
    },
    /// The thread's system call is returning.
    CallReturned(ThreadId, CallReturn),
    /// The thread is at the first instruction of a handler, with these registers. `info` is of its stop before.
    HandlerEntered { thread: ThreadId, signal: Signal, info: Option<Vec<u8>>, registers: Registers },
}

impl TraceeEvent {
    /// Whether it holds all that there is to know, so that its thread may go on before it has been heard of.
    pub fn can_wait(&self) -> bool {
        match self {
            Self::CallEntered { entry, .. } => !entry.is_waiting,
            Self::CallReturned(_, call) => !call.is_waiting,
            _ => false,
        }
    }
}

/// Hears of each [`TraceeEvent`] in order, and before its thread goes on unless the event can wait.
pub trait Observer {
    fn notify(&mut self, event: TraceeEvent, memory: &dyn ReadMemory);
}
