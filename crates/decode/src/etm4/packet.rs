//! Packets, with their compression undone.

use std::fmt;

use crate::Context;
use crate::flow::{Atoms, Location};
use crate::reader::Alignment;

/// The Alignment Synchronisation packet.
pub const ASYNC: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x80];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    Alignment(Alignment),
    /// `speculation` is how many P0 elements before it are still uncommitted.
    TraceInfo {
        speculation: u32,
        in_transaction: bool,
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
    /// A Q element. If it has no address, an address packet follows.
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
}

impl From<Alignment> for Packet {
    fn from(alignment: Alignment) -> Self {
        Self::Alignment(alignment)
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn detail(f: &mut fmt::Formatter<'_>, name: &str, value: Option<impl fmt::Display>) -> fmt::Result {
            value.map_or(Ok(()), |value| write!(f, " {name} {value}"))
        }
        match *self {
            Self::Alignment(alignment) => alignment.fmt(f),
            Self::TraceInfo { speculation, in_transaction } => {
                write!(f, "trace-info{}", if in_transaction { " in transaction" } else { "" })?;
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
                detail(f, "after", (!atoms.is_empty()).then_some(atoms))?;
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
        }
    }
}
