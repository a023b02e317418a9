//! Libraries that Android maps straight out of an APK, which is a zip file that stores them uncompressed.
//!
//! Such a library is named as Android's linker names it: `base.apk!/lib/arm64-v8a/libgame.so`.

use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rawzip::{CompressionMethod, ZipArchive};

use super::map_file;

const SEPARATOR: &[u8] = b"!/";

/// An uncompressed library in an APK.
pub struct Library {
    /// Its name, which begins with the APK's.
    pub path: PathBuf,
    /// Where its bytes are in the APK.
    pub range: Range<usize>,
}

/// Returns the libraries in the APK that has this name and these bytes. There are none in any other kind of file.
pub fn libraries(path: &Path, bytes: &[u8]) -> Vec<Library> {
    let Ok(archive) = ZipArchive::from_slice(bytes) else { return Vec::new() };
    let (mut entries, mut found) = (archive.entries(), Vec::new());
    while let Ok(Some(entry)) = entries.next_entry() {
        if entry.compression_method() == CompressionMethod::STORE
            && let Ok(stored) = archive.get_entry(entry.wayfinder())
            && stored.data().starts_with(&object::elf::ELFMAG)
        {
            let name = [path.as_os_str().as_bytes(), SEPARATOR, entry.file_path().as_ref()].concat();
            let (start, end) = stored.compressed_data_range();
            found.push(Library { path: OsStr::from_bytes(&name).into(), range: start as usize..end as usize });
        }
    }
    found
}

/// Returns the APK in a library's name, if that is the name of such a library.
pub fn archive_of(path: &Path) -> Option<&Path> {
    let name = path.as_os_str().as_bytes();
    let end = name.windows(SEPARATOR.len()).position(|window| window == SEPARATOR)?;
    Some(Path::new(OsStr::from_bytes(&name[..end])))
}

/// Returns the bytes of a library in an APK, or `None` if the path does not name one.
pub fn read(path: &Path) -> Option<io::Result<Bytes>> {
    let archive = archive_of(path).filter(|archive| archive.is_file())?;
    Some(map_file(archive).and_then(|bytes| {
        let library = libraries(archive, &bytes).into_iter().find(|library| library.path == path);
        let library = library.ok_or_else(|| io::Error::other("the APK has no uncompressed library of that name"))?;
        Ok(bytes.slice(library.range))
    }))
}
