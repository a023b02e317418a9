//! What instructions do, written once for any [`Machine`]. Nothing here knows how a machine represents its values.

pub mod a64;
mod fpu;
mod machine;
mod registers;

pub use self::machine::{Access, BulkSource, BulkWrite, LONGEST_BULK_WRITE, Machine};
pub use self::registers::{Reg, RegisterFile};
