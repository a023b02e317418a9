//! The sections of an ELF file, as bytes and as DWARF readers.

use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

use gimli::{EndianArcSlice, LittleEndian};
use object::{Object, ObjectSection};

pub(super) type Reader = EndianArcSlice<LittleEndian>;

/// How many times its size a section may unpack to. This is about the most that zlib can do.
const BEST_RATIO: u64 = 1024;

/// Returns a section's bytes, uncompressed. A section that is absent or damaged is empty.
pub(super) fn contents<'a>(file: &object::File<'a>, name: &str) -> Cow<'a, [u8]> {
    // The size that it claims is allocated at once.
    let packed = file.section_by_name(name).and_then(|section| section.compressed_data().ok());
    let packed = packed.filter(|packed| packed.uncompressed_size / BEST_RATIO <= packed.data.len() as u64);
    packed.and_then(|packed| packed.decompress().ok()).unwrap_or_default()
}

pub(super) fn section(file: &object::File<'_>, name: &str) -> Reader {
    Reader::new(Arc::from(&*contents(file, name)), LittleEndian)
}

/// Returns the ELF file that is packed in `.gnu_debugdata`. It is empty if that is absent or damaged.
pub(super) fn mini_debug_info(file: &object::File<'_>) -> Vec<u8> {
    const MOST_KIB: u32 = 128 << 10;
    let (packed, mut bytes) = (contents(file, ".gnu_debugdata"), Vec::new());
    let reader = lzma_rust2::XzReader::new_mem_limit(&*packed, false, MOST_KIB);
    if reader.take(packed.len() as u64 * BEST_RATIO).read_to_end(&mut bytes).is_err() {
        bytes.clear();
    }
    bytes
}
