//! The shape of a frame at one instruction, in terms that all architectures share. Offsets are from the CFA.

use etmdb_image::Saved;

/// What has become of a register that unwinding depends on: a frame pointer, or the link register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracked {
    /// Where the caller's value is.
    pub saved: Saved,
    /// Whether the register still holds that value, which it may do after it has been saved.
    pub is_intact: bool,
    /// What the register holds, if that is the CFA plus a known offset.
    pub points: Option<i64>,
}

impl Tracked {
    /// A register that is as the caller left it.
    pub const UNTOUCHED: Self = Self { saved: Saved::InPlace, is_intact: true, points: None };
    /// A register of which nothing is known.
    pub const UNKNOWN: Self = Self { saved: Saved::Elsewhere, is_intact: false, points: None };
}

/// The index of the link register among the tracked registers. The frame pointers come before it.
pub const LINK: usize = 2;

/// The values of the tracked registers in one frame, as far as they are known.
pub type TrackedValues = [Option<u64>; 3];

/// All that the placer needs to know of a frame.
#[derive(Clone, Copy)]
pub struct Shape {
    /// The offset of the stack pointer.
    pub sp: Option<i64>,
    /// An offset that lies inside the frame, even if the frame's size is not known.
    pub inside: i64,
    /// Up to two frame pointers, and then the link register.
    pub registers: [Tracked; 3],
}

impl Shape {
    /// The shape of a frame of which nothing is known.
    pub const UNKNOWN: Self = Self { sp: None, inside: 0, registers: [Tracked::UNKNOWN; 3] };
}

/// A description of a frame at one instruction.
pub trait Layout: Copy {
    /// Returns the shape by which the frame is placed.
    fn shape(&self) -> Shape;

    /// Returns whether the frame has to be built even if it lies deep in the stack.
    fn must_be_built(&self) -> bool {
        false
    }
}
