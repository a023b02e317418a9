//! Frames, registers and memory, as each thread sees them at its place in the history.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_capture::system_calls::Change;
use etmdb_core::{Address, Architecture, Registers, StopReason, ThreadId};
use etmdb_frames::placing::AnyLayouts;
use etmdb_frames::{Anchors, CallFrames, TrueLayouts};
use etmdb_history::{Cursor, FunctionIndex, Histories, History, Position};
use etmdb_values::{KernelEvent, Location, Order, Values, WantedEvents};

use crate::anchoring::Anchoring;
use crate::births::{Births, births};
use crate::breakpoints::Breakpoints;
use crate::cache::Cached;
use crate::context::{Context, Recovered};
use crate::error::{Error, Result};
use crate::places::Places;
use crate::times::recorded;

/// What has been worked out about the frames and calls of the histories. It lasts until they start again.
#[derive(Default)]
pub(crate) struct Analysis {
    pub anchoring: Anchoring,
    functions: BTreeMap<ThreadId, FunctionIndex>,
    /// Where each thread was made, keyed by the generation of the histories.
    births: Cached<u64, Births>,
}

/// A replayer whose histories are fully decoded, with the process at their end. [`crate::Replayer::view`] makes one.
pub struct View<'a> {
    pub(crate) cx: Context<'a>,
    pub(crate) places: &'a mut Places,
    pub(crate) breakpoints: &'a Breakpoints,
    pub(crate) analysis: &'a mut Analysis,
    pub(crate) shows_present_memory: bool,
}

impl<'a> View<'a> {
    /// Returns a view in which data is read from the end state if `wanted`, though it may not be that of the past.
    pub fn with_present_memory(self, wanted: bool) -> Self {
        Self { shows_present_memory: wanted, ..self }
    }

    /// Returns the architecture of the process.
    pub fn architecture(&self) -> Architecture {
        self.cx.end.architecture()
    }

    /// Whether registers and memory are recovered for this architecture, and not frames alone.
    pub fn has_values(&self) -> bool {
        !self.cx.is_aarch32()
    }

    /// Returns the histories of all the threads.
    pub fn histories(&self) -> &'a Histories {
        self.cx.histories
    }

    /// Returns a number that changes whenever the histories do, for the keys of caches.
    pub fn generation(&self) -> u64 {
        self.cx.generation
    }

    /// Returns the thread's history, and fails if that is empty.
    pub fn history(&self, thread: ThreadId) -> Result<&'a History> {
        recorded(self.cx.histories, thread).ok_or(Error::NoTrace)
    }

    /// Returns the cursor with which to read the histories.
    pub fn cursor(&mut self) -> &mut Cursor {
        self.cx.cursor
    }

    /// Returns the numbering of the thread's stays in functions, with the cursor that it needs.
    pub fn functions(&mut self, thread: ThreadId) -> (&mut FunctionIndex, &mut Cursor) {
        (self.analysis.functions.entry(thread).or_default(), self.cx.cursor)
    }

    /// Returns the engine that recovers values, which can be asked about any position.
    pub fn values(&mut self) -> &mut Values {
        self.cx.values()
    }

    /// Returns the order of the threads' instructions.
    pub fn order(&mut self) -> Order<'a> {
        let histories = self.cx.histories;
        self.values().order(histories)
    }

    /// Returns the wanted system calls and signals at some positions of a thread, in order.
    pub fn kernel_events(
        &mut self,
        thread: ThreadId,
        positions: Range<Position>,
        wanted: WantedEvents<'_>,
    ) -> Vec<KernelEvent> {
        let histories = self.cx.histories;
        let Recovered { values, kernel, .. } = self.cx.recovered();
        kernel.events(values, histories, (thread, positions), wanted)
    }

    /// Makes the next move a new one, which does not go on from a step.
    pub fn begin_command(&mut self) {
        self.places.forget_step();
    }

    /// Returns the client's breakpoints.
    pub fn breakpoints(&self) -> &'a Breakpoints {
        self.breakpoints
    }

    /// Returns where all the threads stand.
    pub fn places(&self) -> &Places {
        self.places
    }

    /// Returns where the thread is in its history, which may be at the end.
    pub fn position(&self, thread: ThreadId) -> Position {
        self.places.position(self.cx.histories, thread)
    }

    /// Returns where the thread is in its history, unless the end state speaks for it.
    pub fn past(&self, thread: ThreadId) -> Option<Position> {
        self.places.past(self.cx.histories, self.cx.end, thread)
    }

    /// Puts one thread at a position of its history.
    pub fn move_to(&mut self, thread: ThreadId, position: Position) {
        self.places.move_to(self.cx.histories, thread, position);
    }

    /// Returns the address of the thread's next instruction, by its history.
    pub fn pc(&mut self, thread: ThreadId) -> Option<Address> {
        let position = self.position(thread);
        self.cx.cursor.pc(self.cx.histories.get(thread)?, position)
    }

    /// Returns why a thread would stop where it is, if it is in the past and on a breakpoint.
    pub fn breakpoint_hit(&mut self, thread: ThreadId) -> Option<StopReason> {
        if !self.places.in_past().contains_key(&thread) {
            return None;
        }
        self.breakpoints.hit_at(self.pc(thread)?)
    }

    /// Whether a thread waits at its first instruction for a `clone` that its parent has yet to make.
    pub fn is_unborn(&mut self, thread: ThreadId) -> bool {
        let histories = self.cx.histories;
        let first = histories.get(thread).map(History::first);
        if first.is_none() || self.places.in_past().get(&thread).copied() != first {
            return false;
        }
        let births = self.analysis.births.get_or_insert_with(self.cx.generation, || births(self.cx.cursor, histories));
        births.get(&thread).copied().is_some_and(|(parent, call)| self.position(parent) <= call)
    }

    /// Looks at the thread's real stack now. Call it before a register is changed, which is the last chance to see the
    /// stack as the program left it.
    pub fn anchor_end(&mut self, layouts: &mut impl AnyLayouts, thread: ThreadId) {
        self.analysis.anchoring.anchor_end(&mut self.cx, layouts, thread);
    }

    /// Tries to find real addresses for the frames at a place in AArch64 code, where the `known` registers have been
    /// recovered. Returns false if no frame can have moved.
    pub fn anchor_in_past(
        &mut self,
        layouts: &mut impl AnyLayouts,
        place: (ThreadId, Position),
        known: &Registers,
    ) -> bool {
        self.analysis.anchoring.anchor_in_past(&mut self.cx, layouts, place, known).is_some()
    }

    /// Returns what is known of where the thread's frames are, with the cursor that it takes to build them.
    pub fn anchors(&mut self, thread: ThreadId) -> (&mut Anchors, &mut Cursor) {
        (self.analysis.anchoring.of(thread), self.cx.cursor)
    }

    /// Works for a moment towards the values at the thread's place. Returns true when they are ready.
    pub fn prepare(&mut self, thread: ThreadId) -> bool {
        let histories = self.cx.histories;
        match self.past(thread) {
            Some(position) if self.has_values() => self.values().prepare(histories, thread, position),
            _ => true,
        }
    }

    /// Returns at least the `reach` innermost frames at a place, or `None` if the pc there is not known.
    pub fn call_frames(
        &mut self,
        layouts: &mut TrueLayouts,
        place: (ThreadId, Position),
        reach: usize,
    ) -> Option<CallFrames> {
        let (thread, position) = place;
        let (history, architecture) = (self.cx.histories.get(thread)?, self.architecture());
        self.anchor_end(layouts, thread);
        let (anchors, cursor) = self.anchors(thread);
        let frames = CallFrames::at(cursor, (history, position), anchors, layouts, architecture, reach)?;
        if frames.stack_pointer().is_some() || !self.has_values() {
            return Some(frames);
        }
        let known = self.recovered_registers(place);
        self.anchor_in_past(layouts, place, &known);
        let (anchors, cursor) = self.anchors(thread);
        CallFrames::at(cursor, (history, position), anchors, layouts, architecture, reach)
    }

    /// Returns the registers whose values at a place have been recovered.
    pub fn recovered_registers(&mut self, (thread, position): (ThreadId, Position)) -> Registers {
        let histories = self.cx.histories;
        self.values().registers(histories, thread, position)
    }

    /// Returns the thread's pointer authentication masks for data and for code.
    pub fn signature_masks(&mut self, thread: ThreadId) -> [Option<u128>; 2] {
        self.cx.end.signature_masks(thread)
    }

    /// Whether a thread with no history may have had other registers, at the time of the others, than it has now.
    pub fn may_have_run_unseen(&self, thread: ThreadId) -> bool {
        let is_whole = |history: &History| {
            history.lost_before().is_empty() && history.lost_after().is_empty() && history.first() == Position::FIRST
        };
        self.places.time_of_idle(self.cx.histories, thread).is_some()
            && !self.cx.histories.get(thread).is_some_and(is_whole)
    }

    /// Returns the place in the past whose memory a thread shows, or `None` if it shows that of the end state.
    pub fn place_of_memory(&self, thread: ThreadId) -> Option<(ThreadId, Position)> {
        match self.past(thread) {
            Some(position) => Some((thread, position)),
            None => self.places.time_of_idle(self.cx.histories, thread),
        }
    }

    /// Returns the place whose memory a thread at a place shows. That is another's, if this one has been waiting.
    pub fn vantage(&self, place: (ThreadId, Position)) -> (ThreadId, Position) {
        self.places.vantage(self.cx.histories, self.cx.end, place)
    }

    /// Returns memory at a place: the constants and the recovered values, or today's if this view shows that.
    ///
    /// `location` is what `address` stands for, and for how many bytes. Without one, no values are recovered.
    pub fn read(
        &mut self,
        place: (ThreadId, Position),
        address: Address,
        location: Option<(Location, u64)>,
        length: usize,
    ) -> Vec<Option<u8>> {
        let (thread, position) = place;
        let histories = self.cx.histories;
        let (vantage_thread, vantage_position) = self.vantage(place);
        let mut bytes = match location {
            // The other thread's values have no place for this one's stack pointer.
            Some((location, room)) if vantage_thread == thread || matches!(location, Location::At(_)) => {
                let length = room.min(length as u64) as usize;
                self.values().read(histories, vantage_thread, vantage_position, location, length)
            }
            _ => Vec::new(),
        };
        bytes.resize(length, None);
        // At a signal, the frame for its handler has yet to be written.
        let frame = self.places.pending_signal(thread).into_iter().flat_map(|delivery| &delivery.changes);
        for range in frame.flat_map(Change::ranges) {
            for (_, byte) in (address.0..=u64::MAX).zip(&mut bytes).filter(|(at, _)| range.contains(at)) {
                *byte = None;
            }
        }
        let Some(history) = histories.get(thread) else { return bytes };
        let is_code = history.space_at(position).is_some_and(|space| space.mapping(address).is_some());
        // Whatever else has become of generated code, the next instruction is the one that ran.
        if is_code
            && bytes.contains(&None)
            && let Some(next) = self.cx.cursor.instruction(history, position)
        {
            let size = next.isa.next(&next.space, next.address) - next.address;
            for (offset, &byte) in (0..size).zip(next.space.bytes_at(next.address)) {
                if let Some(out) = bytes.get_mut((next.address + offset - address) as usize) {
                    *out = out.or(Some(byte));
                }
            }
        }
        if self.shows_present_memory && !is_code {
            let mut present = vec![0; length];
            let known = self.cx.end.read_memory(address, &mut present);
            for (out, &byte) in bytes.iter_mut().zip(&present[..known]) {
                *out = Some(byte);
            }
        }
        bytes
    }
}
