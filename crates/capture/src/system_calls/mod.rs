//! The memory that AArch64 Linux's system calls write.
//!
//! A recorder tells a [`CallTracker`] of each call, and gets its [`Change`]s. [`outputs`] is the table behind that.

mod buffers;
mod call;
mod change;
mod comparison;
pub mod flags;
mod memory;
mod memory_map;
mod needs;
pub mod number;
mod output;
mod outputs;
mod requests;
mod sites;
mod threads;
mod tracker;

pub use self::call::Call;
pub use self::change::{Change, Doubt};
pub use self::memory::ProcessMemory;
pub use self::memory_map::{Backing, FileContents};
pub use self::needs::Needs;
pub use self::output::{Count, Output, is_error};
pub use self::outputs::outputs;
pub use self::requests::is_futex_wait;
pub use self::sites::{is_svc, svc_sites, syscall_number_at};
pub use self::tracker::{CallTracker, Kernel};
