//! A process on this machine, controlled by ptrace and traced by CoreSight.
//!
//! [`Board`] sends each `request` to the `ptracer`, which is this thread or a `guardian` process. There a `tracee`
//! carries it out on its `task`s and `memory`, with a `waiter` for what the kernel reports of them and `relatives` for
//! the processes that forks leave stopped. The `collector` observes the run, and gathers what `trace` yields.
//!
//! For past values, each task follows its `calls` and mends its `waits`. The `epochs` log those, and say when to `pause`
//! for a snapshot, or to `drain` the trace before it wraps.
//!
//! ptrace and a sink both belong to the thread that first asked for them, so a [`Board`] must stay on one thread.

mod calls;
mod collector;
mod debug_registers;
mod drain;
mod epochs;
mod error;
mod execution_state;
mod files;
mod fork;
mod guardian;
mod memory;
mod next_pc;
mod observer;
mod pause;
mod perf;
mod process;
mod ptracer;
mod registers;
mod relatives;
mod request;
mod soft_step;
mod start;
mod start_error;
mod status;
mod stop_choice;
mod sys;
mod system_registers;
mod task;
mod trace;
mod tracee;
mod traps;
mod waiter;
mod waits;
mod wakeup;

pub use self::error::BoardError;
pub use self::guardian::{GUARDIAN_NAME, guard};
pub use self::process::Board;
pub use self::start_error::{BoardStartError, Obstacle};
pub use self::trace::{FilterProblem, Limitation, Survey, TraceError, affinity, paranoid_level, set_affinity};
