//! Where and why a value became unknown.

use etmdb_capture::system_calls::Doubt;

use super::bounds::Bounds;
use crate::algebra::{KnownBits, Op, Word};
use crate::path::Moment;

/// Why a value is not known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The recorder cannot vouch for the memory that it came from.
    Memory(Doubt),
    /// The snapshot at the start of its epoch lacks it.
    NotInSnapshot,
    /// An instruction gave it that is not modelled, or that depends on hidden state such as a key.
    Instruction,
    /// It was read from a system register that changes by itself, such as a timer.
    SystemRegister,
    /// The trace does not show whether a store-exclusive succeeded.
    Exclusive,
    /// A store whose address is not known may have overwritten it.
    StoreToUnknownAddress,
    /// A system call that has not returned yet may be writing it.
    CallInProgress,
    /// The log lacks a system call.
    CallNotLogged,
    /// Its epoch wrote more memory than a replay keeps.
    TooMuchWritten,
    /// The next snapshot shows that something wrote it which the trace and the log do not show.
    UnseenWrite,
    /// The replay of its epoch disagrees with the trace, the log or the next snapshot.
    Divergence,
    /// Trace was lost, and the replay could not be taken through the gap and on to the next snapshot.
    LostTrace,
    /// It lies between two gaps in code that repeats itself, so nothing says how much was lost on each side.
    Unplaced,
    /// It depends on which way a branch went in a gap, which nothing shows.
    UntracedBranch,
    /// It comes from memory that two threads accessed, in an order that nothing shows.
    Race,
    /// The memory is stored to by another thread, at a time that may be before this place or after.
    ConcurrentStore,
    /// It depends on the order in which threads took a lock or changed an atomic word, and several fit the trace.
    AmbiguousOrder,
    /// No order of the threads was found that fits the trace, or there were too many to follow.
    NoOrder,
}

/// The instruction at which a value became unknown, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loss {
    pub moment: Moment,
    pub cause: Cause,
}

impl Loss {
    /// What stands beside a value that is known. It is never read.
    pub const NONE: Self = Self { moment: Moment(0), cause: Cause::NotInSnapshot };
}

/// A number that may be partly unknown, with the reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partial {
    pub bits: KnownBits,
    /// Its bounds, which may be narrower than its bits say.
    pub bounds: Bounds,
    /// The loss of its unknown bits, if it has any.
    pub loss: Loss,
}

impl Partial {
    pub fn new(bits: KnownBits, loss: Loss) -> Self {
        Self { bits, bounds: Bounds::of(bits), loss: if bits.exact().is_some() { Loss::NONE } else { loss } }
    }

    pub fn lost(loss: Loss) -> Self {
        Self::new(KnownBits::UNKNOWN, loss)
    }

    /// Returns the number with the knowledge that it is within these bounds too, if there are any.
    pub fn within(self, bounds: Option<Bounds>) -> Self {
        Self { bounds: bounds.and_then(|bounds| bounds.and(self.bounds)).unwrap_or(self.bounds), ..self }
    }
}

impl Word for Partial {
    const ZERO: Self = Self { bits: KnownBits::exactly(0), bounds: Bounds::exactly(0), loss: Loss::NONE };

    fn of(constant: u64) -> Self {
        Self { bits: KnownBits::exactly(constant), bounds: Bounds::exactly(constant), loss: Loss::NONE }
    }

    fn plus(self, constant: u64) -> Self {
        let bounds = Bounds::of_result(Op::Add, [self.bounds, Bounds::exactly(constant), Bounds::ANY]);
        Self::new(self.bits.plus(KnownBits::exactly(constant)), self.loss).within(bounds)
    }

    fn constant(self) -> Option<u64> {
        self.bits.exact()
    }
}
