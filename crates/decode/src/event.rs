//! What the trace reports besides the instructions that ran.

use std::fmt;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_image::AddressSpace;

use super::isa::Isa;
use super::{Context, Gap, Place, Run};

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
