//! CoreSight trace of a process, through the kernel's `cs_etm` PMU.
//!
//! [`CoreSightTrace`] is the entry point. Each part below uses only those before it:
//!
//! - `guests` finds KVM guests, whose code the trace does not tell from the host's.
//! - `event` opens perf events and maps their rings, and `records` parses what the kernel writes there.
//! - `discovery` finds the tracers and the sinks, and the sink that each CPU reaches.
//! - `tracker` accounts for every time slice: it has its trace in an AUX area, or it is a loss.
//! - `plan` turns the user's options into a [`TracePlan`] that is sound on this machine.
//! - `traced_code` adds the kernel's code and the filter to the process's code.
//! - `modes` has the four ways of laying out a process's events, behind one trait.
//!
//! The drivers can lose trace without saying so. So trace counts as whole only where the records or its own bytes
//! prove that, and all else is marked as a loss.

mod affinity;
mod affinity_guard;
mod discovery;
mod error;
mod event;
mod guests;
mod modes;
mod plan;
mod recording;
mod records;
mod traced_code;
mod tracker;

pub use self::affinity::{SavedAffinity, affinity, set_affinity};
pub use self::affinity_guard::AffinityGuard;
pub use self::discovery::{Pmu, Survey};
pub use self::error::{FilterProblem, Limitation, TraceError};
pub use self::event::paranoid_level;
pub use self::guests::is_virtual_cpu;
pub use self::plan::{ProcessFacts, TracePlan, wait_for_buffer_release};
pub use self::recording::CoreSightTrace;
pub use self::tracker::end_marker;
