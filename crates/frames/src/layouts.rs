//! The shapes of frames in both architectures, which depend on the files that GDB has been given.

use std::sync::Arc;

use etmdb_image::Image;
use object::Architecture;

use super::{aarch64, arm};

#[derive(Default)]
pub struct Layouts {
    pub(super) aarch64: aarch64::Layouts,
    pub(super) arm: arm::Layouts,
    /// Changes when GDB is given a file with tables of our making, and the layouts with it.
    pub(super) generation: u64,
    /// The files whose supplements GDB is known to use.
    kept: Vec<Arc<Image>>,
}

impl Layouts {
    /// The file with what it lacks, or `None` if it lacks nothing. From now on, frames suit a GDB that has read that.
    ///
    /// `with_bounds` adds symbols, which would hide the real ones in a separate file from GDB's disassembly.
    pub fn supplement(&mut self, image: &Arc<Image>, with_bounds: bool) -> Option<Vec<u8>> {
        let bytes = match image.headers.architecture {
            Architecture::Aarch64 => self.aarch64.supplement(image, with_bounds)?,
            Architecture::Arm => self.arm.supplement(image)?,
            _ => return None,
        };
        self.generation += 1;
        Some(bytes)
    }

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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_supplement_makes_the_known_frames_stale_in_both_architectures() {
        for triple in ["aarch64-linux-gnu", "arm-linux-gnueabihf"] {
            let image = Arc::new(Image::open(format!("/usr/{triple}/lib/libc.so.6").as_ref()).unwrap());
            let mut layouts = Layouts::default();
            assert!(layouts.supplement(&image, true).is_some() && layouts.generation == 1, "{triple}");
        }
    }
}
