//! From instruction numbers to time.

use std::ops::Range;

use etmdb_history::Position;

use super::track::{Timestamps, Track};

/// A unit of the axis has this many steps, so that the calls within one tick keep their order.
pub const STEPS: u64 = 1000;

/// Estimates the time of any instruction from the timestamps around it.
pub struct Clock {
    /// The timestamp at which the axis starts.
    pub origin: u64,
    /// The ticks that an instruction takes, for those before a thread's first timestamp and after its last.
    pace: f64,
}

impl Clock {
    /// Returns `None` unless every thread has a timestamp, and time is seen to pass.
    pub fn new(tracks: &[Track<'_>]) -> Option<Self> {
        let intervals = tracks.iter().flat_map(|track| track.stamps.0.windows(2));
        let intervals = intervals.filter(|pair| pair[0].0 < pair[1].0 && pair[0].1 < pair[1].1);
        let mut paces: Vec<_> =
            intervals.map(|pair| (pair[1].1 - pair[0].1) as f64 / (pair[1].0 - pair[0].0) as f64).collect();
        // The median leaves out the intervals in which the thread waited.
        paces.sort_by(f64::total_cmp);
        let pace = *paces.get(paces.len() / 2)?;
        let starts = tracks.iter().map(|track| {
            let start = track.positions.start;
            let (at, time) = track.stamps.before(start).or(track.stamps.after(start))?;
            Some(time.saturating_sub((pace * (at.max(start) - start) as f64).ceil() as u64))
        });
        Some(Self { origin: starts.collect::<Option<Vec<_>>>()?.into_iter().min()?, pace })
    }

    /// Returns the time from the start of the first instruction to the end of the last, in [`STEPS`] since the origin.
    pub fn span(&self, stamps: &Timestamps, positions: &Range<Position>) -> Range<u64> {
        let start = self.estimate(stamps, positions.start, positions.start);
        start..self.estimate(stamps, positions.end - 1, positions.end).max(start)
    }

    /// Returns the time at `edge`, by the timestamps on either side of `instruction`. A wait between two instructions
    /// so belongs to neither.
    fn estimate(&self, stamps: &Timestamps, instruction: Position, edge: Position) -> u64 {
        let since_origin = |time: u64| (i128::from(time) - i128::from(self.origin)) as f64;
        let ticks = match (stamps.before(instruction), stamps.after(instruction)) {
            (Some((from, early)), Some((to, late))) => {
                since_origin(early) + (late - early) as f64 * ((edge - from) as f64 / (to - from) as f64)
            }
            (Some((from, early)), None) => since_origin(early) + self.pace * (edge - from) as f64,
            (None, Some((to, late))) => since_origin(late) - self.pace * (to - edge) as f64,
            (None, None) => 0.0,
        };
        (ticks * STEPS as f64).round() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_belongs_to_the_call_that_holds_both_its_sides() {
        let stamps =
            Timestamps([(11, 110), (21, 130), (21, 900), (31, 910)].map(|(at, time)| (Position(at), time)).into());
        let clock = Clock { origin: 100, pace: 1.0 };
        let ticks = |start, end| {
            let span = clock.span(&stamps, &(Position(start)..Position(end)));
            (span.start / STEPS, span.end / STEPS)
        };
        assert_eq!([ticks(16, 21), ticks(21, 26), ticks(16, 26)], [(20, 30), (800, 805), (20, 805)]);
        assert_eq!(ticks(1, 41), (0, 820));
    }
}
