//! Which of the unwind tables that we have added to files the client really has.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use etmdb_image::Image;

use super::layouts::UnwinderLayouts;

/// The files that a client has opened for their symbols, and the frame layouts that follow from them.
///
/// A client keeps open the files whose symbols it uses. One that it has a copy of, it opens only to compare build IDs.
#[derive(Default)]
pub struct SymbolFiles {
    layouts: UnwinderLayouts,
    offers: Vec<Offer>,
    kept: HashSet<PathBuf>,
    /// How many files have been offered. Frames that were built before the last are stale.
    generation: u64,
}

/// A file that the client has opened, and may or may not use.
struct Offer {
    path: PathBuf,
    /// The loaded images that this file is a copy of, if we have added unwind tables or symbols to it.
    images: Vec<Arc<Image>>,
    is_open: Weak<()>,
}

impl SymbolFiles {
    /// Returns a copy of an image with the unwind tables that it lacks, and with function bounds if they are wanted.
    pub fn supplement(&mut self, image: &Arc<Image>, with_bounds: bool) -> Option<Vec<u8>> {
        self.layouts.supplement(image, with_bounds)
    }

    /// Notes that the client has opened a file, which has the supplements of these images. The caller must hold the
    /// result for as long as the file is open.
    pub fn offer(&mut self, path: &Path, images: Vec<Arc<Image>>) -> Rc<()> {
        let is_open = Rc::new(());
        self.offers.push(Offer { path: path.into(), images, is_open: Rc::downgrade(&is_open) });
        self.generation += 1;
        is_open
    }

    /// Takes the offered files that are still open to be in use, and the others to have been declined.
    pub fn settle(&mut self) {
        // A file that is kept stays so, however often it is opened besides.
        self.offers.sort_by_key(|offer| offer.is_open.strong_count() == 0);
        for Offer { path, images, is_open } in self.offers.drain(..) {
            if is_open.strong_count() > 0 {
                self.kept.insert(path);
                self.layouts.keep_supplements(images);
            } else {
                self.layouts.withdraw_supplements(&images);
            }
        }
    }

    /// Whether the client has taken its symbols for this file from us.
    pub fn is_kept(&self, path: &Path) -> bool {
        self.kept.contains(path)
    }

    /// Returns what holds for the same client's next process: only the names of the files that it has kept.
    pub fn for_next_process(&self) -> Self {
        Self { kept: self.kept.clone(), ..Self::default() }
    }

    pub(super) fn layouts(&mut self) -> &mut UnwinderLayouts {
        &mut self.layouts
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation
    }
}
