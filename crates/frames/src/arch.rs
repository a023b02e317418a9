//! What differs between architectures, and where the layouts of frames come from.

use etmdb_core::{Address, Registers};
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_history::{Frame, FrameKind};
use etmdb_image::AddressSpace;

use crate::shape::Layout;

/// An architecture whose frames can be unwound and placed.
pub trait Arch: Sized {
    /// The size in bytes of a register, and of a stack slot.
    const WORD_SIZE: usize;
    /// The instruction set of all its code, if it has only one.
    const ONLY_ISA: Option<Isa>;
    /// What a function has done to its frame by one instruction.
    type State: Layout;
    /// The registers that unwinding carries from a frame to its caller.
    type UnwindRegisters: Copy;

    /// Returns whether code of this instruction set has frames of this architecture.
    fn runs(isa: Isa) -> bool;

    /// Returns whether a stack is followed beyond a return address in this instruction set.
    fn returns_to(isa: Isa) -> bool;

    /// Returns a return address as the link register holds it.
    fn link(to: Place) -> u64;

    /// Returns the registers of a thread's innermost frame, or `None` if too few are known.
    fn innermost(registers: &Registers) -> Option<Self::UnwindRegisters>;

    /// Unwinds one frame of a real stack, or returns `None` if its CFA cannot be found. `traced` is how the trace says
    /// that the frame was entered.
    fn unwind(
        inner: Self::UnwindRegisters,
        traced: Option<Frame>,
        thread: &mut Thread<'_>,
        layouts: &mut impl LayoutSource<Self>,
    ) -> Option<Unwound<Self::UnwindRegisters>>;
}

/// A supplier of the layouts of frames: the true ones, or those that an unwinder will assume.
pub trait LayoutSource<A: Arch> {
    /// Its description of a frame.
    type Layout: Layout;
    /// The pc that it gives to a signal trampoline which the trace has not shown.
    const UNKNOWN_TRAMPOLINE: Place;

    /// Returns the layout by which a frame is placed.
    fn layout(&mut self, space: &AddressSpace, site: Site) -> Self::Layout;

    /// Returns the state by which a real frame is unwound, or `None` if that is in doubt.
    fn exact_state(&mut self, space: &AddressSpace, site: Site) -> Option<A::State>;
}

/// Where in its function a frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    /// The next instruction that the frame will execute.
    pub pc: Place,
    /// How the frame came to be there.
    pub pause: Pause,
    /// The frame's own return address, which helps to find the start of a function that has no symbol.
    pub caller: Option<Place>,
}

/// How a frame came to be at its pc.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pause {
    /// The frame is the one that is running.
    Innermost,
    /// A signal or an exception interrupted it.
    Interrupted,
    /// It made a call, which will return to the pc.
    InCall,
    /// It is a signal trampoline, to which a handler will return.
    InHandler,
}

impl Pause {
    /// Returns whether the frame's pc is a return address.
    pub fn awaits_return(self) -> bool {
        matches!(self, Self::InCall | Self::InHandler)
    }
}

/// The real registers and memory of a thread that is being unwound.
pub struct Thread<'a> {
    /// The registers of its innermost frame.
    pub registers: &'a Registers,
    /// Reads a word of [`Arch::WORD_SIZE`] bytes.
    pub read_word: &'a mut dyn FnMut(Address) -> Option<u64>,
    /// The code of its process.
    pub space: &'a AddressSpace,
}

/// The result of unwinding one frame.
pub struct Unwound<R> {
    /// The frame's CFA.
    pub cfa: Address,
    /// The frame outside it, or `None` if there is none that can be trusted.
    pub caller: Option<Caller<R>>,
}

/// The frame outside one that has been unwound.
pub struct Caller<R> {
    /// How the inner frame was entered.
    pub kind: FrameKind,
    /// The instruction set of the address in `kind`.
    pub isa: Isa,
    /// The outer frame's registers.
    pub registers: R,
    /// Whether the pc is taken from the trace, because the real return address is another or is not known.
    pub is_by_trace: bool,
}
