//! Which frames to rebuild. A step in a recursion a million calls deep must not cost a million frames.
//!
//! A frame's place depends only on those outside it. So what they hand down to it is remembered, and a deep stack is cut
//! at such a frame, until GDB reads memory that the rest may own.

use std::ops::Range;

use etmdb_core::Address;
use etmdb_decode::isa::Isa;
use etmdb_history::{Cursor, FrameId, FrameKind, History, Position, Stack};
use etmdb_image::AddressSpace;
use rustc_hash::FxHashMap;

use super::{Anchors, SlotKind};

/// One of every so many frames has its base remembered.
const STRIDE: usize = 16;

/// A frame of the trace, or the nth beyond that root.
type Key = (FrameId, Option<usize>);

/// How an activation was entered.
pub(super) struct Boundary {
    /// `None` for the outermost.
    pub kind: Option<FrameKind>,
    /// That of the address in `kind`.
    pub isa: Isa,
    /// Where the activation really is.
    pub cfa: Option<Address>,
    /// Whether its return address is known to have lasted until it was used, or to the end of history.
    pub is_checked: bool,
    key: Option<Key>,
}

impl Boundary {
    pub fn slot_kind(&self) -> SlotKind {
        if self.is_checked { SlotKind::Checked } else { SlotKind::Saved }
    }
}

/// What the frames outside one hand down to it.
#[derive(Clone)]
pub(super) struct Base {
    /// Where it would be if none of them had a real place. `None` once there is no room left.
    pub artificial: Option<Address>,
    /// Its caller's stack pointer, and other registers.
    pub sp: Option<Address>,
    pub inherited: [Option<u64>; 3],
    /// All that they take up, of the real stack and of the artificial one.
    spans: [Range<Address>; 2],
}

impl Base {
    pub fn cover(&mut self, frame: Range<Address>, is_artificial: bool) {
        let span = &mut self.spans[usize::from(is_artificial)];
        *span = if span.is_empty() { frame } else { span.start.min(frame.start)..span.end.max(frame.end) };
    }
}

#[derive(Default)]
pub(super) struct Bases {
    known: FxHashMap<Key, Base>,
    /// The version of the code, the generation of its layouts, and the end of the history, for which they hold.
    valid_for: Option<(u64, u64, Position)>,
}

/// The activations of a stack, innermost first, out to the last or to one whose base is known.
pub(super) struct Outline<'a> {
    pub boundaries: Vec<Boundary>,
    base: Option<Base>,
    bases: &'a mut Bases,
    /// Where the outer half and all beyond it lie, if it is cut. GDB cannot unwind past the cut without reading there.
    pub unbuilt: [Range<Address>; 2],
    /// Whether the outermost activation was called by a debugger, and so has no caller in the program.
    pub is_called_by_debugger: bool,
}

impl<'a> Outline<'a> {
    fn new(boundaries: Vec<Boundary>, base: Option<Base>, bases: &'a mut Bases) -> Self {
        Self { boundaries, base, bases, unbuilt: Default::default(), is_called_by_debugger: false }
    }

    /// Whatever an unwinder finds beyond such a call is false.
    pub fn end_at_debugger(&mut self, space: &AddressSpace) {
        let is_dummy =
            |boundary: &Boundary| matches!(boundary.kind, Some(FrameKind::Call(to)) if space.is_program_start(to));
        if let Some(index) = self.boundaries.iter().position(is_dummy) {
            self.boundaries.truncate(index + 1);
            (self.boundaries[index].kind, self.base, self.is_called_by_debugger) = (None, None, true);
        }
    }

    /// Whether frames lie beyond the `count` that were made of it.
    pub fn is_cut(&self, count: usize) -> bool {
        self.base.is_some() && count == self.boundaries.len()
    }

    /// That of the outermost of those frames. `top` is where the artificial stack begins.
    pub fn base(&self, count: usize, top: Address) -> Base {
        let whole = Base { artificial: Some(top), sp: None, inherited: [None; 3], spans: Default::default() };
        self.base.clone().filter(|_| self.is_cut(count)).unwrap_or(whole)
    }

    /// Notes the base of a frame whose real place is `cfa`. It must not have that place from a frame inside it.
    pub fn note(&mut self, index: usize, cfa: Option<Address>, base: &Base) {
        let boundary = &self.boundaries[index];
        if let Some(key) = boundary.key.filter(|_| index % STRIDE == STRIDE - 1 && cfa == boundary.cfa) {
            self.bases.known.insert(key, base.clone());
        }
        if self.base.is_some() && index == self.boundaries.len() / 2 {
            self.unbuilt = base.spans.clone();
        }
    }

    /// Whether a cut can stand: the last frame has no place from those inside it, and GDB needs no hint in the outer half.
    pub fn holds(&self, count: usize, last_cfa: Option<Address>, needs_hint: impl Fn(usize) -> bool) -> bool {
        !self.is_cut(count) || last_cfa == self.boundaries[count - 1].cfa && !(count / 2..count).any(needs_hint)
    }
}

impl Anchors {
    /// The activations that the trace shows, and then those that only the real stack does.
    fn boundaries<'a>(
        &'a self,
        stack: Option<&'a Stack>,
        position: Option<Position>,
    ) -> impl Iterator<Item = Boundary> + 'a {
        let brief = self.brief.as_ref().filter(|(at, _)| Some(*at) == position).map_or(&[][..], |(_, anchors)| anchors);
        let traced = stack.into_iter().flat_map(|stack| &stack.frames).enumerate().map(|(index, frame)| {
            let anchor = frame.id.map_or(brief.get(index), |id| self.frames.get(&id));
            let is_checked = frame.returns || frame.id.is_some_and(|id| self.intact.contains(&id));
            let (kind, isa) = match (frame.kind, anchor.and_then(|anchor| Some((anchor.kind?, anchor.isa)))) {
                (FrameKind::Handler(None) | FrameKind::Interrupted(None), Some(real)) => real,
                _ => (frame.kind, frame.isa),
            };
            Boundary {
                kind: Some(kind),
                isa,
                cfa: anchor.map(|anchor| anchor.cfa),
                is_checked,
                key: frame.id.map(|id| (id, None)),
            }
        });
        let beyond = stack.and_then(|stack| Some((stack.root, self.beyond.get(&stack.root)?)));
        let beyond = beyond.into_iter().flat_map(|(root, anchors)| {
            anchors.iter().enumerate().map(move |(index, anchor)| {
                let key = Some((root, Some(index)));
                Boundary { kind: anchor.kind, isa: anchor.isa, cfa: Some(anchor.cfa), is_checked: true, key }
            })
        });
        traced.chain(beyond).chain([Boundary { kind: None, isa: Isa::A64, cfa: None, is_checked: false, key: None }])
    }

    pub(super) fn whole_outline(&mut self, stack: &Stack) -> Outline<'_> {
        let boundaries = self.boundaries(Some(stack), None).collect();
        Outline::new(boundaries, None, &mut self.bases)
    }

    /// With more than `reach` activations, if there are so many. `code` says which layouts the frames will have.
    pub(super) fn outline(
        &mut self,
        cursor: &mut Cursor,
        (history, position): (&History, Position),
        code: (u64, u64),
        reach: usize,
    ) -> Outline<'_> {
        let valid_for = Some((code.0, code.1, history.end()));
        if self.bases.valid_for != valid_for {
            self.bases = Bases { valid_for, ..Bases::default() };
        }
        let mut limit = reach.saturating_add(2 * STRIDE);
        loop {
            let stack = cursor.inner_stack(history, position, limit);
            let mut boundaries: Vec<_> = self.boundaries(stack.as_ref(), Some(position)).take(limit).collect();
            let known = |(index, boundary): (_, &Boundary)| Some((index, self.bases.known.get(&boundary.key?)?));
            let cut = boundaries.iter().enumerate().skip(reach).find_map(known);
            if cut.is_some() || boundaries.len() < limit {
                cut.inspect(|(index, _)| boundaries.truncate(index + 1));
                let base = cut.map(|(_, base)| base.clone());
                return Outline::new(boundaries, base, &mut self.bases);
            }
            limit = limit.saturating_mul(16);
        }
    }
}
