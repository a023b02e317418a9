//! From the user's options to a way of tracing that is sound on this machine: the CPUs, the tracers' options, the
//! filter and the buffer's size.

pub mod buffer;
pub mod features;
mod filter;
mod request;
mod sharing;

pub use self::buffer::let_buffers_go;
pub use self::filter::Filter;
pub use self::request::Request;
pub use self::sharing::{Sharing, Subject};
