//! Packets, with their compression undone.

use std::fmt;

use etmdb_core::Address;

use crate::Context;
use crate::flow::Atoms;
use crate::reader::Alignment;

/// The instruction set state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IsaState {
    #[default]
    Arm,
    Thumb,
    ThumbEE,
    Jazelle,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub address: Address,
    pub state: IsaState,
}

/// Why an I-sync was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncReason {
    Periodic,
    TraceOn,
    Overflow,
    DebugExit,
}

/// The exception bytes of a branch. The number 0 is no exception: only the context changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExceptionInfo {
    pub number: u16,
    /// The last instruction traced did not complete.
    pub cancel: bool,
    pub context: Context,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    Alignment(Alignment),
    ISync {
        reason: SyncReason,
        target: Target,
        context: Context,
    },
    /// ETMv3 has none in a packet that only counts cycles.
    Atoms(Atoms),
    Branch(Target, Option<ExceptionInfo>),
    /// Everything up to and including this instruction ran.
    WaypointUpdate(Target),
    ContextId(u32, Context),
    Vmid(u8),
    Timestamp(u64),
    CycleCount(u32),
    ExceptionEntry,
    ExceptionReturn,
    Trigger,
    Ignore,
}

impl From<Alignment> for Packet {
    fn from(alignment: Alignment) -> Self {
        Self::Alignment(alignment)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.address, self.state)
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Alignment(alignment) => alignment.fmt(f),
            Self::ISync { reason, target, context } => {
                let reason = match reason {
                    SyncReason::Periodic => "periodic",
                    SyncReason::TraceOn => "trace-on",
                    SyncReason::Overflow => "overflow",
                    SyncReason::DebugExit => "debug-exit",
                };
                write!(f, "i-sync {target} {reason} context {context}")
            }
            Self::Atoms(Atoms::NONE) => write!(f, "wait"),
            Self::Atoms(atoms) => write!(f, "atoms {atoms}"),
            Self::Branch(target, None) => write!(f, "branch {target}"),
            Self::Branch(target, Some(ExceptionInfo { number, cancel, context })) => {
                write!(f, "branch {target} exception {number}{} context {context}", if cancel { " cancel" } else { "" })
            }
            Self::WaypointUpdate(target) => write!(f, "waypoint-update {target}"),
            Self::ContextId(id, _) => write!(f, "context-id {id:#x}"),
            Self::Vmid(id) => write!(f, "vmid {id:#x}"),
            Self::Timestamp(time) => write!(f, "timestamp {time:#x}"),
            Self::CycleCount(cycles) => write!(f, "cycle-count {cycles}"),
            Self::ExceptionEntry => write!(f, "exception-entry"),
            Self::ExceptionReturn => write!(f, "exception-return"),
            Self::Trigger => write!(f, "trigger"),
            Self::Ignore => write!(f, "ignore"),
        }
    }
}
