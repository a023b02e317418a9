//! The calls of each thread along an axis of time or of instructions, as JSON lines, for Perfetto, or as a chart.

mod axis;
mod lines;
mod perfetto;
mod svg;
mod window;

use std::ops::Range;

use etmdb_core::ThreadId;
use etmdb_decode::Gap;
use etmdb_history::{Cursor, History, Position};

use self::axis::Stamps;
pub use self::window::Window;
use super::Summary;
use super::activations::{Activation, activations};

pub struct Timeline<'a> {
    summary: &'a Summary<'a>,
    tracks: Vec<Track<'a>>,
    /// How the axis follows the timestamps. `None` if it counts instructions.
    clock: Option<axis::Clock>,
}

/// One thread's part.
struct Track<'a> {
    thread: ThreadId,
    history: &'a History,
    positions: Range<Position>,
    calls: Vec<Activation>,
    stamps: Stamps,
}

impl Track<'_> {
    /// Each by the position just after it.
    fn gaps(&self) -> impl Iterator<Item = (Position, &[Gap])> {
        self.history.gaps_between(self.positions.start - 1, self.positions.end)
    }

    fn is_cut(&self) -> bool {
        self.positions != (self.history.first()..self.history.end())
    }

    fn extent(&self) -> String {
        let shown = format!("instructions {} to {}", self.positions.start, self.positions.end - 1);
        if self.is_cut() { format!("{shown} of {} to {}", self.history.first(), self.history.end() - 1) } else { shown }
    }
}

impl<'a> Timeline<'a> {
    /// Threads that have nothing in the window are left out.
    pub fn new(summary: &'a Summary<'a>, window: Window, use_timestamps: bool) -> Self {
        let mut cursor = Cursor::default();
        let tracks = summary.threads().filter_map(|(thread, history)| {
            let positions = Some(window.of(history)).filter(|positions| !positions.is_empty())?;
            let calls = activations(&mut cursor, history, positions.clone());
            Some(Track { thread, history, calls, stamps: Stamps::new(history, positions.clone()), positions })
        });
        let tracks: Vec<_> = tracks.collect();
        let clock = use_timestamps.then(|| axis::Clock::new(&tracks)).flatten();
        Self { summary, tracks, clock }
    }

    pub fn is_empty(&self) -> bool {
        self.tracks.is_empty()
    }

    pub fn is_timed(&self) -> bool {
        self.clock.is_some()
    }

    /// A sentence for each thread that is not shown whole.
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

    /// Where these instructions lie on the axis, in thousandths of its unit.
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
