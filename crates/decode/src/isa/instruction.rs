//! What the decoder needs to know of one instruction, in any instruction set.

use etmdb_core::Address;

/// What the last instruction of a run does if it is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Exit {
    /// Nothing: the run ends at an exception, at the end of the known code, or at a barrier such as ISB.
    Fall,
    /// It branches, and is none of the kinds below.
    Jump,
    /// It calls a function, leaving the return address in the link register.
    Call,
    /// It returns from a function.
    Return,
    /// A jump that may leave frames, as `longjmp` does: it goes through the link register, or follows a stack switch.
    Unwind,
    /// It returns from an exception.
    ExceptionReturn,
}

/// What differs between tracers in how they treat an instruction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct P0Options {
    /// Calls push on to a return stack.
    pub return_stack: bool,
    /// WFI and WFE have atoms, with and without a time-out.
    pub wait: bool,
    /// TSTART has an atom.
    pub transaction_start: bool,
    /// DMB and DSB have atoms.
    pub data_barriers: bool,
}

/// A P0 instruction, which PTM calls a waypoint: one that has an atom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct P0 {
    /// What the instruction does if it is taken.
    pub exit: Exit,
    /// Where it goes if it is taken, or `None` if the trace must supply that.
    pub target: Option<Address>,
    /// Whether a not-taken atom makes sense.
    pub conditional: bool,
    /// Whether `target` is in the other instruction set of AArch32.
    pub exchanges: bool,
}

impl P0 {
    pub(super) fn direct(exit: Exit, conditional: bool, target: Address) -> Self {
        Self { exit, target: Some(target), conditional, exchanges: false }
    }

    pub(super) fn indirect(exit: Exit, conditional: bool) -> Self {
        Self { exit, target: None, conditional, exchanges: false }
    }
}

/// One instruction. A 32-bit T32 instruction has its first halfword at the top, as the Arm ARM writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode {
    /// The encoding.
    pub bits: u32,
    /// The size in bytes: 2 or 4.
    pub size: u64,
}

/// How code takes the stack pointer from a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackSwitch {
    /// `mov sp, xN`, as in `longjmp` and `setcontext`: it may be another stack altogether.
    Move,
    /// `add sp, sp, xN`, as in GCC's unwinder and in the epilogue of a very large frame.
    Add,
}
