//! What the decoder knows of a core between two packets.

use std::sync::Arc;

use etmdb_core::Address;
use etmdb_image::AddressSpace;

use super::Location;
use super::return_stack::ReturnStack;
use crate::isa::P0Options;
use crate::{Context, Exit, TraceId};

/// What is known of the program counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pc {
    /// Nothing is executing: the trace has just begun, or an exception was taken.
    Suspended,
    /// The next instruction is at this address.
    At(Address),
    /// An indirect branch was taken, and its target is still to come.
    Target { exit: Exit, from: Address },
    /// The code leads to this address, though the trace does not bear it out.
    Doubtful(Address),
    /// Execution is inside a gap that has been reported.
    Unknown,
    /// Execution is inside such a gap, just after the indirect branch that ends here, for which the trace gave no
    /// target.
    MissingTarget(Address),
}

/// The part of a checkpoint that all protocols share.
#[derive(Clone, Debug)]
pub struct Flow {
    pub(super) source: TraceId,
    pub(super) options: P0Options,
    pub(super) return_stack: Option<ReturnStack>,
    pub(super) pc: Pc,
    pub(super) thumb: bool,
    /// An address that does not follow from what came before. It counts only once something executes there: tracers
    /// also report addresses in code that they are not tracing.
    pub(super) pending_address: Option<Location>,
    /// The return address of an exception since which tracing has stayed on.
    pub(super) in_exception: Option<Address>,
    /// Whether no timestamp and no synchronisation point has followed that exception.
    pub(super) exception_is_undated: bool,
    /// Whether a Trace On has come as part of a synchronisation point. The next address shows if tracing was ever off.
    pub(super) may_have_paused: bool,
    pub(super) context: Option<(Context, Arc<AddressSpace>)>,
    /// A context that takes effect at the target of the branch under way.
    pub(super) next_context: Option<Context>,
    /// How many instructions have been decoded and not withdrawn, counting from any place before the two below.
    pub(super) executed: u64,
    /// The last address that the trace gave, and `executed` as it was then.
    pub(super) confirmed: (Location, u64),
    /// `executed` as it was when the transaction under way began.
    pub(super) transaction: Option<u64>,
}

impl Flow {
    pub fn new(source: TraceId, options: P0Options) -> Self {
        Self {
            source,
            options,
            return_stack: options.return_stack.then(ReturnStack::default),
            pc: Pc::Suspended,
            thumb: false,
            pending_address: None,
            in_exception: None,
            exception_is_undated: false,
            may_have_paused: false,
            context: None,
            next_context: None,
            executed: 0,
            confirmed: (Location::default(), 0),
            transaction: None,
        }
    }

    pub fn context(&self) -> Option<&(Context, Arc<AddressSpace>)> {
        self.context.as_ref()
    }

    /// Empties the return stack, if the tracer has one.
    #[inline]
    pub(super) fn clear_return_stack(&mut self) {
        if let Some(stack) = &mut self.return_stack {
            stack.clear();
        }
    }
}

impl PartialEq for Flow {
    fn eq(&self, other: &Self) -> bool {
        let state = |flow: &Self| {
            #[rustfmt::skip]
            let Self {
                source, options, return_stack: _, pc, thumb, pending_address, in_exception, ref context,
                next_context, executed, confirmed, transaction, exception_is_undated, may_have_paused,
            } = *flow;
            let context = context.as_ref().map(|(context, space)| (*context, space.version()));
            let pending = (pending_address, in_exception, exception_is_undated, may_have_paused, next_context);
            (source, options, pc, thumb, pending, context, executed, confirmed, transaction)
        };
        state(self) == state(other) && self.return_stack == other.return_stack
    }
}
