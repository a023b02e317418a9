//! Frames, registers and memory, as each thread sees them at its place in the history.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_core::aarch64::{FP, PAUTH_CMASK, SP};
use etmdb_core::{Address, Architecture, Register, Registers, StopReason, ThreadId};
use etmdb_frames::{ARTIFICIAL_STACK, Frames};
use etmdb_history::{Cursor, FunctionIndex, Histories, History, Position};
use etmdb_values::{Location, Values};

use crate::anchoring::Anchoring;
use crate::births::{Births, births};
use crate::breakpoints::Breakpoints;
use crate::cache::Cached;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::frames::FrameBuilder;
use crate::places::Places;
use crate::symbol_files::SymbolFiles;
use crate::times::recorded;

/// What has been worked out about the frames and calls of the histories. It lasts until they start again.
#[derive(Default)]
pub(crate) struct Analysis {
    pub anchoring: Anchoring,
    functions: BTreeMap<ThreadId, FunctionIndex>,
    /// By the generation of the histories.
    births: Cached<u64, Births>,
}

/// A replayer whose histories are fully decoded, with the process at their end. [`crate::Replayer::view`] makes one.
pub struct View<'a> {
    pub(crate) cx: Context<'a>,
    pub(crate) places: &'a mut Places,
    pub(crate) breakpoints: &'a Breakpoints,
    pub(crate) analysis: &'a mut Analysis,
    pub(crate) frames: &'a mut FrameBuilder,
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

    /// Returns the client's breakpoints.
    pub fn breakpoints(&self) -> &'a Breakpoints {
        self.breakpoints
    }

    /// Returns the client's symbol files.
    pub fn symbol_files(&self) -> &SymbolFiles {
        &self.frames.symbol_files
    }

    /// Whether the client's last move was forward.
    pub fn went_forward(&self) -> bool {
        self.frames.went_forward()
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
    pub fn anchor_end(&mut self, thread: ThreadId) {
        self.analysis.anchoring.anchor_end(&mut self.cx, self.frames.symbol_files.layouts(), thread);
    }

    /// Works for a moment towards the values at the thread's place. Returns true when they are ready.
    pub fn prepare(&mut self, thread: ThreadId) -> bool {
        let histories = self.cx.histories;
        match self.past(thread) {
            Some(position) if self.has_values() => self.values().prepare(histories, thread, position),
            _ => true,
        }
    }

    /// Returns the innermost frames of a thread, unless it is in the present.
    pub fn frames(&mut self, thread: ThreadId) -> Option<&Frames> {
        self.frames_at((thread, self.past(thread)?), Address(0)..Address(0))
    }

    /// Returns the innermost frames at a place: as many as it takes to have those that are at `addresses`.
    pub fn frames_at(&mut self, place: (ThreadId, Position), addresses: Range<Address>) -> Option<&Frames> {
        self.frames.frames(&mut self.cx, &mut self.analysis.anchoring, self.breakpoints, place, addresses)
    }

    /// Returns the return addresses at a place, innermost first: at least `count`, if there are so many.
    pub fn return_addresses(&mut self, place: (ThreadId, Position), count: usize) -> Option<Vec<Address>> {
        let frames = self.frames.build(&mut self.cx, &mut self.analysis.anchoring, self.breakpoints, place, count)?;
        Some(frames.return_addresses)
    }

    /// Returns the thread's registers, unless it is in the present.
    ///
    /// The recovered values come first. The frames give the rest, and those that have to be artificial.
    pub fn registers(&mut self, thread: ThreadId) -> Option<Registers> {
        let position = self.past(thread)?;
        let (histories, has_values) = (self.cx.histories, self.has_values());
        let recovered = self.values().registers(histories, thread, position);
        let frames = self.frames(thread)?;
        if !has_values {
            return Some(frames.registers.clone());
        }
        let mut registers = Registers::default();
        for register in (0..=PAUTH_CMASK.0).map(Register) {
            let real = if frames.misleading.contains(&register) { None } else { recovered.get(register) };
            let built = frames.registers.get(register);
            let value = match register {
                SP | FP if frames.is_artificial => built.or(real),
                _ if frames.stand_ins.contains_key(&register) => built,
                _ => real.or(built),
            };
            if let Some(value) = value {
                registers.set(register, value);
            }
        }
        Some(registers)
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

    /// Returns some memory as a thread sees it, if all of it is known. No more than 64 KiB are read.
    pub fn known_bytes(&mut self, thread: ThreadId, address: Address, length: u64) -> Option<Vec<u8>> {
        let mut buffer = vec![0; length.min(1 << 16) as usize];
        match self.place_of_memory(thread) {
            Some(place) => self.memory(place, address, buffer.len()).into_iter().collect(),
            None => (self.cx.end.read_memory(address, &mut buffer) == buffer.len()).then_some(buffer),
        }
    }

    /// Returns memory at a place: the constants and the recovered values, or today's if this view shows that.
    pub fn memory(&mut self, place: (ThreadId, Position), address: Address, length: usize) -> Vec<Option<u8>> {
        let (thread, position) = place;
        let histories = self.cx.histories;
        let (seer, when) = self.places.vantage(histories, self.cx.end, place);
        let mut bytes = match self.location(place, address) {
            // The other thread's values have no place for this one's stack pointer.
            Some((location, room)) if seer == thread || matches!(location, Location::At(_)) => {
                self.values().read(histories, seer, when, location, room.min(length as u64) as usize)
            }
            _ => Vec::new(),
        };
        bytes.resize(length, None);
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

    /// Returns what an address stands for at a place, and for how many bytes that holds. It may be an artificial one.
    pub(crate) fn location(&mut self, place: (ThreadId, Position), address: Address) -> Option<(Location, u64)> {
        if !ARTIFICIAL_STACK.contains(&address) {
            return Some((Location::At(address), u64::MAX));
        }
        let frames = self.frames_at(place, address..address + 1).filter(|frames| frames.is_artificial)?;
        let Range { start: sp, end } = frames.true_to_scale;
        // A client reads whole cache lines, which may start below sp. Further down are the tables for the script.
        (sp < end && sp - (1 << 20) < address && address < end)
            .then(|| (Location::AboveSp(address - sp), end - address))
    }
}
