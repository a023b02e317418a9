//! Arm's floating-point arithmetic, on the bits of half, single and double precision numbers.
//!
//! The host does the usual cases. The rest are worked out in quadruple precision, and then rounded once.

mod arithmetic;
mod compare;
mod convert;
mod estimate;
mod mixed;
mod unit;

pub use self::convert::{FixedPoint, Rounding};
pub use self::estimate::{reciprocal_estimate, reciprocal_root_estimate};
pub use self::unit::{ALTERNATE_BEHAVIOUR, FLUSH_HALF, Fpu};
