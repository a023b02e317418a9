//! Joins the call stack at one position with what is made up for an unwinder to find it by.

use std::ops::{Deref, DerefMut, Range};

use etmdb_core::Address;
use etmdb_decode::Place;
use etmdb_history::{Cursor, History, Position};
use etmdb_image::AddressSpace;

use crate::anchors::Anchors;
use crate::call_frames::locate;
use crate::dispatch::with_arch;
use crate::outline::{CodeVersion, Outline};
use crate::placer::{Placement, activations};
use crate::synthetic::{SyntheticStack, UnwindRequest, UnwinderLayouts};

/// The frames at one position, as a debugger is shown them. It dereferences to their [`SyntheticStack`].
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
        (history, position): (&History, Position),
        anchors: &mut Anchors,
        layouts: &mut UnwinderLayouts,
        request: UnwindRequest,
    ) -> Option<Self> {
        let (pc, space) = locate(cursor, (history, position), request.architecture)?;
        let code = CodeVersion { space: space.version(), layouts: Some(layouts.generation()) };
        anchors.build_outlined(cursor, (history, position), code, request.reach, |outline| {
            Self::build(pc, outline, space, layouts, request)
        })
    }

    /// Returns the frames of an outline, or `None` if that is cut where it cannot be.
    fn build(
        pc: Place,
        mut outline: Outline<'_>,
        space: &AddressSpace,
        layouts: &mut UnwinderLayouts,
        request: UnwindRequest,
    ) -> Option<Self> {
        outline.end_at_debugger(space);
        with_arch!(request.architecture, A => {
            let mut calls = activations::<A, _>(pc, &outline, space, layouts);
            let (synthetic, placement) = SyntheticStack::build::<A>(pc, &mut calls, &mut outline, space, request);
            match placement {
                Placement::Done => Some(Self {
                    return_addresses: calls.iter().skip(1).map(|call| call.pc.address).collect(),
                    unbuilt: outline.unbuilt(calls.len()),
                    synthetic,
                }),
                Placement::NoRoom => {
                    Some(Self { return_addresses: Vec::new(), unbuilt: Default::default(), synthetic })
                }
                Placement::BadCut => None,
            }
        })
    }

    /// Returns whether a request that reached further might say more of these addresses.
    pub fn leaves_out(&self, addresses: &Range<Address>) -> bool {
        self.unbuilt.iter().any(|span| addresses.start < span.end && span.start < addresses.end)
    }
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
