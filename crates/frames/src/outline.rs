//! Which frames to rebuild. A step in a recursion a million calls deep must not cost a million frames.
//!
//! A frame's place depends only on those outside it. So what they hand down to it is remembered, and a deep stack is
//! cut at such a frame, until a debugger reads memory that the rest may own.

use std::ops::Range;

use etmdb_core::Address;
use etmdb_decode::isa::Isa;
use etmdb_history::{FrameId, FrameKind, Position};
use etmdb_image::AddressSpace;
use rustc_hash::FxHashMap;

use crate::shape::TrackedValues;

/// One of every so many frames has its base remembered.
pub(crate) const STRIDE: usize = 16;

/// Identifies a frame of the trace, or the nth frame beyond the root with that ID.
type FrameKey = (FrameId, Option<usize>);

/// How an activation was entered.
pub(crate) struct Boundary {
    /// The kind of entry, or `None` for the outermost activation.
    pub kind: Option<FrameKind>,
    /// The instruction set of the address in `kind`.
    pub isa: Isa,
    /// Where the activation really is.
    pub cfa: Option<Address>,
    /// Whether its return address is known to have lasted until it was used, or to the end of history.
    pub is_checked: bool,
    /// What its base is cached under, unless it is too brief to have an ID.
    pub key: Option<FrameKey>,
}

/// What the frames outside one hand down to it.
#[derive(Clone)]
pub(crate) struct Base {
    /// Where the frame would be if none of them had a real place. `None` without a fallback, or once that is full.
    pub fallback: Option<Address>,
    /// Its caller's stack pointer.
    pub sp: Option<Address>,
    /// The tracked registers at its entry.
    pub inherited: TrackedValues,
    /// All that the outer frames take up, of the real stack and of the fallback.
    spans: [Range<Address>; 2],
}

impl Base {
    /// Notes that a frame takes up these addresses.
    #[inline]
    pub fn cover(&mut self, frame: Range<Address>, is_fallback: bool) {
        let span = &mut self.spans[usize::from(is_fallback)];
        *span = if span.is_empty() { frame } else { span.start.min(frame.start)..span.end.max(frame.end) };
    }
}

/// Identifies the layouts that frames will have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CodeVersion {
    /// The version of the address space.
    pub space: u64,
    /// The generation of the layouts, or `None` for the true ones, which never change.
    pub layouts: Option<u64>,
}

/// The bases of some of one thread's frames.
#[derive(Default)]
pub(crate) struct BaseCache {
    known: FxHashMap<FrameKey, Base>,
    /// The code, and the end of the history, for which the bases hold.
    valid_for: Option<(CodeVersion, Position)>,
}

impl BaseCache {
    /// Forgets the bases unless they were worked out for this code and this end of history.
    pub fn validate(&mut self, code: CodeVersion, end: Position) {
        let valid_for = Some((code, end));
        if self.valid_for != valid_for {
            *self = Self { valid_for, ..Self::default() };
        }
    }

    /// Returns the base of the activation that was entered through a boundary, if it has been noted.
    pub fn get(&self, boundary: &Boundary) -> Option<Base> {
        self.known.get(&boundary.key?).cloned()
    }
}

/// The activations of a stack, innermost first, out to the last or to one whose base is known.
pub struct Outline<'a> {
    pub(crate) boundaries: Vec<Boundary>,
    /// The base of the last activation, if the outline is cut there.
    base: Option<Base>,
    bases: &'a mut BaseCache,
    /// Where the outer half and all beyond it lie, if it is cut. No unwinder gets past the cut without reading there.
    unbuilt: [Range<Address>; 2],
    /// Whether the outermost activation was called by a debugger, and so has no caller in the program.
    pub is_called_by_debugger: bool,
}

impl<'a> Outline<'a> {
    pub(crate) fn new(boundaries: Vec<Boundary>, base: Option<Base>, bases: &'a mut BaseCache) -> Self {
        Self { boundaries, base, bases, unbuilt: Default::default(), is_called_by_debugger: false }
    }

    /// Ends the outline at a call that a debugger made. Whatever an unwinder finds beyond such a call is false.
    pub(crate) fn end_at_debugger(&mut self, space: &AddressSpace) {
        let is_dummy =
            |boundary: &Boundary| matches!(boundary.kind, Some(FrameKind::Call(to)) if space.is_program_start(to));
        if let Some(index) = self.boundaries.iter().position(is_dummy) {
            self.boundaries.truncate(index + 1);
            self.boundaries[index].kind = None;
            self.base = None;
            self.is_called_by_debugger = true;
        }
    }

    /// Makes the innermost activation, which is a handler, seem to have been called by the code that it interrupted.
    pub fn show_handler_as_call(&mut self) {
        let [_, Boundary { kind: Some(FrameKind::Interrupted(Some(pc))), isa, .. }, _, ..] = self.boundaries[..] else {
            return;
        };
        let call = Boundary { kind: Some(FrameKind::Call(pc)), isa, cfa: None, is_checked: false, key: None };
        self.boundaries.splice(..2, [call]);
    }

    /// Returns whether frames lie beyond the `count` that were made of the outline.
    fn is_cut(&self, count: usize) -> bool {
        self.base.is_some() && count == self.boundaries.len()
    }

    /// Returns where frames may be that lie beyond the `count` that were placed.
    pub fn unbuilt(&self, count: usize) -> [Range<Address>; 2] {
        if self.is_cut(count) { self.unbuilt.clone() } else { Default::default() }
    }

    /// Returns the base of the outermost of `count` frames. `top` is where the fallback begins.
    pub(crate) fn base(&self, count: usize, top: Option<Address>) -> Base {
        match &self.base {
            Some(base) if self.is_cut(count) => base.clone(),
            _ => Base { fallback: top, sp: None, inherited: [None; 3], spans: Default::default() },
        }
    }

    /// Notes the base of a frame whose real place is `cfa`. It is not cached if it has that place from a frame inside
    /// it.
    #[inline]
    pub(crate) fn note_base(&mut self, index: usize, cfa: Option<Address>, base: &Base) {
        let boundary = &self.boundaries[index];
        if index % STRIDE == STRIDE - 1
            && cfa == boundary.cfa
            && let Some(key) = boundary.key
        {
            self.bases.known.insert(key, base.clone());
        }
        if self.base.is_some() && index == self.boundaries.len() / 2 {
            self.unbuilt = base.spans.clone();
        }
    }

    /// Returns whether a cut can stand: the last frame has no place from those inside it, and no frame in the outer
    /// half must be built.
    pub(crate) fn cut_holds(
        &self,
        count: usize,
        last_cfa: Option<Address>,
        must_be_built: impl Fn(usize) -> bool,
    ) -> bool {
        !self.is_cut(count) || last_cfa == self.boundaries[count - 1].cfa && !(count / 2..count).any(must_be_built)
    }
}
