//! Packets, with their compression undone.

use std::fmt;

use crate::decode::Context;
use crate::decode::flow::{Atoms, Location};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    ASync,
    /// `speculation` is how many P0 elements before it are still uncommitted.
    TraceInfo {
        speculation: u32,
    },
    TraceOn,
    Overflow,
    Discard,
    Ignore,
    Atoms(Atoms),
    Address(Location),
    AddressWithContext(Location, Context),
    /// `None` says that the context has not changed.
    Context(Option<Context>),
    /// An address packet follows, with the preferred return address. If `at_target`, that is also where the last
    /// branch went.
    Exception {
        number: u16,
        at_target: bool,
    },
    ExceptionReturn,
    FunctionReturn,
    Timestamp {
        time: u64,
        cycles: Option<u32>,
    },
    TimestampMarker,
    CycleCount {
        cycles: Option<u32>,
        commit: u32,
    },
    Commit(u32),
    /// The atoms are added first, then the newest P0 elements are cancelled, and then the newest atom is inverted.
    Cancel {
        atoms: Atoms,
        count: u32,
        mispredict: bool,
    },
    Event(u8),
    /// Without an address, an address packet follows.
    Q {
        count: Option<u32>,
        next: Option<Location>,
    },
    SourceAddress(Location),
    TransactionStart,
    TransactionCommit,
    TransactionFailure,
    PeReset,
    Instrumentation(u64),
    /// A reserved header or a malformed payload. The stream is out of step until the next A-sync.
    Bad {
        header: u8,
    },
    /// Bytes that came while the stream was out of step.
    Unsynchronised,
}

impl fmt::Display for Atoms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (0..self.count).try_for_each(|index| f.write_str(if self.bits >> index & 1 != 0 { "E" } else { "N" }))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.address, if self.thumb { " IS1" } else { "" })
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.aarch64 { "AArch64" } else { "AArch32" };
        write!(f, "{state} EL{} {}", self.exception_level, if self.non_secure { "non-secure" } else { "secure" })?;
        self.thread.map_or(Ok(()), |thread| write!(f, " thread {thread}"))
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn detail(f: &mut fmt::Formatter<'_>, name: &str, value: Option<impl fmt::Display>) -> fmt::Result {
            value.map_or(Ok(()), |value| write!(f, " {name} {value}"))
        }
        match *self {
            Self::ASync => write!(f, "a-sync"),
            Self::TraceInfo { speculation } => {
                write!(f, "trace-info")?;
                detail(f, "uncommitted", (speculation > 0).then_some(speculation))
            }
            Self::TraceOn => write!(f, "trace-on"),
            Self::Overflow => write!(f, "overflow"),
            Self::Discard => write!(f, "discard"),
            Self::Ignore => write!(f, "ignore"),
            Self::Atoms(atoms) => write!(f, "atoms {atoms}"),
            Self::Address(location) => write!(f, "address {location}"),
            Self::AddressWithContext(location, context) => write!(f, "address {location} context {context}"),
            Self::Context(Some(context)) => write!(f, "context {context}"),
            Self::Context(None) => write!(f, "context unchanged"),
            Self::Exception { number, at_target } => {
                write!(f, "exception {number}{}", if at_target { " at branch target" } else { "" })
            }
            Self::ExceptionReturn => write!(f, "exception-return"),
            Self::FunctionReturn => write!(f, "function-return"),
            Self::Timestamp { time, cycles } => {
                write!(f, "timestamp {time:#x}")?;
                detail(f, "cycles", cycles)
            }
            Self::TimestampMarker => write!(f, "timestamp-marker"),
            Self::CycleCount { cycles, commit } => {
                write!(f, "cycle-count {}", cycles.map_or("unknown".into(), |cycles| cycles.to_string()))?;
                detail(f, "commit", (commit > 0).then_some(commit))
            }
            Self::Commit(count) => write!(f, "commit {count}"),
            Self::Cancel { atoms, count, mispredict } => {
                write!(f, "cancel {count}")?;
                detail(f, "after", (atoms.count > 0).then_some(atoms))?;
                f.write_str(if mispredict { " mispredict" } else { "" })
            }
            Self::Event(mask) => write!(f, "event {mask:#06b}"),
            Self::Q { count, next } => {
                write!(f, "q")?;
                detail(f, "count", count)?;
                detail(f, "next", next)
            }
            Self::SourceAddress(location) => write!(f, "source-address {location}"),
            Self::TransactionStart => write!(f, "transaction-start"),
            Self::TransactionCommit => write!(f, "transaction-commit"),
            Self::TransactionFailure => write!(f, "transaction-failure"),
            Self::PeReset => write!(f, "pe-reset"),
            Self::Instrumentation(value) => write!(f, "instrumentation {value:#x}"),
            Self::Bad { header } => write!(f, "bad packet, header {header:#04x}"),
            Self::Unsynchronised => write!(f, "unsynchronised bytes"),
        }
    }
}
