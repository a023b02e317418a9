//! Decides when to take the trace of a running process, before its buffer wraps.
//!
//! A sink says nothing as it fills. It is emptied into the buffer whenever its thread leaves the CPU, so that much is
//! known. For the rest there is only the time, and the highest rate that the tracers have had.

use std::time::{Duration, Instant};

/// A buffer is drained when it is thought to be this far from empty. The rest is for a burst, and for our own delay.
const SHARE: u64 = 4;
/// The lowest rate of trace that is reckoned with, in bytes a second.
const LOWEST_RATE: f64 = 10e6;
/// The shortest time between two pauses. The fastest tracers take about this long to fill the default buffer.
const SHORTEST: Duration = Duration::from_millis(2);
/// The longest. Where whole CPUs are traced, other processes fill the buffer while ours is idle.
const LONGEST: Duration = Duration::from_secs(2);

/// The times at which one trace is drained.
pub struct DrainSchedule {
    /// When the buffer was last empty.
    start: Instant,
    /// When a thread was first seen to run since then.
    busy_since: Option<Instant>,
    /// The highest rate so far, in bytes a second.
    peak_rate: f64,
    /// How long a thread may run with no stop. This doubles each time that it has proved safe.
    longest_run: Duration,
    /// Whether a thread has run for that long.
    had_long_run: bool,
    /// How long the process may be busy. This doubles at each drain, from when the rate so far ceased to hold.
    longest_period: Duration,
}

impl Default for DrainSchedule {
    fn default() -> Self {
        Self {
            start: Instant::now(),
            busy_since: None,
            peak_rate: LOWEST_RATE,
            longest_run: SHORTEST,
            had_long_run: false,
            longest_period: LONGEST,
        }
    }
}

/// How full a buffer is known to be, in bytes.
#[derive(Clone, Copy)]
pub struct Fill {
    pub used: u64,
    pub size: u64,
}

impl DrainSchedule {
    /// Notes that the process is being set going, with an empty buffer.
    pub fn begin(&mut self) {
        self.start = Instant::now();
        self.busy_since = None;
        self.had_long_run = false;
    }

    /// Notes that the rate may now be far higher, as when several CPUs begin to share a buffer and to write timestamps.
    pub fn relearn_rate(&mut self) {
        self.longest_period = SHORTEST;
    }

    /// Returns how long the process may go on. It `is_busy` if a thread has run since the last call, and
    /// `unbroken_run` is for how long one has now been running with no stop.
    pub fn time_left(&mut self, fill: Fill, is_busy: bool, unbroken_run: Option<Duration>) -> Duration {
        if fill.used >= fill.size / SHARE {
            return Duration::ZERO;
        } else if is_busy {
            self.busy_since.get_or_insert_with(|| Instant::now() - unbroken_run.unwrap_or_default());
        }
        let Some(busy_since) = self.busy_since else { return LONGEST.saturating_sub(self.start.elapsed()) };
        let safe =
            Duration::from_secs_f64((fill.size / SHARE) as f64 / self.peak_rate).clamp(SHORTEST, self.longest_period);
        let left_of_run = unbroken_run.map_or(LONGEST, |time| self.longest_run.saturating_sub(time));
        self.had_long_run |= left_of_run.is_zero();
        safe.saturating_sub(busy_since.elapsed()).min(left_of_run)
    }

    /// Notes that the process has made this many bytes of trace, up to a standstill at the time `ended`.
    pub fn end(&mut self, bytes: u64, ended: Instant) {
        let time = ended.saturating_duration_since(self.busy_since.unwrap_or(self.start)).max(SHORTEST);
        self.peak_rate = self.peak_rate.max(bytes as f64 / time.as_secs_f64());
        self.longest_period = (2 * self.longest_period).min(LONGEST);
        if self.had_long_run {
            self.longest_run = (2 * self.longest_run).min(LONGEST);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EMPTY: Fill = Fill { used: 0, size: 4 << 20 };

    #[test]
    fn a_first_run_is_cut_short_and_later_ones_go_by_the_rate_that_it_showed() {
        let mut schedule = DrainSchedule::default();
        assert_eq!(schedule.time_left(EMPTY, true, Some(SHORTEST)), Duration::ZERO);
        // That is 256 KiB in 2 ms, so a quarter of the buffer lasts for 8.
        schedule.end(256 << 10, schedule.busy_since.unwrap() + SHORTEST);
        schedule.longest_run = LONGEST;
        schedule.begin();
        assert!(schedule.time_left(EMPTY, true, Some(Duration::ZERO)) <= Duration::from_millis(8));
    }

    #[test]
    fn a_rate_that_no_longer_holds_is_learnt_again_in_short_runs() {
        let mut schedule = DrainSchedule::default();
        schedule.relearn_rate();
        assert!(schedule.time_left(EMPTY, true, None) <= SHORTEST);
        schedule.end(0, Instant::now());
        schedule.begin();
        assert!(schedule.time_left(EMPTY, true, None) <= 2 * SHORTEST);
    }

    #[test]
    fn a_buffer_that_context_switches_have_filled_is_due_at_once() {
        let fill = Fill { used: EMPTY.size / SHARE, ..EMPTY };
        assert_eq!(DrainSchedule::default().time_left(fill, false, None), Duration::ZERO);
    }
}
