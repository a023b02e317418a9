//! Run control: where to stop, how to resume, and why a process has stopped.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Signal, ThreadId};

/// The accesses that trigger a watchpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Watch {
    /// Stores.
    Write,
    /// Loads.
    Read,
    /// Loads and stores.
    Access,
}

/// A place at which to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Breakpoint {
    /// A trap instruction over the `length` bytes at `address`.
    Software {
        /// The instruction's address.
        address: u64,
        /// The size of the trap instruction.
        length: u8,
    },
    /// A debug register that matches the instruction at `address`.
    Hardware {
        /// The instruction's address.
        address: u64,
        /// The size of the instruction.
        length: u8,
    },
    /// A debug register that matches accesses to the `length` bytes at `address`.
    Watchpoint {
        /// The first byte watched.
        address: u64,
        /// The number of bytes watched.
        length: u64,
        /// The accesses that count.
        watch: Watch,
    },
}

/// The system calls at whose entry and return to stop.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CaughtCalls {
    /// No call is caught.
    #[default]
    None,
    /// The calls with these numbers are.
    Only(Vec<u64>),
    /// Every call is.
    All,
}

impl CaughtCalls {
    /// Whether the call with this number is caught.
    pub fn contains(&self, number: u64) -> bool {
        match self {
            Self::None => false,
            Self::Only(numbers) => numbers.contains(&number),
            Self::All => true,
        }
    }
}

/// What one thread does when the target resumes forward.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Run, after taking the signal if there is one.
    Continue(Option<Signal>),
    /// Execute one instruction, after taking the signal if there is one.
    Step(Option<Signal>),
    /// Step at least once, and on while the pc is in the range.
    RangeStep(Range<u64>),
}

/// Why the target stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopReason {
    /// A step or a range step is complete.
    Stepped,
    /// The thread is at a software breakpoint.
    SoftwareBreakpoint,
    /// The thread is at a hardware breakpoint.
    HardwareBreakpoint,
    /// The thread is about to access a watched address. Under the emulator it has just done so, and its next step does
    /// not move it.
    Watchpoint(Watch, u64),
    /// The thread is about to take a signal.
    Signal(Signal),
    /// The thread is at the SVC of the system call with this number, and has yet to make it.
    CallEntered(u64),
    /// The thread's system call with this number has returned.
    CallReturned(u64),
    /// The library list has changed. The debugger reads it again and resumes by itself.
    LibrariesChanged,
    /// The thread has forked this process, which is held until it is followed or let go.
    Forked(u32),
    /// The thread has vforked this process, which shares its memory and is held until it is followed or let go.
    /// If it is let go, the next stop is [`Self::VforkDone`].
    Vforked(u32),
    /// The child of the thread's vfork has left the memory.
    VforkDone,
    /// The process has called exec. It has one thread, no breakpoints, and perhaps another architecture.
    Executed,
    /// Every thread that was resumed has exited. The stop names one of those that were held.
    NoneResumed,
    /// There is no earlier history.
    HistoryBegin,
    /// There is no later history.
    HistoryEnd,
    /// The process has exited with this status.
    Exited(u8),
    /// A signal has killed the process.
    Killed(Signal),
}

/// A stop of the whole target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    /// The thread that caused it.
    pub thread: ThreadId,
    /// The cause.
    pub reason: StopReason,
}
