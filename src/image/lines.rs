//! Source lines from DWARF.

use std::borrow::Cow;
use std::sync::{Arc, Mutex, MutexGuard};

use gimli::{EndianArcSlice, LittleEndian};
use object::{Object, ObjectSection};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLine {
    pub file: String,
    pub line: u32,
}

pub(super) type Reader = EndianArcSlice<LittleEndian>;

/// A section's bytes, uncompressed. A section that is absent or damaged is empty.
pub(super) fn contents<'a>(file: &object::File<'a>, name: &str) -> Cow<'a, [u8]> {
    // The size that it claims is allocated at once. This is about the most that zlib can do.
    const BEST_RATIO: u64 = 1024;
    let packed = file.section_by_name(name).and_then(|section| section.compressed_data().ok());
    let packed = packed.filter(|packed| packed.uncompressed_size / BEST_RATIO <= packed.data.len() as u64);
    packed.and_then(|packed| packed.decompress().ok()).unwrap_or_default()
}

pub(super) fn section(file: &object::File<'_>, name: &str) -> Reader {
    Reader::new(Arc::from(&*contents(file, name)), LittleEndian)
}

/// The context parses each unit on first use, so it needs a lock to be shared.
pub(super) struct Lines(Mutex<addr2line::Context<Reader>>);

impl Lines {
    pub fn read(file: &object::File<'_>) -> Option<Self> {
        file.section_by_name(".debug_line")?;
        let dwarf = gimli::Dwarf::load(|id| Ok::<_, gimli::Error>(section(file, id.name()))).ok()?;
        Some(Self(Mutex::new(addr2line::Context::from_dwarf(dwarf).ok()?)))
    }

    pub fn context(&self) -> Option<MutexGuard<'_, addr2line::Context<Reader>>> {
        self.0.lock().ok()
    }

    pub fn at(&self, address: u64) -> Option<SourceLine> {
        let context = self.context()?;
        let location = context.find_location(address).ok()??;
        Some(SourceLine { file: location.file?.to_owned(), line: location.line? })
    }
}
