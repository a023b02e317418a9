//! Why a request to a process on a board failed.

use etmdb_core::{Address, ThreadId};
use nix::errno::Errno;

use super::guardian::GUARDIAN_NAME;

/// Why a request to a process on a board failed.
#[derive(Debug, thiserror::Error)]
pub enum BoardError {
    /// The process has no thread left.
    #[error("the process has ended")]
    Ended,
    /// An exec has changed the layout of the registers, and the client does not hear of execs.
    #[error("the process has executed a program of another word size. Detach, and attach to it again")]
    WordSizeChanged,
    /// The kernel refused to read or write this thread's registers.
    #[error("cannot access the registers of thread {0}: {cause}", cause = .1.desc())]
    Registers(ThreadId, Errno),
    /// This thread is not in a signal-delivery stop, so it has no `siginfo_t`.
    #[error("thread {0} was not stopped by a signal")]
    NotAtSignal(ThreadId),
    /// This address is misaligned, or cannot be read or written.
    #[error("cannot put a breakpoint at {0}")]
    BadBreakpointAddress(Address),
    /// A trap in place of a branch in an IT block would put the trace out of step.
    #[error(
        "a breakpoint on the conditional branch at {branch} would spoil this machine's trace. Put it at *{it}, or use \
         hbreak"
    )]
    BreakpointInItBlock {
        /// The address of the branch.
        branch: Address,
        /// The address of the IT instruction that governs it.
        it: Address,
    },
    /// The core has too few debug registers of one kind.
    #[error("this core has only {capacity} {kind} registers")]
    TooFewDebugRegisters {
        /// How many it has.
        capacity: usize,
        /// `breakpoint` or `watchpoint`.
        kind: &'static str,
    },
    /// The guardian process has closed its channel.
    #[error("etmdb has lost the process, because its {GUARDIAN_NAME} has ended")]
    GuardianEnded,
    /// The request failed in the guardian process. Only the error's message crosses the channel.
    #[error("{0}")]
    InGuardian(String),
}
