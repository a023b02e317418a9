//! Ties frames of the call stack to the real stack of a process or a core.
//!
//! A frame stays where it is for as long as it lives. So what is learnt at a stop holds for all the past in which that
//! frame was on the stack, and for good.

use std::rc::Rc;

use etmdb_decode::isa::Isa;
use etmdb_history::{Cursor, FrameId, FrameKind, History, Position, Stack};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::dispatch::AnyLayouts;
use crate::outline::{BaseCache, Boundary, CodeVersion, Outline, STRIDE};
use crate::walk::{Anchor, ThreadState, Walk};

/// The real places of one thread's frames, as far as they have been found.
#[derive(Default)]
pub struct Anchors {
    /// The anchor of each activation, by the boundary through which it was entered.
    frames: FxHashMap<FrameId, Anchor>,
    /// The activations from an unknown end of the call stack outwards, which only the real stack shows.
    beyond: FxHashMap<FrameId, Rc<[Anchor]>>,
    /// The anchors of the innermost frames at one position, which are too brief to have IDs.
    brief: Option<(Position, Vec<Anchor>)>,
    /// The frames whose return addresses were still in their slots at the end of history.
    intact: FxHashSet<FrameId>,
    /// The frames that a debugger has seen without their real addresses. It would not know them at others.
    shown_unanchored: FxHashSet<FrameId>,
    bases: BaseCache,
}

impl Anchors {
    /// Learns from the real stack at the end of history, where the call stack is `stack`.
    pub fn learn(&mut self, stack: &Stack, present: ThreadState<'_>, layouts: &mut impl AnyLayouts) {
        let walk = Walk::new(stack, present, layouts);
        self.intact = stack.frames.iter().take(walk.intact).filter_map(|frame| frame.id).collect();
        self.shown_unanchored.clear();
        if walk.intact == walk.found.len() || self.is_placed(stack, walk.found.len()) {
            self.keep(stack, &walk.found);
        }
    }

    /// Learns from what is known of a thread at an earlier position.
    pub fn learn_at(
        &mut self,
        position: Position,
        stack: &Stack,
        present: ThreadState<'_>,
        layouts: &mut impl AnyLayouts,
    ) {
        let mut found = Walk::new(stack, present, layouts).found;
        // Only at the end of history is the stack beyond the trace known to be as its calls left it.
        found.truncate(stack.frames.len() + 1);
        if let Some(root) = found.get_mut(stack.frames.len()) {
            root.kind = None;
        }
        if self.is_placed(stack, found.len()) {
            self.keep(stack, &found);
            found.truncate(stack.frames.iter().take_while(|frame| frame.id.is_none()).count());
            self.brief = Some((position, found));
        }
    }

    /// Returns whether the frames from `index` outwards have real places. A debugger that is shown a real address
    /// inside a frame that has none takes the stack for corrupt.
    fn is_placed(&self, stack: &Stack, index: usize) -> bool {
        let mut outer = stack.frames.iter().skip(index).filter_map(|frame| frame.id);
        index >= stack.frames.len() || outer.any(|id| self.frames.contains_key(&id))
    }

    /// Returns whether the frames of a stack may yet be moved to their real places. Its innermost ones are enough to
    /// tell.
    pub fn may_move(&self, stack: &Stack) -> bool {
        !ids(stack).any(|id| self.shown_unanchored.contains(&id))
    }

    /// Notes that a debugger is being shown the innermost frames of a stack without their real addresses.
    pub fn note_shown_unanchored(&mut self, stack: &Stack) {
        self.shown_unanchored.extend(ids(stack).take_while(|id| !self.frames.contains_key(id)));
    }

    /// Stores the anchors that a walk of `stack` has found.
    fn keep(&mut self, stack: &Stack, found: &[Anchor]) {
        self.bases = BaseCache::default();
        let ids = stack.frames.iter().map(|frame| frame.id).chain([Some(stack.root)]);
        self.frames.extend(ids.zip(found).filter_map(|(id, &anchor)| Some((id?, anchor))));
        if let Some(beyond) = found.get(stack.frames.len()..)
            && self.beyond.get(&stack.root).is_none_or(|known| known.len() <= beyond.len())
        {
            self.beyond.insert(stack.root, beyond.into());
        }
    }

    /// Forgets the frames for which `keep` is false, as when old history is dropped.
    pub fn retain(&mut self, keep: impl Fn(FrameId) -> bool) {
        self.frames.retain(|&id, _| keep(id));
        self.beyond.retain(|&id, _| keep(id));
    }

    /// Returns the boundaries of the activations that the trace shows, and then those that only the real stack does.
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

    /// Returns the outline of all of a stack.
    pub(crate) fn whole_outline(&mut self, stack: &Stack) -> Outline<'_> {
        let boundaries = self.boundaries(Some(stack), None).collect();
        self.bases = BaseCache::default();
        Outline::new(boundaries, None, &mut self.bases)
    }

    /// Returns an outline that is cut at the first frame beyond `reach` whose base is known.
    pub(crate) fn outline(
        &mut self,
        cursor: &mut Cursor,
        (history, position): (&History, Position),
        code: CodeVersion,
        reach: usize,
    ) -> Outline<'_> {
        self.bases.validate(code, history.end());
        let mut limit = reach.saturating_add(2 * STRIDE);
        loop {
            let stack = cursor.inner_stack(history, position, limit);
            let mut boundaries: Vec<_> = self.boundaries(stack.as_ref(), Some(position)).take(limit).collect();
            let with_base = |(index, boundary)| Some((index, self.bases.get(boundary)?));
            if let Some((index, base)) = boundaries.iter().enumerate().skip(reach).find_map(with_base) {
                boundaries.truncate(index + 1);
                return Outline::new(boundaries, Some(base), &mut self.bases);
            }
            if boundaries.len() < limit {
                return Outline::new(boundaries, None, &mut self.bases);
            }
            limit = limit.saturating_mul(16);
        }
    }
}

/// Returns the IDs of a stack's frames, innermost first, and then that of its root.
fn ids(stack: &Stack) -> impl Iterator<Item = FrameId> {
    stack.frames.iter().filter_map(|frame| frame.id).chain([stack.root])
}
