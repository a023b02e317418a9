//! Gives a mapping of an APK the name of the library that it is of, as simpleperf itself does where it can.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use etmdb_image::{apk, map_file};

use super::records::Mmap;

/// The libraries in each APK that has been looked for.
pub struct Apks<'a> {
    sysroot: Option<&'a Path>,
    libraries: HashMap<PathBuf, Vec<apk::Library>>,
}

impl<'a> Apks<'a> {
    pub fn new(sysroot: Option<&'a Path>) -> Self {
        Self { sysroot, libraries: HashMap::new() }
    }

    /// Turns a mapping of an APK that is on this machine into one of its library. Any other stays as it is.
    pub fn resolve(&mut self, mmap: &mut Mmap) {
        if mmap.path.extension().is_none_or(|extension| extension != "apk") {
            return;
        }
        let libraries = self.libraries.entry(mmap.path.clone()).or_insert_with_key(|path| {
            let here = self.sysroot.unwrap_or(Path::new("/")).join(path.strip_prefix("/").unwrap_or(path));
            apk::libraries(path, &map_file(&here).unwrap_or_default())
        });
        let offset = usize::try_from(mmap.offset).unwrap_or(usize::MAX);
        if let Some(library) = libraries.iter().find(|library| library.range.contains(&offset)) {
            mmap.path.clone_from(&library.path);
            mmap.offset -= library.range.start as u64;
            mmap.inode = None;
        }
    }
}
