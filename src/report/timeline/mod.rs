//! The calls of each thread along an axis of time or of instructions, as JSON lines, for Perfetto, or as a chart.

mod axis;
mod json;
mod perfetto;
mod svg;
mod track;
mod window;

use std::ops::Range;

use etmdb_history::Position;
use etmdb_replay::View;
use etmdb_values::WantedEvents;

use self::track::{Timestamps, Track};
pub use self::window::Window;
use super::Summary;
use super::activations::activations;

/// The calls and gaps of each thread within a window, placed on one axis.
pub struct Timeline<'a> {
    summary: &'a Summary<'a>,
    tracks: Vec<Track<'a>>,
    /// How the axis follows the timestamps. `None` if it counts instructions.
    clock: Option<axis::Clock>,
}

impl<'a> Timeline<'a> {
    /// Makes the timeline of a window. Threads that have nothing in it are left out.
    pub fn new(summary: &'a Summary<'a>, view: &mut View<'_>, window: Window, use_timestamps: bool) -> Self {
        let tracks = summary.threads().filter_map(|(thread, history)| {
            let positions = window.of(history);
            if positions.is_empty() {
                return None;
            }
            let calls = activations(view.cursor(), history, positions.clone());
            let events = view.kernel_events(thread, positions.clone(), WantedEvents::ALL);
            Some(Track {
                thread,
                history,
                calls,
                events,
                stamps: Timestamps::new(history, positions.clone()),
                positions,
            })
        });
        let tracks: Vec<_> = tracks.collect();
        let clock = if use_timestamps { axis::Clock::new(&tracks) } else { None };
        Self { summary, tracks, clock }
    }

    pub fn is_empty(&self) -> bool {
        self.tracks.is_empty()
    }

    /// Returns whether the axis shows time, rather than instruction numbers.
    pub fn is_timed(&self) -> bool {
        self.clock.is_some()
    }

    /// Returns a sentence for each thread that is not shown whole.
    pub fn cuts(&self) -> impl Iterator<Item = String> {
        self.summary.threads().filter_map(|(thread, _)| {
            let shown = match self.tracks.iter().find(|track| track.thread == thread) {
                Some(track) => track.is_cut().then(|| track.extent())?,
                None => "nothing".into(),
            };
            Some(format!(
                "Of thread {}, showing {shown}. Change that with --window.",
                self.summary.thread_label(thread)
            ))
        })
    }

    /// Returns where these instructions lie on the axis, in thousandths of its unit.
    fn span(&self, track: &Track<'_>, positions: &Range<Position>) -> Range<u64> {
        match &self.clock {
            Some(clock) => clock.span(&track.stamps, positions),
            None => positions.start.0.saturating_mul(axis::STEPS)..positions.end.0.saturating_mul(axis::STEPS),
        }
    }

    fn axis_label(&self) -> String {
        match &self.clock {
            Some(clock) => format!("timestamp ticks since {}, estimated between timestamps", clock.origin),
            None => "instruction numbers, for each thread by itself".into(),
        }
    }
}
