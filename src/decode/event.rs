//! The decoder's output, which is the same for every protocol.

use std::fmt;
use std::sync::Arc;

use gdbstub_target::ThreadId;

use super::isa::Isa;
use super::{Loss, Walk};
use crate::image::{Address, AddressSpace};

/// What the last instruction of a run does if it is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Exit {
    /// Nothing: the run ends at an exception, at the end of the known code, or at a barrier such as ISB.
    Fall,
    Jump,
    Call,
    Return,
    /// A jump that may leave frames, as `longjmp` does: it goes through the link register, or follows a change of stack.
    Unwind,
    ExceptionReturn,
}

/// Instructions that executed one after another in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    pub start: Address,
    /// Exclusive.
    pub end: Address,
    pub count: u32,
    pub isa: Isa,
    pub exit: Exit,
}

impl Run {
    /// `space` is the code that it ran in: T32 instructions differ in size.
    pub fn addresses<'a>(&self, space: &'a AddressSpace) -> impl Iterator<Item = Address> + use<'a> {
        let isa = self.isa;
        std::iter::successors(Some(self.start), move |&address| Some(isa.next(space, address)))
            .take(self.count as usize)
    }

    /// The address of the instruction that has `index` others before it, or else the end.
    pub fn address_at(&self, space: &AddressSpace, index: u64) -> Address {
        match self.isa {
            _ if index >= self.count.into() => self.end,
            Isa::T32 => (0..index).fold(self.start, |address, _| self.isa.next(space, address)),
            Isa::A64 | Isa::A32 => self.start + 4 * index,
        }
    }

    /// How many instructions come before the one at `address`, if one starts there.
    pub fn index_of(&self, space: &AddressSpace, address: Address) -> Option<u32> {
        let bytes = Some(address - self.start).filter(|&bytes| bytes < self.end - self.start)?;
        match self.isa {
            Isa::T32 => self.addresses(space).position(|start| start == address).map(|index| index as u32),
            Isa::A64 | Isa::A32 => bytes.is_multiple_of(4).then_some((bytes / 4) as u32),
        }
    }
}

/// An address in code, with the instruction set in which the core reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub address: Address,
    pub isa: Isa,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Security {
    #[default]
    Secure,
    NonSecure,
    Root,
    Realm,
}

/// The state of the core, as the trace reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context {
    /// ETMv3 and PTM report only EL2.
    pub exception_level: Option<u8>,
    pub security: Security,
    pub aarch64: bool,
    /// Linux's thread ID, where the tracer was set to report it.
    pub thread: Option<ThreadId>,
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.aarch64 { "AArch64" } else { "AArch32" })?;
        self.exception_level.map_or(Ok(()), |level| write!(f, " EL{level}"))?;
        f.write_str(match self.security {
            Security::Secure => " secure",
            Security::NonSecure => " non-secure",
            Security::Root => " root",
            Security::Realm => " realm",
        })?;
        self.thread.map_or(Ok(()), |thread| write!(f, " thread {thread}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExceptionKind {
    /// SVC, HVC or SMC. The instruction ran, and may be run again to restart the call.
    Call,
    /// An undefined or trapped instruction, which the kernel may carry out itself.
    Trap,
    Debug,
    InstructionFault,
    DataFault,
    Interrupt,
    /// Not an exception: the core went on in another thread.
    ContextSwitch,
    /// By its number in the protocol.
    Other(u16),
}

/// Execution stopped just before the preferred return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exception {
    pub kind: ExceptionKind,
    pub return_address: Address,
    /// That of the code at the return address.
    pub isa: Isa,
}

impl Exception {
    pub fn place(&self) -> Place {
        Place { address: self.return_address, isa: self.isa }
    }
}

impl fmt::Display for ExceptionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Call => "call",
            Self::Trap => "trap",
            Self::Debug => "debug",
            Self::InstructionFault => "instruction fault",
            Self::DataFault => "data fault",
            Self::Interrupt => "interrupt",
            Self::ContextSwitch => "context switch",
            Self::Other(number) => return write!(f, "number {number}"),
        })
    }
}

/// Why some of the past is unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gap {
    Overflow,
    Discard,
    Lost(Loss),
    BadPacket {
        header: u8,
    },
    /// Packets that are well formed but cannot follow each other.
    BadSequence,
    /// Trace that could not be used, because no synchronisation point or address came before it.
    Unsynchronised,
    NotTraced,
    MissingCode {
        address: Address,
        file: Option<Arc<str>>,
    },
    ChangedCode(Address),
    UnsupportedIsa(&'static str),
    /// The trace cannot be true of the code at `address`. That also puts in doubt the `suspect` instructions that were
    /// decoded since the trace last gave an address.
    Contradiction {
        address: Address,
        suspect: u64,
    },
    /// A Q element: the tracer counted instructions without recording their branches.
    UnknownPath,
    ReturnStackEmpty,
    /// A transaction failed. The last `undone` instructions were rolled back, and so were any that ran after them.
    TransactionFailure {
        undone: u64,
    },
    /// The trace ends somewhere other than where the thread stopped.
    StopMismatch,
    /// The thread came back from the kernel at this address, and we cannot tell why there.
    Discontinuity(Address),
    MovedByDebugger,
    /// The thread ran on several CPUs, and nothing says in which order.
    Unordered,
    /// Something ran, and nothing says in which thread.
    UnknownThread,
    /// The oldest part of a live history made way for the newest.
    Dropped,
}

impl Gap {
    /// A stable name, for scripts.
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

#[derive(Clone, Debug)]
pub enum Event {
    /// What follows ran in this context, with this code.
    Context(Context, Arc<AddressSpace>),
    Exception(Exception),
    /// Execution is at this address, for the first time or after an exception or a gap. `vector` says that tracing
    /// stayed on through the exception, so this is its handler.
    Resume {
        address: Address,
        isa: Isa,
        vector: bool,
    },
    /// `next` is the instruction that would have come next, if it is known.
    Gap {
        gap: Gap,
        next: Option<Place>,
    },
    /// A run between a gap and the next address. It follows the code, but the core may well not have.
    Astray(Run),
    Timestamp(u64),
}

/// Receives what one source executed, in order.
pub trait Observer {
    fn run(&mut self, run: &Run, taken: bool);

    /// Runs that are whole cached blocks, as nearly all are, and the arrivals between them. It must go to its end.
    #[inline(always)]
    fn walk(&mut self, walk: &mut Walk<'_, '_>) {
        let runs = walk.runs();
        loop {
            walk.for_each(|stride| self.run(&runs[stride.block.0 as usize], stride.taken));
            walk.tally = walk.tally.without_calls();
            let Some(arrival) = walk.hop() else { return };
            if let Some((exit, from, target)) = arrival.map(|arrival| arrival.parts()) {
                self.arrive(exit, from, target);
            }
        }
    }

    /// The indirect branch that ends at `from` went to `target`.
    #[inline]
    fn arrive(&mut self, _exit: Exit, _from: Place, _target: Place) {}

    fn event(&mut self, event: Event);
}
