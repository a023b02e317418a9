//! Builds the frames of a thread that is in its history, to suit one client's unwinder.

use std::ops::Range;

use etmdb_core::aarch64::{FP, PAUTH_CMASK, PAUTH_DMASK};
use etmdb_core::{Address, ThreadId};
use etmdb_history::{Direction, Position};
use etmdb_replay::{AddressMap, View};
use etmdb_values::Location;

use super::aarch64::ARTIFICIAL_STACK;
use super::frames::Frames;
use super::interrupts::HandlerAsCall;
use super::longjmp::add_jump_buffer;
use super::request::{UnwindRequest, UnwinderStyle};
use super::symbol_files::SymbolFiles;

/// How many of the innermost frames are built, unless more are asked for.
const REACH: usize = 64;

/// What the cached frames were built for.
#[derive(PartialEq)]
struct Key {
    place: (ThreadId, Position),
    style: UnwinderStyle,
    histories: u64,
    symbol_files: u64,
    /// Frames depend on the direction and the breakpoints of the last move. They must outlast those breakpoints, which
    /// a client may remove at a stop and before it has looked at the stack.
    moves: u64,
}

/// Builds frames for one client, and keeps those that it asked about last.
#[derive(Default)]
pub struct FrameBuilder {
    pub style: UnwinderStyle,
    pub symbol_files: SymbolFiles,
    moves: u64,
    last_direction: Option<Direction>,
    handler_as_call: HandlerAsCall,
    cache: Option<(Key, Frames)>,
}

impl FrameBuilder {
    /// Notes that a move in the past has begun.
    pub fn note_move(&mut self, direction: Direction, is_step: bool) {
        self.moves += 1;
        self.last_direction = Some(direction);
        self.handler_as_call.note_move(is_step);
    }

    /// Notes that the next move is the first of a command, and where it starts.
    pub fn note_command(&mut self, start: Option<(ThreadId, Position)>) {
        self.handler_as_call = HandlerAsCall::new(start);
    }

    /// Whether the last move was forward.
    pub fn went_forward(&self) -> bool {
        self.last_direction == Some(Direction::Forward)
    }

    /// Returns the innermost frames at a place: as many as it takes to have those that are at `addresses`.
    pub fn frames(
        &mut self,
        view: &mut View<'_>,
        place: (ThreadId, Position),
        addresses: Range<Address>,
    ) -> Option<&Frames> {
        loop {
            let symbol_files = self.symbol_files.generation();
            let key = Key { place, style: self.style, histories: view.generation(), symbol_files, moves: self.moves };
            let reach = match self.cached(&key) {
                Some(frames) if frames.leaves_out(&addresses) => 8 * frames.return_addresses.len(),
                Some(_) => return self.cached(&key),
                None => REACH,
            };
            let frames = self.build(view, place, reach)?;
            self.cache = Some((key, frames));
        }
    }

    fn cached(&self, key: &Key) -> Option<&Frames> {
        let (stored, frames) = self.cache.as_ref()?;
        (stored == key).then_some(frames)
    }

    /// Builds at least `reach` of the innermost frames at a place.
    pub fn build(&mut self, view: &mut View<'_>, place: (ThreadId, Position), reach: usize) -> Option<Frames> {
        let (thread, position) = place;
        let went_forward = self.went_forward();
        let shows_handler_as_call = self.handler_as_call.applies(view, place);
        self.symbol_files.settle();
        let layouts = self.symbol_files.layouts();
        view.anchor_end(layouts, thread);

        let (histories, architecture) = (view.histories(), view.architecture());
        let known = &view.recovered_registers(place);
        let values = view.values();
        let request = UnwindRequest {
            architecture,
            unwinder: self.style.unwinder,
            sees_returns: self.style.sees_returns,
            reach,
            fp: known.get_u64(FP),
            link: values.link(histories, thread, position),
            may_sign: values.may_sign_return_addresses(),
            shows_handler_as_call,
        };
        let history = histories.get(thread)?;
        let (anchors, cursor) = view.anchors(thread);
        let mut frames = Frames::at(cursor, (history, position), anchors, layouts, request)?;
        if frames.is_artificial && !architecture.is_aarch32() && view.anchor_in_past(layouts, place, known) {
            let (anchors, cursor) = view.anchors(thread);
            frames = Frames::at(cursor, (history, position), anchors, layouts, request)?;
            if frames.is_artificial && !frames.lags {
                anchors.note_shown_unanchored(&cursor.stack(history, position)?);
            }
        }
        // A client looks at the argument of `longjmp` only when it has stopped there by a breakpoint of its own.
        if view.cursor().pc(history, position).is_some_and(|pc| view.breakpoints().hit_at(pc).is_some()) {
            add_jump_buffer(&mut frames, view.cursor(), history, position, went_forward);
        }
        frames.correct_stand_ins(known);
        if !architecture.is_aarch32() {
            for (mask, value) in [PAUTH_DMASK, PAUTH_CMASK].into_iter().zip(view.signature_masks(thread)) {
                if let Some(value) = value {
                    frames.registers.set(mask, value);
                }
            }
        }
        Some(frames)
    }
}

/// An address in the artificial stack stands for an offset from sp, as far as the frames are true to scale.
impl AddressMap for FrameBuilder {
    fn location(
        &mut self,
        view: &mut View<'_>,
        place: (ThreadId, Position),
        address: Address,
    ) -> Option<(Location, u64)> {
        if !ARTIFICIAL_STACK.contains(&address) {
            return Some((Location::At(address), u64::MAX));
        }
        let frames = self.frames(view, place, address..address + 1).filter(|frames| frames.is_artificial)?;
        let Range { start: sp, end } = frames.true_to_scale;
        // A client reads whole cache lines, which may start below sp. Further down are the tables for the script.
        (sp < end && sp - (1 << 20) < address && address < end)
            .then(|| (Location::AboveSp(address - sp), end - address))
    }
}
