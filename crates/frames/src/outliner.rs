//! Finds the pc, the code and the outline at a position, from which frames are built.

use etmdb_core::Architecture;
use etmdb_decode::Place;
use etmdb_history::{Cursor, History, Position};
use etmdb_image::AddressSpace;

use crate::anchors::Anchors;
use crate::arch::Arch;
use crate::dispatch::with_arch;
use crate::outline::{CodeVersion, Outline};

/// Returns what `build` makes of the pc, the code and an outline of at least the `reach` innermost calls at a position.
/// Returns `None` if the pc there is not known.
///
/// `build` must return `None` for a [`Placement::BadCut`](crate::placing::Placement::BadCut), and is then given a whole
/// outline. `layouts` is a number that changes whenever the layouts that it uses do, or `None` for the true ones.
pub fn build_at<T>(
    cursor: &mut Cursor,
    (history, position): (&History, Position),
    anchors: &mut Anchors,
    architecture: Architecture,
    layouts: Option<u64>,
    reach: usize,
    mut build: impl FnMut(Place, &AddressSpace, Outline<'_>) -> Option<T>,
) -> Option<T> {
    let address = cursor.pc(history, position)?;
    let space = history.space_at(position)?;
    let isa = cursor.isa(history, position).or(with_arch!(architecture, A => A::ONLY_ISA))?;
    let code = CodeVersion { space: space.version(), layouts };
    [reach, usize::MAX].into_iter().find_map(|reach| {
        let mut outline = anchors.outline(cursor, (history, position), code, reach);
        outline.end_at_debugger(space);
        build(Place { address, isa }, space, outline)
    })
}
