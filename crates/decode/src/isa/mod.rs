//! Says which instructions the tracer gives an atom to, and where they go. [`Isa`] is the entry point.

mod a32;
pub mod a64;
mod aarch32;
mod instruction;
mod set;
mod t32;
#[cfg(test)]
mod tests;

pub use instruction::{Exit, Opcode, P0, P0Options, StackSwitch};
pub use set::Isa;
pub use t32::it_before;
