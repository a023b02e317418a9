//! The ways of laying out the perf events of a process. [`open`] chooses one, and each is a [`TraceMode`].
//!
//! | Mode | Events | Rings | Keeps |
//! |---|---|---|---|
//! | `PerThread` | one, which follows the only thread | one | that thread |
//! | `PerThreadPerCpu` | one for each thread and CPU | one for each CPU | the process's threads |
//! | `PerCpu` | one for each CPU | one for each CPU | every process |
//! | `PerCpuExcerpt` | one for each CPU | one with room for each ETR | the process's threads |

mod choice;
mod foreign_processes;
mod guest_watch;
mod mode;
mod per_cpu;
mod per_cpu_excerpt;
mod per_thread;
mod per_thread_per_cpu;
mod sideband;

pub use self::choice::open;
pub use self::mode::TraceMode;
