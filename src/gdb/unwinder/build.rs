//! Makes the synthetic stack of some activations, in any architecture.

use etmdb_decode::Place;
use etmdb_frames::placing::{Activation, Arch, Fallback, Layout, Outline, Placement, place};
use etmdb_image::AddressSpace;

use super::request::UnwindRequest;
use super::stack::SyntheticStack;

/// An architecture in which an unwinder can be led along a call stack.
pub(super) trait SyntheticArch: Arch {
    /// A frame as the unwinder will take it to be.
    type FrameView: Layout;
    /// Where frames go when their real places cannot be proven.
    const ARTIFICIAL: Fallback;

    /// Returns whether the process leaves the artificial stack's addresses free.
    fn has_artificial_stack(space: &AddressSpace) -> bool;

    /// Returns whether a view lags behind the instructions of a prologue or an epilogue.
    fn lags(view: &Self::FrameView) -> bool;

    /// Adapts the view of the innermost frame, which is at `pc`, to the client.
    fn suit_client(view: &mut Self::FrameView, pc: Place, space: &AddressSpace, request: UnwindRequest);

    /// Sets the registers and slots that lead the unwinder through frames that have been placed. There is at least one.
    fn fill(
        stack: &mut SyntheticStack,
        frames: &mut [Activation<Self::FrameView>],
        outline: &Outline<'_>,
        space: &AddressSpace,
        request: UnwindRequest,
    );

    /// Sets the pc, and whatever else the client needs even if no frame could be placed.
    fn finish(stack: &mut SyntheticStack, pc: Place, space: &AddressSpace);
}

/// Places the activations of a thread that is at `pc`, and returns their stack with the outcome of placing them.
pub(super) fn build_stack<A: SyntheticArch>(
    pc: Place,
    frames: &mut [Activation<A::FrameView>],
    outline: &mut Outline<'_>,
    space: &AddressSpace,
    request: UnwindRequest,
) -> (SyntheticStack, Placement) {
    let mut stack = SyntheticStack::new(A::WORD_SIZE);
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
