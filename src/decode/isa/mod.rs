//! Which instructions the tracer gives an atom to, and where they go.

pub mod a64;

use super::Exit;
use crate::image::Address;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    A64,
    A32,
    T32,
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
}

/// A P0 instruction: one that has an atom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct P0 {
    pub exit: Exit,
    /// `None` if the trace must supply it.
    pub target: Option<Address>,
    /// Whether a not-taken atom makes sense.
    pub conditional: bool,
}
