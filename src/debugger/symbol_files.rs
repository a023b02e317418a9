//! The files from which GDB takes its symbols, with the bounds and unwind tables that they lack.

use std::io::{
    Cursor, Read, Seek, SeekFrom, {self},
};
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use etmdb_core::OpenFile;
use etmdb_image::Image;
use gdbstub_target::Result;

use super::{Debugger, Subject};

/// A file that GDB has opened, and may or may not use.
///
/// GDB keeps open the files whose symbols it uses. One that it has a copy of, it only opens to compare build IDs.
pub(super) struct Offer {
    path: PathBuf,
    /// The loaded images that this file is a copy of, if we have added unwind tables or symbols to it.
    images: Vec<Arc<Image>>,
    is_open: Weak<()>,
}

struct SymbolFile {
    file: Box<dyn OpenFile>,
    _is_open: Rc<()>,
}

impl Read for SymbolFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer)
    }
}

impl Seek for SymbolFile {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

impl Debugger {
    pub(super) fn open_supplemented(&mut self, path: &Path) -> Result<Box<dyn OpenFile>> {
        let mut file = self.open(path)?;
        // GDB's name for a library may be a link, so know the file by its size and its headers, which hold the build ID.
        let mut start = Vec::new();
        let Ok(size @ 1..) = file.seek(SeekFrom::End(0)) else { return Ok(file) };
        file.rewind()?;
        file.by_ref().take(4096).read_to_end(&mut start)?;
        let latest = self.latest_code(self.current);
        let loaded = self.client.past_libraries.iter().chain(latest.modules()).map(|module| &module.image);
        let mut images = Vec::new();
        for image in loaded.filter(|image| image.bytes.len() as u64 == size && image.bytes.starts_with(&start)) {
            // On a live machine, a debug link usually leads somewhere.
            let with_bounds = matches!(self.subject, Subject::File(_)) || !image.has_section(".gnu_debuglink");
            if let Some(bytes) = self.layouts.supplement(image, with_bounds) {
                file = Box::new(Cursor::new(bytes));
                images.push(image.clone());
            }
        }
        self.frames = None;
        let is_open = Rc::new(());
        self.client.offers.push(Offer { path: path.into(), images, is_open: Rc::downgrade(&is_open) });
        Ok(Box::new(SymbolFile { file, _is_open: is_open }))
    }

    /// Takes note of which of the files that GDB has opened it has kept.
    pub(super) fn settle_offers(&mut self) {
        let mut offers = std::mem::take(&mut self.client.offers);
        // A file that is kept stays so, however often it is opened besides.
        offers.sort_by_key(|offer| offer.is_open.strong_count() == 0);
        for Offer { path, images, is_open } in offers {
            if is_open.strong_count() > 0 {
                self.client.finish.note_symbol_file(&path);
                self.layouts.keep_supplements(images);
            } else {
                self.layouts.withdraw_supplements(&images);
            }
        }
    }
}
