//! What the trace reports besides the instructions that ran.

use std::fmt;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_image::AddressSpace;

use super::isa::Isa;
use super::{Context, Gap, Place, Run};

/// The cause of an exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExceptionKind {
    /// SVC, HVC or SMC. The instruction ran, and may be run again to restart the call.
    Call,
    /// An undefined or trapped instruction, which the kernel may carry out itself.
    Trap,
    /// A breakpoint, a watchpoint, a step or a halt.
    Debug,
    /// A fault on fetching an instruction.
    InstructionFault,
    /// A fault on a load or a store.
    DataFault,
    /// An IRQ or an FIQ.
    Interrupt,
    /// The core went on in another thread, with no real exception.
    ContextSwitch,
    /// Any other exception, by its number in the protocol.
    Other(u16),
}

/// An exception that the core took. Execution stopped just before the preferred return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exception {
    /// The cause.
    pub kind: ExceptionKind,
    /// The preferred return address.
    pub return_address: Address,
    /// The instruction set of the code at the return address.
    pub isa: Isa,
}

impl Exception {
    /// Returns the preferred return address, with its instruction set.
    #[inline]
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

/// Something that happened between two runs.
#[derive(Clone, Debug)]
pub enum Event {
    /// What follows ran in this context, with this code.
    Context(Context, Arc<AddressSpace>),
    /// The core took an exception.
    Exception(Exception),
    /// Execution is at an address, for the first time or after an exception or a gap.
    Resume {
        /// The address of the next instruction.
        address: Address,
        /// The instruction set there.
        isa: Isa,
        /// Whether tracing stayed on through an exception, so that this is its handler.
        vector: bool,
    },
    /// Some of what ran is unknown.
    Gap {
        /// The cause.
        gap: Gap,
        /// The instruction that would have come next, if it is known.
        next: Option<Place>,
    },
    /// A run between a gap and the next address. It follows the code, but the core may well not have.
    Doubtful(Run),
    /// The trace unit's clock had this value.
    Timestamp(u64),
}
