//! Which instructions ran, and in what order. This comes from the histories alone, with no values.

mod branch_type;
mod invocations;
mod ranges;
mod runs;
mod syscall_sites;
mod timeline;

pub use self::branch_type::has_no_branch_type;
pub use self::invocations::{Invocation, Spied, find_invocations};
pub use self::ranges::{
    Entered, ExecutedRange, Successor, enters_handler, executed_ranges, is_system_call, leads_to, may_hide_instructions,
};
pub use self::runs::visit_runs;
pub use self::syscall_sites::SyscallSites;
pub use self::timeline::{Moment, Positions, Timeline, Turn};
