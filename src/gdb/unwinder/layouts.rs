//! The views that GDB will take of frames in every architecture, which depend on the files that it has been given.

use std::sync::Arc;

use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_frames::placing::aarch32::AArch32;
use etmdb_frames::placing::aarch64::{AArch64, instruction_of};
use etmdb_frames::placing::{Arch, LayoutSource, Pause, Site};
use etmdb_image::{AddressSpace, Image};
use object::Architecture;

use super::{aarch64, arm};

/// The layouts of frames as an unwinder will take them to be, cached by version of the code.
#[derive(Default)]
pub struct UnwinderLayouts {
    aarch64: aarch64::view::FrameViews,
    arm: arm::view::FrameViews,
    /// A number that changes when GDB is given a file with tables of our making, and the layouts with it.
    generation: u64,
    /// The files whose supplements GDB is known to use.
    kept: Vec<Arc<Image>>,
}

impl UnwinderLayouts {
    /// Returns a copy of a file with the tables that it lacks, or `None` if it lacks nothing. From now on, frames suit
    /// a GDB that has read that copy.
    ///
    /// `with_bounds` adds symbols, which would hide the real ones in a separate file from GDB's disassembly.
    pub fn supplement(&mut self, image: &Arc<Image>, with_bounds: bool) -> Option<Vec<u8>> {
        let bytes = match image.headers.architecture {
            Architecture::Aarch64 => aarch64::supplement::supplement(&mut self.aarch64, image, with_bounds)?,
            Architecture::Arm => arm::supplement::supplement(&mut self.arm, image)?,
            _ => return None,
        };
        self.generation += 1;
        Some(bytes)
    }

    /// Notes that GDB uses the supplements of these files, so that they are never withdrawn.
    pub fn keep_supplements(&mut self, images: Vec<Arc<Image>>) {
        self.kept.extend(images);
    }

    /// Makes frames suit a GDB that has not read the supplements of these files, unless it has kept them before.
    pub fn withdraw_supplements(&mut self, images: &[Arc<Image>]) {
        for image in images.iter().filter(|image| !self.kept.iter().any(|kept| Arc::ptr_eq(kept, image))) {
            self.aarch64.withdraw(image);
            self.arm.withdraw(image);
            self.generation += 1;
        }
    }

    /// Returns a number that changes whenever the layouts do.
    pub(super) fn generation(&self) -> u64 {
        self.generation
    }
}

impl LayoutSource<AArch64> for UnwinderLayouts {
    type Layout = aarch64::view::FrameView;
    const UNKNOWN_TRAMPOLINE: Place = Place { address: aarch64::addresses::ARTIFICIAL_TRAMPOLINE, isa: Isa::A64 };

    fn layout(&mut self, space: &AddressSpace, site: Site) -> Self::Layout {
        // No table describes a trampoline's own frame, wherever the trampoline is.
        let is_trampoline = site.pause == Pause::InHandler;
        let pc = if is_trampoline { aarch64::addresses::ARTIFICIAL_TRAMPOLINE } else { instruction_of(site) };
        self.aarch64.at(space, pc, site.caller.map(|caller| caller.address))
    }

    fn exact_state(&mut self, space: &AddressSpace, site: Site) -> Option<<AArch64 as Arch>::State> {
        let view = LayoutSource::<AArch64>::layout(self, space, site);
        // A view that lags is not the real frame.
        view.real.is_none().then_some(view.state)
    }
}

impl LayoutSource<AArch32> for UnwinderLayouts {
    type Layout = arm::view::FrameView;
    const UNKNOWN_TRAMPOLINE: Place = arm::addresses::ARTIFICIAL_TRAMPOLINE;

    fn layout(&mut self, space: &AddressSpace, site: Site) -> Self::Layout {
        self.arm.at(space, site)
    }

    fn exact_state(&mut self, space: &AddressSpace, site: Site) -> Option<<AArch32 as Arch>::State> {
        Some(self.arm.at(space, site).real)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_supplement_makes_the_known_frames_stale_in_both_architectures() {
        for triple in ["aarch64-linux-gnu", "arm-linux-gnueabihf"] {
            let image = Arc::new(Image::open(format!("/usr/{triple}/lib/libc.so.6").as_ref()).unwrap());
            let mut layouts = UnwinderLayouts::default();
            assert!(layouts.supplement(&image, true).is_some() && layouts.generation == 1, "{triple}");
        }
    }
}
