//! Relates the tracers' timestamps to the clock of the kernel's records. Nothing states the rate of the former.

use std::ops::Range;
use std::time::Duration;

use crate::board::trace::event::Time;

/// The kernel may slew its clock, by far less than this share.
const MARGIN: f64 = 0.01;

/// A timestamp that a tracer wrote at some time within `during`.
pub struct ClockReading {
    pub stamp: u64,
    pub during: Range<Time>,
}

/// A bound on the rate of the tracers' timestamps.
pub struct TimestampClock {
    /// The timestamps rise by at least this much in a nanosecond.
    least_rate: f64,
}

impl TimestampClock {
    /// Measures the rate between two readings. Returns `None` if the timestamps do not rise.
    pub fn between(first: &ClockReading, second: &ClockReading) -> Option<Self> {
        let ticks = second.stamp.checked_sub(first.stamp).filter(|&ticks| ticks > 0)?;
        let longest = second.during.end.checked_sub(first.during.start)?;
        Some(Self { least_rate: ticks as f64 / longest as f64 * (1.0 - MARGIN) })
    }

    /// Returns a timestamp that is no earlier than the true one at `time`, which came before the reading `later`.
    pub fn latest_stamp(&self, time: Time, later: &ClockReading) -> u64 {
        let ticks = later.during.start.saturating_sub(time) as f64 * self.least_rate;
        // A timestamp of zero would say that there is no clock.
        later.stamp.saturating_sub(ticks as u64).max(1)
    }

    /// Returns the longest that so many ticks can take.
    pub fn duration(&self, ticks: u64) -> Duration {
        Duration::from_nanos((ticks as f64 / self.least_rate) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_is_never_put_earlier_than_it_was_wherever_in_their_windows_the_readings_fell() {
        let true_stamp = |time: Time| 5_000 + time / 16;
        for delays in [[0, 0, 0], [0, 900, 0], [900, 0, 900], [0, 900, 900]] {
            let read = |start: Time, delay: Time| ClockReading {
                stamp: true_stamp(start + delay),
                during: start..start + 900,
            };
            let clock = TimestampClock::between(&read(0, delays[0]), &read(100_000, delays[1])).unwrap();
            let (time, later) = (9_000_000, read(10_000_000, delays[2]));
            let bound = clock.latest_stamp(time, &later);
            assert!((true_stamp(time)..true_stamp(time + 30_000)).contains(&bound), "{delays:?}: {bound}");
        }
    }

    #[test]
    fn a_counter_that_is_off_is_no_clock() {
        assert!(
            TimestampClock::between(&ClockReading { stamp: 0, during: 0..1 }, &ClockReading { stamp: 0, during: 5..6 })
                .is_none()
        );
    }
}
