//! What DWARF says of a function: its parameters, its variables, its result, and what is inlined into it.
//!
//! [`AddressSpace`](crate::AddressSpace) looks these up, with `subprogram`, `locals`, `result_place` and `scopes`.

mod entry;
mod language;
mod locals;
mod location;
mod parameters;
mod result;
mod scalar;
mod scope;

pub(crate) use language::lacks_references;
pub use locals::Local;
pub use location::Machine;
pub use parameters::{Parameter, Subprogram};
pub use result::ResultPlace;
pub use scalar::Scalar;
pub use scope::Scope;
