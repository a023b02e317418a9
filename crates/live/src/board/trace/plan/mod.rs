//! From the user's options to a way of tracing that is sound on this machine: the CPUs, the tracers' options, the
//! filter and the buffer's size.

pub mod buffer;
pub mod features;
mod filter;
mod request;
mod sharing;

pub use self::buffer::wait_for_buffer_release;
pub use self::filter::Filter;
pub use self::request::TracePlan;
pub use self::sharing::{ProcessFacts, Sharing};
