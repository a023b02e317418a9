//! Ties frames of the call stack to the real stack of a process or a core.
//!
//! A frame stays where it is for as long as it lives. So what is learnt at a stop holds for all the past in which that
//! frame was on the stack, and for good.

use std::rc::Rc;

use etmdb_core::{Address, Registers};
use etmdb_decode::isa::Isa;
use etmdb_history::{Frame, FrameId, FrameKind, Position, Stack};
use etmdb_image::AddressSpace;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Layouts;
use super::outline::Bases;

/// A thread as it really is at one position.
pub struct Present<'a> {
    pub registers: &'a Registers,
    /// Fills the start of a buffer, and says how much.
    pub read: &'a mut dyn FnMut(Address, &mut [u8]) -> usize,
    pub space: &'a AddressSpace,
    pub is_32_bit: bool,
}

/// The same, with its memory in words.
pub(super) struct Thread<'a> {
    pub registers: &'a Registers,
    pub read_word: &'a mut dyn FnMut(Address) -> Option<u64>,
    pub space: &'a AddressSpace,
}

/// Where an activation really is, and how it was entered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Anchor {
    pub cfa: Address,
    /// `None` for the outermost one.
    pub kind: Option<FrameKind>,
    /// That of the address in `kind`.
    pub isa: Isa,
}

/// For one thread.
#[derive(Default)]
pub struct Anchors {
    /// By the boundary through which the activation was entered.
    pub(super) frames: FxHashMap<FrameId, Anchor>,
    /// The activations from an unknown end of the call stack outwards, which only the real stack shows.
    pub(super) beyond: FxHashMap<FrameId, Rc<[Anchor]>>,
    /// Those of the innermost frames at one position, which are too brief to have IDs.
    pub(super) brief: Option<(Position, Vec<Anchor>)>,
    /// The frames whose return addresses were still in their slots at the end of history.
    pub(super) intact: FxHashSet<FrameId>,
    /// The frames that GDB has seen at artificial addresses. It would not know them at others.
    artificial: FxHashSet<FrameId>,
    pub(super) bases: Bases,
}

/// The anchors of a stack, innermost first.
#[derive(Default)]
pub(super) struct Walk {
    pub found: Vec<Anchor>,
    /// How many of them lead to their callers by what is really in the registers and slots.
    pub intact: usize,
}

impl Anchors {
    /// Learns from the real stack at the end of history, where the call stack is `stack`.
    pub fn learn(&mut self, stack: &Stack, present: Present<'_>, layouts: &mut Layouts) {
        let walk = Self::walk(stack, present, layouts);
        self.intact = stack.frames.iter().take(walk.intact).filter_map(|frame| frame.id).collect();
        self.artificial.clear();
        if walk.intact == walk.found.len() || self.is_placed(stack, walk.found.len()) {
            self.keep(stack, &walk.found);
        }
    }

    /// Learns from what is known of a thread at an earlier position.
    pub fn learn_at(&mut self, position: Position, stack: &Stack, present: Present<'_>, layouts: &mut Layouts) {
        let mut found = Self::walk(stack, present, layouts).found;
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

    /// Whether the frames from `index` outwards have real places. GDB takes an artificial one there for corruption.
    fn is_placed(&self, stack: &Stack, index: usize) -> bool {
        let mut outer = stack.frames.iter().skip(index).filter_map(|frame| frame.id);
        index >= stack.frames.len() || outer.any(|id| self.frames.contains_key(&id))
    }

    /// Whether the frames of a stack may yet be moved to their real places. Its innermost ones are enough to tell.
    pub fn may_move(&self, stack: &Stack) -> bool {
        !ids(stack).any(|id| self.artificial.contains(&id))
    }

    /// Notes that GDB is being shown the innermost frames of a stack at artificial addresses.
    pub fn note_artificial(&mut self, stack: &Stack) {
        self.artificial.extend(ids(stack).take_while(|id| !self.frames.contains_key(id)));
    }

    fn keep(&mut self, stack: &Stack, found: &[Anchor]) {
        self.bases = Bases::default();
        let ids = stack.frames.iter().map(|frame| frame.id).chain([Some(stack.root)]);
        self.frames.extend(ids.zip(found).filter_map(|(id, &anchor)| Some((id?, anchor))));
        if let Some(beyond) = found.get(stack.frames.len()..)
            && self.beyond.get(&stack.root).is_none_or(|known| known.len() <= beyond.len())
        {
            self.beyond.insert(stack.root, beyond.into());
        }
    }

    fn walk(stack: &Stack, present: Present<'_>, layouts: &mut Layouts) -> Walk {
        let Present { registers, read, space, is_32_bit } = present;
        let size = if is_32_bit { 4 } else { 8 };
        // A stack that has overflowed has a quarter of a million frames, so read ahead.
        let (mut ahead, mut start, mut length) = ([0; 4096], Address(0), 0);
        let read_word = &mut |address: Address| {
            if (address - start).saturating_add(size as u64) > length as u64 {
                let rest_of_page = ahead.len() - address.0 as usize % ahead.len();
                (start, length) = (address, read(address, &mut ahead[..rest_of_page.max(size)]));
            }
            let mut bytes = [0; 8];
            bytes[..size].copy_from_slice(ahead[..length][(address - start) as usize..].get(..size)?);
            Some(u64::from_le_bytes(bytes))
        };
        let thread = &mut Thread { registers, read_word, space };
        if is_32_bit {
            Walk::aarch32(stack, thread, &mut layouts.arm)
        } else {
            Walk::aarch64(stack, thread, &mut layouts.aarch64)
        }
    }

    pub fn retain(&mut self, keep: impl Fn(FrameId) -> bool) {
        self.frames.retain(|&id, _| keep(id));
        self.beyond.retain(|&id, _| keep(id));
    }
}

/// Returns the IDs of a stack's frames, innermost first, and then that of its root.
fn ids(stack: &Stack) -> impl Iterator<Item = FrameId> {
    stack.frames.iter().filter_map(|frame| frame.id).chain([stack.root])
}

impl Walk {
    /// Longer stacks than this are corrupt, or loop.
    const LIMIT: usize = 1 << 24;

    /// `unwind` gives a level's CFA and the level outside it, with the boundary between them. If that disagrees with the
    /// trace, nothing is found.
    pub(super) fn by<L: Copy>(
        stack: &Stack,
        mut level: Option<L>,
        mut unwind: impl FnMut(L, Option<Frame>) -> Option<(Address, Option<(FrameKind, Isa, L)>)>,
    ) -> Self {
        let mut found = Vec::new();
        while let Some(inner) = level.filter(|_| found.len() < Self::LIMIT) {
            let traced = stack.frames.get(found.len()).copied();
            let Some((cfa, outer)) = unwind(inner, traced) else { break };
            match (traced, outer) {
                (Some(traced), Some((real, ..))) if contradicts(traced.kind, real) => return Self::default(),
                (Some(_), None) => return Self::default(),
                _ => {}
            }
            let (kind, isa) = outer.map_or((None, Isa::A64), |(kind, isa, _)| (Some(kind), isa));
            found.push(Anchor { cfa, kind, isa });
            level = outer.map(|(.., level)| level);
        }
        Self { intact: found.len(), found }
    }
}

/// A handler may change where it returns to, and a system call may be set to restart, so only calls must agree.
fn contradicts(traced: FrameKind, real: FrameKind) -> bool {
    match (traced, real) {
        (FrameKind::Call(a), FrameKind::Call(b)) => a != b,
        _ => std::mem::discriminant(&traced) != std::mem::discriminant(&real),
    }
}
