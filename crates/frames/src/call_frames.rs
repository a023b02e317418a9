//! What is really known of the frames on a call stack.

use etmdb_core::{Address, Architecture};
use etmdb_decode::Place;
use etmdb_history::{Cursor, History, Position, Stack};
use etmdb_image::{AddressSpace, Saved};

use crate::anchors::Anchors;
use crate::dispatch::with_arch;
use crate::layouts::TrueLayouts;
use crate::outline::Outline;
use crate::outliner::build_at;
use crate::placer::{Activation, Placement, activations, place};
use crate::shape::{LINK, Layout};

/// One frame. Whatever is not known is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallFrame {
    /// The next instruction that the frame will execute. Only a signal trampoline's can be unknown.
    pub pc: Option<Place>,
    /// The stack pointer at the entry of its function.
    pub cfa: Option<Address>,
    /// Its stack pointer.
    pub sp: Option<Address>,
    /// How many bytes it takes up, which may be known when its addresses are not.
    pub size: Option<u64>,
    /// Where it keeps its return address.
    pub return_slot: Saved,
    /// Whether its return address is known to have lasted until it was used, or to the end of history.
    pub is_checked: bool,
}

impl CallFrame {
    fn new<L: Layout>(frame: &Activation<L>) -> Self {
        let shape = frame.shape();
        Self {
            pc: frame.is_pc_known.then_some(frame.pc),
            cfa: frame.cfa,
            sp: frame.sp,
            size: shape.sp.and_then(|offset| u64::try_from(-offset).ok()),
            return_slot: shape.registers[LINK].saved,
            is_checked: frame.is_checked,
        }
    }
}

/// The frames of one thread at one position.
pub struct CallFrames {
    /// The frames, innermost first. There are none while the thread runs code of another architecture.
    pub frames: Vec<CallFrame>,
}

impl CallFrames {
    /// Returns at least the `reach` innermost frames at a position, or `None` if the pc there is not known.
    pub fn at(
        cursor: &mut Cursor,
        at: (&History, Position),
        anchors: &mut Anchors,
        layouts: &mut TrueLayouts,
        architecture: Architecture,
        reach: usize,
    ) -> Option<Self> {
        build_at(cursor, at, anchors, architecture, None, reach, |pc, space, outline| {
            Self::build(pc, outline, space, layouts, architecture)
        })
    }

    /// Returns all the frames of a thread that is at `pc`: those of `stack`, and those that the anchors show beyond it.
    pub fn of_stack(
        pc: Place,
        stack: &Stack,
        space: &AddressSpace,
        anchors: &mut Anchors,
        layouts: &mut TrueLayouts,
        architecture: Architecture,
    ) -> Self {
        let mut outline = anchors.whole_outline(stack);
        outline.end_at_debugger(space);
        Self::build(pc, outline, space, layouts, architecture).unwrap_or(Self { frames: Vec::new() })
    }

    /// Returns the frames of an outline, or `None` if that is cut where it cannot be.
    fn build(
        pc: Place,
        mut outline: Outline<'_>,
        space: &AddressSpace,
        layouts: &mut TrueLayouts,
        architecture: Architecture,
    ) -> Option<Self> {
        with_arch!(architecture, A => {
            let mut frames = activations::<A, _>(pc, &outline, space, layouts);
            if place::<A, _>(&mut frames, &mut outline, None) == Placement::BadCut {
                return None;
            }
            Some(Self { frames: frames.iter().map(CallFrame::new).collect() })
        })
    }

    /// Returns the thread's stack pointer, if that is known.
    pub fn stack_pointer(&self) -> Option<Address> {
        self.frames.first()?.sp
    }
}
