//! The sections of an ELF file, by name and by kind.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use gimli::{EndianArcSlice, LittleEndian};
use object::{Object, ObjectSection, SectionKind};

use super::Image;

pub(super) type Reader = EndianArcSlice<LittleEndian>;

/// A section's bytes, uncompressed. A section that is absent or damaged is empty.
fn contents<'a>(file: &object::File<'a>, name: &str) -> Cow<'a, [u8]> {
    // The size that it claims is allocated at once. This is about the most that zlib can do.
    const BEST_RATIO: u64 = 1024;
    let packed = file.section_by_name(name).and_then(|section| section.compressed_data().ok());
    let packed = packed.filter(|packed| packed.uncompressed_size / BEST_RATIO <= packed.data.len() as u64);
    packed.and_then(|packed| packed.decompress().ok()).unwrap_or_default()
}

pub(super) fn section(file: &object::File<'_>, name: &str) -> Reader {
    Reader::new(Arc::from(&*contents(file, name)), LittleEndian)
}

impl Image {
    pub fn has_section(&self, name: &str) -> bool {
        self.object().is_some_and(|file| file.section_by_name(name).is_some())
    }

    /// The link-time addresses of its sections of code, other than the PLT.
    pub fn text(&self) -> Vec<Range<u64>> {
        let Some(file) = self.object() else { return Vec::new() };
        let text =
            file.sections().filter(|section| section.kind() == SectionKind::Text && section.name() != Ok(".plt"));
        let present = text.filter_map(|section| Some((section.address(), section.data().ok()?.len() as u64)));
        present.map(|(start, size)| start..start.saturating_add(size)).collect()
    }

    /// Returns the link-time addresses of its sections of variables.
    pub fn variables(&self) -> Vec<Range<u64>> {
        let Some(file) = self.object() else { return Vec::new() };
        let sections = file
            .sections()
            .filter(|section| matches!(section.kind(), SectionKind::Data | SectionKind::UninitializedData));
        sections.map(|section| section.address()..section.address().saturating_add(section.size())).collect()
    }

    /// Returns the file offsets of its sections of read-only data.
    pub fn constants(&self) -> Vec<Range<u64>> {
        let Some(file) = self.object() else { return Vec::new() };
        let sections = file
            .sections()
            .filter(|section| matches!(section.kind(), SectionKind::ReadOnlyData | SectionKind::ReadOnlyString));
        sections
            .filter_map(|section| section.file_range())
            .map(|(start, size)| start..start.saturating_add(size))
            .collect()
    }

    /// Returns the most room that its thread-local variables can take, with their alignment.
    pub fn thread_local_size(&self) -> u64 {
        let Some(file) = self.object() else { return 0 };
        let sections = file
            .sections()
            .filter(|section| matches!(section.kind(), SectionKind::Tls | SectionKind::UninitializedTls));
        sections.map(|section| section.size().saturating_add(section.align()).min(1 << 32)).sum()
    }

    pub fn debug_frame(&self) -> Vec<u8> {
        self.object().map(|file| contents(&file, ".debug_frame").into()).unwrap_or_default()
    }
}
