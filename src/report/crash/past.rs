//! The instructions and recovered values of an input, as the replayer gives them.

use std::ops::Range;

use etmdb_capture::Capture;
use etmdb_core::{Address, Registers, ThreadId, Watch};
use etmdb_decode::Exit;
use etmdb_history::{Cursor, Histories, History, Position};
use etmdb_replay::{INFERENCE_LIMIT, View, Write, WriteProgress, WriteSearch};
use etmdb_values::{Location, SearchProgress, Suspects, Watched};

use super::model::{Event, Role, Step};
use crate::report::{Place, Site};

/// An input, with the view that answers questions about its past.
pub struct Past<'a> {
    pub capture: &'a Capture,
    pub histories: &'a Histories,
    view: View<'a>,
}

impl<'a> Past<'a> {
    pub fn new(capture: &'a Capture, view: View<'a>) -> Self {
        Self { capture, histories: view.histories(), view }
    }

    pub fn view(&mut self) -> &mut View<'a> {
        &mut self.view
    }

    pub fn cursor(&mut self) -> &mut Cursor {
        self.view.cursor()
    }

    /// Returns a thread's history, unless it is empty.
    pub fn history(&self, thread: ThreadId) -> Option<&'a History> {
        self.histories.get(thread).filter(|history| history.instructions() > 0)
    }

    /// Returns what the instruction at a position did to the flow of control.
    pub fn exit_at(&mut self, history: &History, position: Position) -> Option<Exit> {
        self.cursor().runs_in(history, position..position + 1, |visit| Err(visit.run.exit)).err()
    }

    /// Returns the registers that are known at a position.
    pub fn registers(&mut self, thread: ThreadId, position: Position) -> Registers {
        while !self.view.values().prepare(self.histories, thread, position) {}
        self.view.values().registers(self.histories, thread, position)
    }

    /// Returns the bytes of memory at a position, constants included. `None` is a byte that is not known.
    pub fn read(&mut self, thread: ThreadId, position: Position, location: Location, length: usize) -> Vec<Option<u8>> {
        self.view.values().read(self.histories, thread, position, location, length)
    }

    /// Returns the C string at an address, unless some of it is not known. One that is longer is cut, and marked so.
    pub fn c_string(
        &mut self,
        (thread, position): (ThreadId, Position),
        address: Address,
        longest: usize,
    ) -> Option<String> {
        let bytes = self.read(thread, position, Location::At(address), longest);
        let bytes: Vec<u8> = bytes.into_iter().take_while(|&byte| byte != Some(0)).collect::<Option<_>>()?;
        Some(format!("{}{}", String::from_utf8_lossy(&bytes), if bytes.len() == longest { "..." } else { "" }))
    }

    /// Returns the little-endian number of `size` bytes at a location, if it is known.
    pub fn number(&mut self, (thread, position): (ThreadId, Position), location: Location, size: usize) -> Option<u64> {
        let bytes = self.read(thread, position, location, size);
        bytes.into_iter().rev().try_fold(0, |value, byte| Some(value << 8 | u64::from(byte?)))
    }

    /// Returns the writes of any thread to some memory before a place, newest first.
    pub fn writes(
        &mut self,
        place: (ThreadId, Position),
        location: Location,
        length: u64,
    ) -> impl Iterator<Item = Write> {
        let mut search =
            WriteSearch::new(&mut self.view, place, location, length).with_inference_limit(INFERENCE_LIMIT);
        std::iter::from_fn(move || {
            loop {
                match search.advance(&mut self.view) {
                    WriteProgress::Working => {}
                    WriteProgress::Found(write) => return Some(write),
                    WriteProgress::Ended(..) => return None,
                }
            }
        })
    }

    /// Whether the thread has stored to some memory among these instructions. `location` is as at their end.
    pub fn has_stored(
        &mut self,
        thread: ThreadId,
        positions: Range<Position>,
        location: Location,
        length: u64,
    ) -> bool {
        let (watched, mut suspects) = ([Watched { location, length, watch: Watch::Write }], Suspects::default());
        let mut from = positions.end;
        // An offset from sp means something else at any other position.
        while from > positions.start && (from == positions.end || matches!(location, Location::At(_))) {
            match self.view.values().search(self.histories, thread, (from, positions.start), &watched, &mut suspects) {
                SearchProgress::Hit(..) => return true,
                SearchProgress::Reached(position) => from = position,
            }
        }
        false
    }

    /// Returns the event of the instruction at a place, at the program's own line.
    pub fn event(&mut self, role: Role, place: (ThreadId, Position), certain: bool) -> Event {
        let Site { position, by, frames } = Site::of(&mut self.view, place);
        let mut frames = frames.into_iter();
        let step = Step { instruction: position, place: frames.next().unwrap_or_default() };
        Event { role, thread: place.0.0, step, by, certain, callers: frames.collect() }
    }

    /// Returns the event of a write.
    pub fn write_event(&mut self, role: Role, write: &Write) -> Event {
        let mut event = self.event(role, (write.thread, write.position), write.doubts.is_empty());
        if let Some(place) = self.place_in_gap(write) {
            event.step.place = place;
            event.by = None;
            event.callers.clear();
        }
        event
    }

    /// Returns the place of a write that ran in a gap.
    pub fn place_in_gap(&self, write: &Write) -> Option<Place> {
        Some(Place::new(self.history(write.thread)?.space_at(write.position)?, write.in_gap?))
    }
}
