//! The clock by which the kernel dates the records.

use std::time::Duration;

use nix::time::ClockId;

/// Nanoseconds of the records' clock.
pub type Time = u64;

/// Returns the present time by the records' clock.
pub fn now() -> Time {
    let time = ClockId::CLOCK_MONOTONIC.now();
    time.map_or(Time::MAX, |time| Duration::from(time).as_nanos() as Time)
}
