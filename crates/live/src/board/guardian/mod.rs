//! A small process that is the tracer of an attached process, so that the process outlives a SIGKILL of etmdb.
//!
//! When a tracer dies, the kernel lets its threads run at once, and the first to meet a breakpoint kills them all. No
//! bystander could be sure to take the breakpoints out in time. So the guardian makes every ptrace call in etmdb's
//! place. If etmdb goes, a thread that traps just waits, and the guardian detaches in the ordinary way.

mod channel;
mod client;
mod name;
mod service;

pub use self::channel::{Channel, ToGuardian};
pub use self::client::Guardian;
pub use self::name::GUARDIAN_NAME;
pub use self::service::guard;
