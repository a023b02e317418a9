//! Source lines from DWARF.

use std::sync::{Mutex, MutexGuard};

use object::Object;

use super::sections::{Reader, section};

/// A line of source code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLine {
    /// The path of the source file, as DWARF gives it.
    pub file: String,
    /// The line's number, counting from 1.
    pub line: u32,
}

/// The DWARF of one file. The context parses each unit on first use, so it needs a lock to be shared.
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
