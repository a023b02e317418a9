//! Perf events, and the rings to which they write records and trace.

mod clock;
mod failure;
mod handle;
mod ring;
mod tail_buffer;

pub use self::clock::{Time, now};
pub use self::failure::{OpenFailure, Privilege, explain, paranoid_level};
pub use self::handle::{ConfigWords, EventConfig, PerfEvent};
pub use self::ring::{AuxConfig, Ring, enable_on_cpus, smallest_buffer};
