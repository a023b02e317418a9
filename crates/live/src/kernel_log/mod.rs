//! Logs what the kernel does for an AArch64 program: its system calls, and the start of its signal handlers.
//!
//! The emulator and a board both give their `events` to a [`KernelLog`]. It reads the calls' outputs from
//! `call_memory`, watches the `mapped_files`, and collects the memory that is `unstable`. On a board it starts from what
//! `/proc` shows of a `running` process, and notes the `clocks`.

mod call_memory;
mod clocks;
mod events;
mod file_copies;
mod log;
mod mapped_files;
mod running;
mod unstable;

pub use self::clocks::{ClockWords, read_clocks};
pub use self::events::{CallEntry, CallReturn};
pub use self::log::KernelLog;
pub use self::running::ThreadFacts;
