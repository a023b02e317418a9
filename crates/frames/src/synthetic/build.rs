//! Makes the synthetic stack of some activations, in any architecture.

use etmdb_decode::Place;
use etmdb_image::AddressSpace;

use super::request::UnwindRequest;
use super::stack::SyntheticStack;
use crate::arch::Arch;
use crate::outline::Outline;
use crate::placer::{Activation, Fallback, Placement, place};
use crate::shape::Layout;

/// An architecture in which an unwinder can be led along a call stack.
pub(crate) trait SyntheticArch: Arch {
    /// A frame as the unwinder will take it to be.
    type View: Layout;
    /// Where frames go when their real places cannot be proven.
    const ARTIFICIAL: Fallback;

    /// Returns whether the process leaves the artificial stack's addresses free.
    fn has_artificial_stack(space: &AddressSpace) -> bool;

    /// Returns whether a view lags behind the instructions of a prologue or an epilogue.
    fn lags(view: &Self::View) -> bool;

    /// Adapts the view of the innermost frame, which is at `pc`, to the client.
    fn suit_client(view: &mut Self::View, pc: Place, space: &AddressSpace, request: UnwindRequest);

    /// Sets the registers and slots that lead the unwinder through frames that have been placed. There is at least one.
    fn fill(
        stack: &mut SyntheticStack,
        frames: &mut [Activation<Self::View>],
        outline: &Outline<'_>,
        space: &AddressSpace,
        request: UnwindRequest,
    );

    /// Sets the pc, and whatever else the client needs even if no frame could be placed.
    fn finish(stack: &mut SyntheticStack, pc: Place, space: &AddressSpace);
}

impl SyntheticStack {
    /// Places the activations of a thread that is at `pc`, and returns their stack with the outcome of placing them.
    pub(crate) fn build<A: SyntheticArch>(
        pc: Place,
        frames: &mut [Activation<A::View>],
        outline: &mut Outline<'_>,
        space: &AddressSpace,
        request: UnwindRequest,
    ) -> (Self, Placement) {
        let mut stack = Self::new(A::WORD_SIZE);
        let mut placement = Placement::Done;
        if let Some(innermost) = frames.first_mut() {
            if let Some(view) = &mut innermost.layout {
                stack.lags = A::lags(view);
                A::suit_client(view, pc, space, request);
            }
            placement = if A::has_artificial_stack(space) {
                place::<A, _>(frames, outline, Some(&A::ARTIFICIAL))
            } else {
                Placement::NoRoom
            };
            if placement == Placement::Done {
                stack.is_artificial = frames[0].sp.is_some_and(|sp| A::ARTIFICIAL.range.contains(&sp));
                A::fill(&mut stack, frames, outline, space, request);
            }
        }
        A::finish(&mut stack, pc, space);
        (stack, placement)
    }
}
