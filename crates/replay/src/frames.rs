//! Builds the frames of a thread that is in its history, to suit one client's unwinder.

use std::ops::Range;

use etmdb_core::aarch64::{FP, PAUTH_CMASK, PAUTH_DMASK};
use etmdb_core::{Address, ThreadId};
use etmdb_frames::{Frames, UnwindRequest, Unwinder};
use etmdb_history::{Direction, Position};

use crate::anchoring::Anchoring;
use crate::breakpoints::Breakpoints;
use crate::cache::Cached;
use crate::context::Context;
use crate::symbol_files::SymbolFiles;

/// How many of the innermost frames are built, unless more are asked for.
const REACH: usize = 64;

/// How a client unwinds, which decides what it must be given where a register or a slot is not known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UnwinderStyle {
    /// What will unwind the frames.
    pub unwinder: Unwinder,
    /// Whether it takes a frame with no unwind table to be gone at a `ret`.
    pub sees_returns: bool,
}

impl Default for UnwinderStyle {
    fn default() -> Self {
        Self { unwinder: Unwinder::Other, sees_returns: false }
    }
}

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
pub(crate) struct FrameBuilder {
    pub style: UnwinderStyle,
    pub symbol_files: SymbolFiles,
    moves: u64,
    last_direction: Option<Direction>,
    cache: Cached<Key, Frames>,
}

impl FrameBuilder {
    pub fn note_move(&mut self, direction: Direction) {
        self.moves += 1;
        self.last_direction = Some(direction);
    }

    /// Whether the last move was forward.
    pub fn went_forward(&self) -> bool {
        self.last_direction == Some(Direction::Forward)
    }

    /// Returns the innermost frames at a place: as many as it takes to have those that are at `addresses`.
    pub fn frames(
        &mut self,
        cx: &mut Context<'_>,
        anchoring: &mut Anchoring,
        breakpoints: &Breakpoints,
        place: (ThreadId, Position),
        addresses: Range<Address>,
    ) -> Option<&Frames> {
        loop {
            let symbol_files = self.symbol_files.generation();
            let key = Key { place, style: self.style, histories: cx.generation, symbol_files, moves: self.moves };
            let reach = match self.cache.get(&key) {
                Some(frames) if frames.leaves_out(&addresses) => 8 * frames.return_addresses.len(),
                Some(_) => return self.cache.get(&key),
                None => REACH,
            };
            let frames = self.build(cx, anchoring, breakpoints, place, reach)?;
            self.cache.set(key, frames);
        }
    }

    /// Builds at least `reach` of the innermost frames at a place.
    pub fn build(
        &mut self,
        cx: &mut Context<'_>,
        anchoring: &mut Anchoring,
        breakpoints: &Breakpoints,
        (thread, position): (ThreadId, Position),
        reach: usize,
    ) -> Option<Frames> {
        let went_forward = self.went_forward();
        self.symbol_files.settle();
        let layouts = self.symbol_files.layouts();
        anchoring.anchor_end(cx, layouts, thread);

        let (histories, architecture) = (cx.histories, cx.end.architecture());
        let values = cx.values();
        let known = &values.registers(histories, thread, position);
        let request = UnwindRequest {
            fp: known.get_u64(FP),
            link: values.link(histories, thread, position),
            may_sign: values.may_sign_return_addresses(),
            sees_returns: self.style.sees_returns,
            ..UnwindRequest::new(architecture, self.style.unwinder, reach)
        };
        let history = histories.get(thread)?;
        let mut frames = Frames::at(cx.cursor, (history, position), anchoring.of(thread), layouts, request)?;
        if frames.is_artificial
            && !architecture.is_aarch32()
            && anchoring.anchor_in_past(cx, layouts, (thread, position), known).is_some()
        {
            frames = Frames::at(cx.cursor, (history, position), anchoring.of(thread), layouts, request)?;
            if frames.is_artificial && !frames.lags {
                anchoring.of(thread).note_shown_unanchored(&cx.cursor.stack(history, position)?);
            }
        }
        // A client looks at the argument of `longjmp` only when it has stopped there by a breakpoint of its own.
        if cx.cursor.pc(history, position).is_some_and(|pc| breakpoints.hit_at(pc).is_some()) {
            frames.add_jump_buffer(cx.cursor, history, position, went_forward);
        }
        frames.correct_stand_ins(known);
        if !architecture.is_aarch32() {
            for (mask, value) in [PAUTH_DMASK, PAUTH_CMASK].into_iter().zip(cx.end.signature_masks(thread)) {
                if let Some(value) = value {
                    frames.registers.set(mask, value);
                }
            }
        }
        Some(frames)
    }
}
