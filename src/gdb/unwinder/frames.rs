//! Joins the call stack at one position with what is made up for an unwinder to find it by.

use std::ops::{Deref, DerefMut, Range};

use etmdb_core::{Address, Architecture};
use etmdb_decode::Place;
use etmdb_frames::placing::aarch32::AArch32;
use etmdb_frames::placing::aarch64::AArch64;
use etmdb_frames::placing::{Activation, LINK, Layout, LayoutSource, Outline, Placement, activations, build_at};
use etmdb_frames::{Anchors, Link};
use etmdb_history::{Cursor, History, Position};
use etmdb_image::{AddressSpace, Saved};

use super::build::{SyntheticArch, build_stack};
use super::layouts::UnwinderLayouts;
use super::request::UnwindRequest;
use super::stack::SyntheticStack;

/// The frames at one position, as GDB is shown them. It dereferences to their [`SyntheticStack`].
pub struct Frames {
    /// The addresses that the frames will return to, innermost first.
    pub return_addresses: Vec<Address>,
    /// Where frames may be that have been left out.
    unbuilt: [Range<Address>; 2],
    synthetic: SyntheticStack,
}

impl Frames {
    /// Returns the frames at a position, or `None` if the pc there is not known.
    pub fn at(
        cursor: &mut Cursor,
        at: (&History, Position),
        anchors: &mut Anchors,
        layouts: &mut UnwinderLayouts,
        request: UnwindRequest,
    ) -> Option<Self> {
        let UnwindRequest { architecture, reach, .. } = request;
        let generation = Some(layouts.generation());
        build_at(cursor, at, anchors, architecture, generation, reach, |pc, space, outline| match architecture {
            Architecture::AArch64 { .. } => Self::build::<AArch64>(pc, outline, space, layouts, request),
            Architecture::Arm => Self::build::<AArch32>(pc, outline, space, layouts, request),
        })
    }

    /// Returns the frames of an outline, or `None` if that is cut where it cannot be.
    fn build<A: SyntheticArch>(
        pc: Place,
        mut outline: Outline<'_>,
        space: &AddressSpace,
        layouts: &mut impl LayoutSource<A, Layout = A::FrameView>,
        mut request: UnwindRequest,
    ) -> Option<Self> {
        if request.shows_handler_as_call && can_seem_to_call::<A>(&activations::<A, _>(pc, &outline, space, layouts)) {
            outline.show_handler_as_call();
            // The link register is the interrupted code's, and so is not smashed by being another.
            request.link = Link::Untouched;
        }
        let mut calls = activations::<A, _>(pc, &outline, space, layouts);
        let (synthetic, placement) = build_stack::<A>(pc, &mut calls, &mut outline, space, request);
        match placement {
            Placement::Done => Some(Self {
                return_addresses: calls.iter().skip(1).map(|call| call.pc.address).collect(),
                unbuilt: outline.unbuilt(calls.len()),
                synthetic,
            }),
            Placement::NoRoom => Some(Self { return_addresses: Vec::new(), unbuilt: Default::default(), synthetic }),
            Placement::BadCut => None,
        }
    }

    /// Returns whether a request that reached further might say more of these addresses.
    pub fn leaves_out(&self, addresses: &Range<Address>) -> bool {
        self.unbuilt.iter().any(|span| addresses.start < span.end && span.start < addresses.end)
    }
}

/// Whether the code that the innermost frame has interrupted can be shown as its caller. GDB would take a return address
/// that is still in its register for the handler's, and find that same frame again and again unless it has no size.
fn can_seem_to_call<A: SyntheticArch>(frames: &[Activation<A::FrameView>]) -> bool {
    let interrupted = frames.get(2).and_then(|frame| Some(frame.layout.as_ref()?.shape()));
    interrupted.is_some_and(|shape| shape.sp == Some(0) || matches!(shape.registers[LINK].saved, Saved::At(_)))
}

impl Deref for Frames {
    type Target = SyntheticStack;

    fn deref(&self) -> &SyntheticStack {
        &self.synthetic
    }
}

impl DerefMut for Frames {
    fn deref_mut(&mut self) -> &mut SyntheticStack {
        &mut self.synthetic
    }
}
