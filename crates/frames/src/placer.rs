//! Gives the frames of an outline their layouts and their addresses, in any architecture.

use std::ops::Range;

use etmdb_core::Address;
use etmdb_decode::Place;
use etmdb_history::FrameKind;
use etmdb_image::AddressSpace;

use crate::arch::{Arch, LayoutSource, Pause, Site};
use crate::outline::{Boundary, Outline};
use crate::shape::{LINK, Layout, Shape, TrackedValues};

/// One activation on the stack, with a layout of type `L`.
pub struct Activation<L> {
    /// The next instruction that the frame will execute.
    pub pc: Place,
    /// Whether `pc` is real, rather than [`LayoutSource::UNKNOWN_TRAMPOLINE`].
    pub is_pc_known: bool,
    /// The frame's layout, or `None` for a signal trampoline, whose frame the kernel made.
    pub layout: Option<L>,
    /// The frame's CFA. Until [`place`] has run, only an anchored frame has one.
    pub cfa: Option<Address>,
    /// Its stack pointer, once it has been placed.
    pub sp: Option<Address>,
    /// Its frame pointers and its link register, in the order of [`Shape::registers`], once it has been placed.
    pub values: TrackedValues,
    /// Whether its return address is known to have lasted until it was used, or to the end of history.
    pub is_checked: bool,
}

impl<L: Layout> Activation<L> {
    pub(crate) fn shape(&self) -> Shape {
        self.layout.as_ref().map_or(Shape::UNKNOWN, L::shape)
    }
}

/// Addresses that a caller offers for the frames whose real places are not known.
pub struct Fallback {
    /// All the addresses that are not real.
    pub range: Range<Address>,
    /// The part of `range` that frames may take up.
    pub room: Range<Address>,
    /// The CFA of the outermost frame.
    pub top: Address,
    /// The room given to a frame whose size is not known.
    pub unknown_size: u64,
    /// Whether placing fails once the room is used up. Otherwise the remaining frames get no addresses.
    pub must_fit: bool,
}

impl Fallback {
    /// Returns the stack pointer of a frame that is put at `cfa`, or `None` if there is no room for the frame.
    #[inline]
    fn below(&self, cfa: Address, shape: &Shape) -> Option<Address> {
        let sp = shape.sp.map_or(cfa.offset(shape.inside) - self.unknown_size, |offset| cfa.offset(offset));
        self.room.contains(&sp).then_some(sp)
    }
}

/// The outcome of [`place`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Every frame has the addresses that it can be given.
    Done,
    /// A fallback that must hold all the frames is too small.
    NoRoom,
    /// The outline is cut where it cannot be, so a whole one is needed.
    BadCut,
}

/// Returns the activations of a thread that is at `pc`, innermost first. There are none if `A` does not run that code.
pub fn activations<A: Arch, S: LayoutSource<A>>(
    mut pc: Place,
    outline: &Outline<'_>,
    space: &AddressSpace,
    layouts: &mut S,
) -> Vec<Activation<S::Layout>> {
    if !A::runs(pc.isa) {
        return Vec::new();
    }
    let mut frames = Vec::with_capacity(outline.boundaries.len());
    let mut pause = Pause::Innermost;
    let mut is_pc_known = true;
    for &Boundary { kind, isa, cfa, is_checked, .. } in &outline.boundaries {
        let at = |address| Place { address, isa };
        let layout = match kind {
            Some(FrameKind::Interrupted(_)) => None,
            Some(FrameKind::Call(to)) => Some(layouts.layout(space, Site { pc, pause, caller: Some(at(to)) })),
            _ => Some(layouts.layout(space, Site { pc, pause, caller: None })),
        };
        frames.push(Activation { pc, is_pc_known, layout, cfa, sp: None, values: [None; 3], is_checked });
        is_pc_known = kind != Some(FrameKind::Handler(None));
        (pc, pause) = match kind {
            Some(FrameKind::Handler(None)) => (S::UNKNOWN_TRAMPOLINE, Pause::InHandler),
            _ if !A::returns_to(isa) => break,
            Some(FrameKind::Call(to)) => (at(to), Pause::InCall),
            Some(FrameKind::Handler(Some(to))) => (at(to), Pause::InHandler),
            Some(FrameKind::Interrupted(Some(to))) => (at(to), Pause::Interrupted),
            Some(FrameKind::Interrupted(None)) | None => break,
        };
    }
    frames
}

/// Gives every activation its addresses and tracked registers. A frame's sp is the CFA of the frame inside it.
///
/// A frame's place depends only on the frames outside it and on the anchors, so it is the same at every position. That
/// matters because debuggers know a frame by its CFA. Without a fallback, all the addresses are real.
pub fn place<A: Arch, L: Layout>(
    frames: &mut [Activation<L>],
    outline: &mut Outline<'_>,
    fallback: Option<&Fallback>,
) -> Placement {
    extend_anchors_outwards(frames);
    let Some(outermost) = frames.last() else { return Placement::Done };
    let must_be_built = |index: usize| frames[index].layout.as_ref().is_some_and(L::must_be_built);
    if !outline.cut_holds(frames.len(), outermost.cfa, must_be_built) {
        return Placement::BadCut;
    }
    let is_fallback = |address: Address| fallback.is_some_and(|fallback| fallback.range.contains(&address));
    let mut base = outline.base(frames.len(), fallback.map(|fallback| fallback.top));
    for index in (0..frames.len()).rev() {
        let inner_cfa = index.checked_sub(1).and_then(|inner| frames[inner].cfa);
        let frame = &mut frames[index];
        outline.note_base(index, frame.cfa, &base);
        let shape = frame.shape();
        let cfa = frame.cfa.or(base.sp).or(base.fallback);
        let mut sp = cfa.zip(shape.sp).map(|(cfa, offset)| cfa.offset(offset));
        if let Some(fallback) = fallback {
            base.fallback = base.fallback.and_then(|cfa| fallback.below(cfa, &shape));
            let is_real = cfa.is_some_and(|cfa| !is_fallback(cfa));
            if fallback.must_fit {
                if base.fallback.is_none() && !(is_real && sp.or(inner_cfa).is_some()) {
                    return Placement::NoRoom;
                }
            } else if !is_real {
                // Beyond its room, an address of the fallback would pass for a real one.
                sp = sp.filter(|sp| fallback.room.contains(sp));
            }
        }
        frame.cfa = cfa;
        frame.sp = sp.or(inner_cfa).or(base.fallback);
        frame.values = std::array::from_fn(|index| match shape.registers[index].points {
            Some(offset) => cfa.map(|cfa| cfa.offset(offset).0),
            None if shape.registers[index].is_intact => base.inherited[index],
            None => None,
        });

        base.sp = frame.sp;
        base.inherited = frame.values;
        base.inherited[LINK] = (frame.is_pc_known || fallback.is_some()).then(|| A::link(frame.pc));
        // The frame's slots lie at one end or the other, and the ends may be on different stacks.
        for end in [frame.cfa, frame.sp].into_iter().flatten() {
            base.cover(end..end + 16, is_fallback(end));
        }
    }
    Placement::Done
}

/// Gives a real CFA to each frame of known size that lies just outside one that has a real CFA.
fn extend_anchors_outwards<L: Layout>(frames: &mut [Activation<L>]) {
    for index in 1..frames.len() {
        if frames[index].cfa.is_none()
            && let Some(sp) = frames[index - 1].cfa
        {
            frames[index].cfa = frames[index].shape().sp.map(|offset| sp.offset(-offset));
        }
    }
}

#[cfg(test)]
mod tests {
    use etmdb_decode::isa::Isa;

    use super::*;
    use crate::aarch64::{AArch64, State};
    use crate::outline::BaseCache;

    const FALLBACK: Fallback = Fallback {
        range: Address(0x1000)..Address(0x2000),
        room: Address(0x1800)..Address(0x2000),
        top: Address(0x1f00),
        unknown_size: 0x100,
        must_fit: false,
    };

    /// Places frames of these sizes and real CFAs, innermost first, and returns the outcome and their stack pointers.
    fn stack_pointers(
        stack: &[(Option<i64>, Option<u64>)],
        fallback: Option<&Fallback>,
    ) -> (Placement, Vec<Option<u64>>) {
        let mut frames = Vec::new();
        let mut boundaries = Vec::new();
        for &(size, cfa) in stack {
            let cfa = cfa.map(Address);
            let pc = Place { address: Address(4), isa: Isa::A64 };
            let layout = Some(State { sp: size.map(|size| -size), ..State::ENTRY });
            frames.push(Activation {
                pc,
                is_pc_known: true,
                layout,
                cfa,
                sp: None,
                values: [None; 3],
                is_checked: false,
            });
            boundaries.push(Boundary { kind: None, isa: Isa::A64, cfa, is_checked: false, key: None });
        }
        let bases = &mut BaseCache::default();
        let placement = place::<AArch64, _>(&mut frames, &mut Outline::new(boundaries, None, bases), fallback);
        (placement, frames.iter().map(|frame| frame.sp.map(|sp| sp.0)).collect())
    }

    #[test]
    fn an_anchor_places_its_neighbours_as_far_as_their_sizes_are_known() {
        let stack =
            [(Some(0x10), None), (None, None), (Some(0x20), None), (Some(0x30), Some(0x9000)), (Some(0x40), None)];
        assert_eq!(stack_pointers(&stack, None).1, [None, None, Some(0x8fb0), Some(0x8fd0), Some(0x9000)]);
        let with_fallback = [0x1d60, 0x1d70, 0x8fb0, 0x8fd0, 0x9000].map(Some);
        assert_eq!(stack_pointers(&stack, Some(&FALLBACK)).1, with_fallback);
    }

    #[test]
    fn no_frame_is_put_beyond_the_room_of_the_fallback() {
        let stack = [(Some(0x800), None), (Some(0x10), None)];
        assert_eq!(stack_pointers(&stack, Some(&FALLBACK)), (Placement::Done, vec![None, Some(0x1ef0)]));
        assert_eq!(stack_pointers(&stack, Some(&Fallback { must_fit: true, ..FALLBACK })).0, Placement::NoRoom);
    }
}
