//! One ELF file: its segments, and its symbols and lines on demand.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bytes::Bytes;
use object::{Object, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};

use super::demangle::demangle;
use super::lines::Lines;
use super::sections::{contents, mini_debug_info};
use super::symbols::Symbols;
use super::unwind::UnwindTables;
use super::{Headers, ImageError, Saved, apk, append32, append64, map_file};

/// One ELF file. Its symbols, lines and unwind tables are read on first use.
pub struct Image {
    /// The file's name on the traced machine, which is also the name that a debugger is given.
    pub path: PathBuf,
    /// The whole file.
    pub bytes: Bytes,
    /// What its ELF and program headers say.
    pub headers: Headers,
    /// A separate file with the symbols and lines that were stripped from this one.
    pub debug_file: Option<Bytes>,
    /// The ELF file in `.gnu_debugdata`, where Android and Fedora keep the names of local functions.
    mini_debug_info: OnceLock<Vec<u8>>,
    symbols: OnceLock<Symbols>,
    lines: OnceLock<Option<Lines>>,
    unwind: OnceLock<Option<UnwindTables>>,
}

impl Image {
    /// Reads the file at `path`. That may be a library in an APK, as `base.apk!/lib/arm64-v8a/libgame.so`.
    pub fn open(path: &Path) -> Result<Self, ImageError> {
        let bytes = apk::read(path)
            .unwrap_or_else(|| map_file(path))
            .map_err(|cause| ImageError::Unreadable { path: path.into(), cause })?;
        Self::parse(path.into(), bytes)
    }

    /// Makes an image of a file's bytes. `path` only names it.
    pub fn parse(path: PathBuf, bytes: Bytes) -> Result<Self, ImageError> {
        match Headers::parse(&bytes) {
            Ok(headers) => Ok(Self {
                path,
                bytes,
                headers,
                debug_file: None,
                mini_debug_info: OnceLock::new(),
                symbols: OnceLock::new(),
                lines: OnceLock::new(),
                unwind: OnceLock::new(),
            }),
            Err(cause) => Err(ImageError::NotElf { path, cause }),
        }
    }

    /// Returns the image under another path.
    pub fn renamed(self, path: PathBuf) -> Self {
        Self { path, ..self }
    }

    /// Returns the image with `debug` as its separate debug file.
    pub fn with_debug_file(self, debug: Option<Image>) -> Self {
        Self { debug_file: debug.map(|debug| debug.bytes), symbols: OnceLock::new(), lines: OnceLock::new(), ..self }
    }

    /// Whether the file is for AArch64 or 32-bit Arm.
    pub fn is_arm(&self) -> bool {
        matches!(self.headers.architecture, object::Architecture::Aarch64 | object::Architecture::Arm)
    }

    /// Whether the file has this build ID. Only 20 bytes count: perf keeps that many, and may pad a shorter ID with
    /// zeros.
    pub fn has_build_id(&self, id: &[u8]) -> bool {
        let padded = |id: &[u8]| std::array::from_fn::<u8, 20, _>(|index| id.get(index).copied().unwrap_or(0));
        self.headers.build_id.as_ref().is_some_and(|own| padded(own) == padded(id))
    }

    /// Whether the file holds its code. A separate debug file has the build ID and the headers of its program, but not
    /// the code.
    pub fn has_code(&self) -> bool {
        let is_hollow =
            |file: object::File<'_>| file.section_by_name(".text").is_some_and(|s| s.file_range().is_none());
        !self.object().is_some_and(is_hollow)
    }

    /// Whether the file itself has DWARF line tables.
    pub fn has_debug_info(&self) -> bool {
        self.object().is_some_and(|file| file.section_by_name(".debug_line").is_some())
    }

    /// Returns the name and the CRC-32 of its separate debug file.
    pub fn debug_link(&self) -> Option<(OsString, u32)> {
        let (name, checksum) = self.object()?.gnu_debuglink().ok()??;
        Some((Path::new(OsStr::from_bytes(name)).file_name()?.into(), checksum))
    }

    /// Returns the link-time address of the start of the file, which is where a loader's first mapping begins.
    pub fn base(&self) -> u64 {
        self.headers.segments.first().map_or(0, |first| first.address.wrapping_sub(first.file_range.start as u64))
    }

    /// Returns the bias that puts the code at `file_offset` at `address`, as an executable mapping does.
    pub fn bias_for(&self, address: etmdb_core::Address, file_offset: u64) -> Option<u64> {
        // A mapping starts on a page boundary, so it may start before its segment does.
        let segments = &self.headers.segments;
        let segment = segments.iter().find(|s| s.executable && file_offset < s.file_range.end as u64)?;
        let linked = segment.address.wrapping_sub(segment.file_range.start as u64).wrapping_add(file_offset);
        Some(address.0.wrapping_sub(linked))
    }

    /// Returns the link-time address of the symbol with this name.
    pub fn symbol_address(&self, name: &str) -> Option<u64> {
        let file = self.object()?;
        let mut all = file.dynamic_symbols().chain(file.symbols());
        all.find(|symbol| !symbol.is_undefined() && symbol.name() == Ok(name)).map(|symbol| symbol.address())
    }

    /// Returns the link-time address of each function symbol that `classify` knows by its mangled name, with its answer.
    /// An address comes once for each of its names.
    pub fn find_functions<T>(&self, classify: impl Fn(&str) -> Option<T>) -> Vec<(u64, T)> {
        let files = [self.object(), self.symbol_object()];
        let symbols = files.iter().flatten().flat_map(|file| file.symbols().chain(file.dynamic_symbols()));
        let functions = symbols.filter(|symbol| symbol.kind() == SymbolKind::Text && !symbol.is_undefined());
        functions.filter_map(|symbol| Some((symbol.address(), classify(symbol.name().ok()?)?))).collect()
    }

    /// Returns the name of the variable that holds a link-time address, and how far into it that is.
    pub fn variable_at(&self, address: u64) -> Option<(String, u64)> {
        let files = [self.object(), self.symbol_object()];
        let symbols = files.iter().flatten().flat_map(|file| file.symbols().chain(file.dynamic_symbols()));
        let mut variables = symbols.filter(|symbol| symbol.kind() == SymbolKind::Data && !symbol.is_undefined());
        let symbol = variables.find(|symbol| address.wrapping_sub(symbol.address()) < symbol.size())?;
        Some((demangle(symbol.name().ok()?).into_owned(), address - symbol.address()))
    }

    /// Returns the link-time ranges of the functions with this name, and of the parts that a compiler has split from
    /// them.
    pub fn functions_named(&self, name: &str) -> Vec<Range<u64>> {
        let alias = self.symbol_address(name).and_then(|address| self.symbols().at(address));
        let mut ranges: Vec<_> = self.symbols().named(name).chain(alias).map(|symbol| symbol.range.clone()).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup();
        ranges
    }

    /// Returns the values of its function symbols. In 32-bit Arm, bit 0 says that the code is T32.
    pub fn function_addresses(&self) -> BTreeSet<u64> {
        let Some(file) = self.object() else { return BTreeSet::new() };
        let symbols = file.symbols().chain(file.dynamic_symbols());
        let functions = symbols.filter(|symbol| symbol.kind() == SymbolKind::Text && !symbol.is_undefined());
        functions.map(|symbol| symbol.address()).collect()
    }

    /// Returns the link-time bounds of the functions that have an unwind table.
    pub fn described_functions(&self) -> Vec<Range<u64>> {
        self.unwind().into_iter().flat_map(|tables| tables.functions()).collect()
    }

    /// Whether its `.debug_frame` describes the function at a link-time address.
    pub fn is_in_debug_frame(&self, address: u64) -> bool {
        self.unwind().is_some_and(|tables| tables.is_in_debug_frame(address))
    }

    /// Returns where the unwind table puts the caller's values of some registers, given by their DWARF numbers.
    pub fn saved_registers<const N: usize>(&self, address: u64, numbers: [u16; N]) -> Option<[Saved; N]> {
        self.unwind()?.saved(address, numbers)
    }

    /// Whether the file has a section with this name.
    pub fn has_section(&self, name: &str) -> bool {
        self.object().is_some_and(|file| file.section_by_name(name).is_some())
    }

    /// Returns the link-time addresses of its sections of code, other than the PLT.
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

    /// Returns the uncompressed `.debug_frame`, which is empty if the file has none.
    pub fn debug_frame(&self) -> Vec<u8> {
        self.object().map(|file| contents(&file, ".debug_frame").into()).unwrap_or_default()
    }

    /// Returns a copy of a 64-bit file with two sections added, for a debugger that needs them: a symbol table that
    /// calls each range of `nameless` "??", and a `.debug_frame`. Either is left out if it would be empty.
    ///
    /// The file must not have a symbol table already, and loses any `.debug_frame` that it had.
    pub fn appended(&self, nameless: &[Range<u64>], debug_frame: &[u8]) -> Option<Vec<u8>> {
        append64::append_sections(&self.bytes, nameless, debug_frame)
    }

    /// Returns a copy of a 32-bit file with another `.debug_frame`. All that it had stays where it was.
    pub fn with_debug_frame_32(&self, debug_frame: &[u8]) -> Option<Vec<u8>> {
        append32::replace_debug_frame(&self.bytes, debug_frame)
    }

    fn object(&self) -> Option<object::File<'_>> {
        object::File::parse(&*self.bytes).ok()
    }

    fn debug_object(&self) -> Option<object::File<'_>> {
        object::File::parse(&**self.debug_file.as_ref()?).ok()
    }

    /// Returns the ELF file that has the symbols which were stripped from this one. It is empty if there is none.
    fn symbol_bytes(&self) -> &[u8] {
        let unpack = || self.object().map(|file| mini_debug_info(&file)).unwrap_or_default();
        self.debug_file.as_deref().unwrap_or_else(|| self.mini_debug_info.get_or_init(unpack))
    }

    fn symbol_object(&self) -> Option<object::File<'_>> {
        object::File::parse(self.symbol_bytes()).ok()
    }

    pub(super) fn symbols(&self) -> &Symbols {
        let read =
            |file| Symbols::read(&file, self.symbol_object().as_ref(), self.bytes.len() + self.symbol_bytes().len());
        self.symbols.get_or_init(|| self.object().map(read).unwrap_or_default())
    }

    pub(super) fn unwind(&self) -> Option<&UnwindTables> {
        self.unwind.get_or_init(|| self.object().map(|file| UnwindTables::read(&file))).as_ref()
    }

    pub(super) fn lines(&self) -> Option<&Lines> {
        self.lines.get_or_init(|| Lines::read(&self.debug_object().or_else(|| self.object())?)).as_ref()
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

/// Returns bytes in hex, as tools write a build ID.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
