//! The memory that AArch64 Linux's system calls write.

mod change;
pub mod flags;
pub mod number;
mod outputs;
mod syscall_log;

pub use self::change::{Change, Doubt};
pub use self::outputs::{Count, Output, is_error, output_pointers, outputs, written_ranges};
pub use self::syscall_log::{Call, Return, SyscallLog};
