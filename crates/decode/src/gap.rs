//! The causes of gaps, with their names for scripts and their words for people.

use std::fmt;
use std::sync::Arc;

use etmdb_core::Address;

/// Trace that is known to be missing between chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The buffer wrapped, and newer trace overwrote it.
    Wrapped,
    /// The kernel had no room for it, or could not start the tracer.
    Truncated,
    /// The kernel's records of where the chunks are were lost.
    RecordsLost,
    /// The file that holds the trace is cut short.
    FileCut,
    /// Recording was paused while no debugger was connected.
    Paused,
    /// The thread ran at a time or in a place that was not being traced.
    Untraced,
}

/// Why some of the past is unknown. The decoder finds most of these causes, and the layers above it find the rest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gap {
    /// The tracer's FIFO overflowed.
    Overflow,
    /// The tracer discarded elements that it had not committed.
    Discard,
    /// Trace was lost after it left the tracer.
    Lost(Loss),
    /// A packet has a reserved header or a malformed payload.
    BadPacket {
        /// The packet's first byte.
        header: u8,
    },
    /// Packets that are well formed but cannot follow each other.
    BadSequence,
    /// Trace that could not be used, because no synchronisation point or address came before it.
    Unsynchronised,
    /// Tracing was off, or the code was outside the tracer's address filter.
    NotTraced,
    /// Execution reached code that the address space does not have.
    MissingCode {
        /// The first address with no code.
        address: Address,
        /// The file that was mapped there, if that is known.
        file: Option<Arc<str>>,
    },
    /// The code at this address may have changed while it was traced.
    ChangedCode(Address),
    /// The core ran code in the named instruction set, which is not decoded.
    UnsupportedIsa(&'static str),
    /// The trace cannot be true of the code.
    Contradiction {
        /// Where the two disagree.
        address: Address,
        /// How many instructions this puts in doubt: those decoded since the trace last gave an address.
        suspect: u64,
    },
    /// A Q element: the tracer counted instructions without recording their branches.
    UnknownPath,
    /// The trace left out the target of a return whose call was not seen.
    ReturnStackEmpty,
    /// A transaction failed.
    TransactionFailure {
        /// How many of the last instructions decoded were rolled back. So were any that ran after them.
        undone: u64,
    },
    /// The trace ends somewhere other than where the thread stopped.
    StopMismatch,
    /// The thread came back from the kernel at this address, and we cannot tell why there.
    Discontinuity(Address),
    /// A debugger wrote the pc.
    MovedByDebugger,
    /// The thread ran on several CPUs, and nothing says in which order.
    Unordered,
    /// Something ran, and nothing says in which thread.
    UnknownThread,
    /// The oldest part of a live history made way for the newest.
    Dropped,
}

impl Gap {
    /// Returns a stable name for the cause, for scripts.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Overflow => "overflow",
            Self::Discard => "discard",
            Self::Lost(Loss::Wrapped) => "wrapped",
            Self::Lost(Loss::Truncated) => "truncated",
            Self::Lost(Loss::RecordsLost) => "records-lost",
            Self::Lost(Loss::FileCut) => "file-cut",
            Self::Lost(Loss::Paused) => "paused",
            Self::BadPacket { .. } | Self::BadSequence => "bad-packet",
            Self::Unsynchronised => "unsynchronised",
            Self::NotTraced | Self::Lost(Loss::Untraced) => "not-traced",
            Self::MissingCode { .. } => "missing-code",
            Self::ChangedCode(_) => "changed-code",
            Self::UnsupportedIsa(_) => "unsupported-isa",
            Self::Contradiction { .. } => "contradiction",
            Self::UnknownPath => "unknown-path",
            Self::ReturnStackEmpty => "return-stack",
            Self::TransactionFailure { .. } => "transaction-failure",
            Self::StopMismatch => "stop-mismatch",
            Self::Discontinuity(_) => "discontinuity",
            Self::MovedByDebugger => "moved-by-debugger",
            Self::Unordered => "unordered",
            Self::UnknownThread => "unknown-thread",
            Self::Dropped => "dropped",
        }
    }

    /// Whether trace itself is missing, so that any thread may have run unseen.
    pub fn loses_trace(&self) -> bool {
        matches!(
            self,
            Self::Overflow
                | Self::Discard
                | Self::Lost(_)
                | Self::BadPacket { .. }
                | Self::BadSequence
                | Self::Unsynchronised
        )
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Overflow => write!(f, "the tracer overflowed"),
            Self::Discard => write!(f, "the tracer discarded trace"),
            Self::Lost(Loss::Wrapped) => write!(f, "the trace buffer wrapped and older trace was overwritten"),
            Self::Lost(Loss::Truncated) => write!(f, "the kernel dropped trace"),
            Self::Lost(Loss::RecordsLost) => write!(f, "the kernel dropped its records of the trace"),
            Self::Lost(Loss::FileCut) => write!(f, "the file is cut short"),
            Self::Lost(Loss::Paused) => write!(f, "recording was paused while no GDB was connected"),
            Self::BadPacket { header } => write!(f, "a bad packet, with header {header:#04x}"),
            Self::BadSequence => write!(f, "a bad sequence of packets"),
            Self::Unsynchronised => write!(f, "trace before a synchronisation point cannot be read"),
            Self::NotTraced | Self::Lost(Loss::Untraced) => write!(f, "tracing was off"),
            Self::MissingCode { address, file: None } => write!(f, "no code is available at {address}"),
            Self::MissingCode { address, file: Some(file) } => write!(f, "the code at {address} is missing: {file}"),
            Self::ChangedCode(address) => write!(f, "the code at {address} may have changed while it was traced"),
            Self::UnsupportedIsa(isa) => write!(f, "{isa} code cannot be decoded"),
            Self::Contradiction { address, .. } => write!(f, "the trace contradicts the code at {address}"),
            Self::UnknownPath => write!(f, "the tracer counted instructions without their path"),
            Self::ReturnStackEmpty => write!(f, "the trace returns to a call that was not seen"),
            Self::TransactionFailure { undone: 1 } => write!(f, "a transaction failed, rolling back 1 instruction"),
            Self::TransactionFailure { undone } => {
                write!(f, "a transaction failed, rolling back {undone} instructions")
            }
            Self::StopMismatch => write!(f, "the trace does not lead to where the thread stopped"),
            Self::Discontinuity(address) => write!(f, "the thread went on at {address}, where the trace does not lead"),
            Self::MovedByDebugger => write!(f, "the debugger moved the pc"),
            Self::Unordered => write!(f, "the thread ran on several CPUs, and no timestamp says in which order"),
            Self::UnknownThread => write!(f, "some trace that names no thread may belong here"),
            Self::Dropped => write!(f, "history was dropped to stay within `set record btrace etm history-size`"),
        }
    }
}
