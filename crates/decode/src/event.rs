//! The decoder's output, which is the same for every protocol.

use std::fmt;
use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_image::AddressSpace;

use super::isa::Isa;
use super::{Gap, Walk};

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

    /// The timestamp just reported is the first after an exception, so it says when that was taken.
    fn exception_time(&mut self, _time: u64) {}

    fn event(&mut self, event: Event);
}
