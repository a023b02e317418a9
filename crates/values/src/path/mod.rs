//! Which instructions ran, and in what order. This comes from the histories alone, with no values.

mod branch_type;
mod ranges;
mod runs;
mod syscall_sites;
mod timeline;

pub use self::branch_type::has_no_branch_type;
pub use self::ranges::{Entered, ExecutedRange, Successor, executed_ranges, leads_to};
pub use self::runs::visit_runs;
pub use self::syscall_sites::{SyscallSites, is_svc, syscall_number_at};
pub use self::timeline::{Moment, Positions, Timeline, Turn};
