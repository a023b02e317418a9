//! The dumps of memory that a core's file lists, as mappings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::Address;
use etmdb_image::{Content, Image, Mapping, Module, map_file};

use super::error::SnapshotError;
use super::ini::IniFile;
use super::memory_spaces::MemorySpaces;
use crate::code_file::CodeFile;
use crate::limits::DUMPED_PIECES;

#[derive(Clone)]
enum DumpFile {
    Elf(Arc<Image>),
    Raw(Bytes),
    Missing,
}

/// Reads each dump once, however many cores list it.
pub struct Dumps<'a> {
    sysroot: Option<&'a Path>,
    files: BTreeMap<PathBuf, DumpFile>,
    /// The number of mappings that the cores so far have had.
    pieces: usize,
    notes: &'a mut Vec<String>,
}

impl<'a> Dumps<'a> {
    pub fn new(sysroot: Option<&'a Path>, notes: &'a mut Vec<String>) -> Self {
        Self { sysroot, files: BTreeMap::new(), pieces: 0, notes }
    }

    /// Returns the mappings of a core's dumps, each with the spaces in which it is seen.
    pub fn mappings(&mut self, core: &IniFile) -> Result<Vec<(MemorySpaces, Mapping)>, SnapshotError> {
        let mut mappings = Vec::new();
        for dump in core.sections().filter(|section| section.name.to_ascii_lowercase().starts_with("dump")) {
            let name = dump.require("file")?;
            let space = dump.get("space")?.unwrap_or("ANY");
            let spaces = MemorySpaces::named(space)
                .ok_or_else(|| SnapshotError::UnknownSpace { dump: name.into(), space: space.into() })?;
            let tagged = |mapping| (spaces, mapping);
            let start = Address(dump.require_number("address")?);
            let offset: usize = dump.number("offset")?.unwrap_or(0);
            let length = dump.number::<u64>("length")?.filter(|&length| length > 0);
            let range = start..Address(start.0.saturating_add(length.unwrap_or(u64::MAX)));
            let raw = |bytes: &Bytes| {
                Mapping::of_bytes(start, bytes.slice(offset.min(bytes.len())..)).clipped(range.clone()).map(tagged)
            };
            match self.file(core, name)? {
                // A whole ELF file gives symbols too, and says which of its bytes are constant. One that is linked at a
                // fixed address never moves.
                DumpFile::Elf(image) if offset == 0 && !image.headers.relocatable && start.0 != image.base() => {
                    mappings.extend(Module { bias: 0, image }.mappings().map(tagged));
                }
                DumpFile::Elf(image) if offset == 0 => {
                    let module = Module { bias: (start - image.base()).0, image };
                    mappings.extend(module.mappings().filter_map(|mapping| mapping.clipped(range.clone())).map(tagged));
                }
                DumpFile::Elf(image) => mappings.extend(raw(&image.bytes)),
                DumpFile::Raw(bytes) => mappings.extend(raw(&bytes)),
                DumpFile::Missing if length.is_some() => {
                    mappings.insert(0, tagged(Mapping { range, content: Content::Missing(name.into()), module: None }));
                }
                DumpFile::Missing => {}
            }
            DUMPED_PIECES.check("the snapshot", self.pieces + mappings.len())?;
        }
        self.pieces += mappings.len();
        Ok(mappings)
    }

    /// Returns the files that have been read.
    pub fn into_files(self) -> Vec<CodeFile> {
        let file = |(path, file): (PathBuf, DumpFile)| match file {
            DumpFile::Elf(image) => Some(CodeFile::of(&image)),
            DumpFile::Raw(bytes) => Some(CodeFile { name: path.to_string_lossy().into(), bytes }),
            DumpFile::Missing => None,
        };
        self.files.into_iter().filter_map(file).collect()
    }

    fn file(&mut self, core: &IniFile, name: &str) -> Result<DumpFile, SnapshotError> {
        let in_sysroot = self.sysroot.map(|root| root.join(name.trim_start_matches('/'))).filter(|path| path.exists());
        let path =
            in_sysroot.and_then(|path| std::path::absolute(path).ok()).map_or_else(|| core.neighbour(name), Ok)?;
        let file = self.files.entry(path.canonicalize().unwrap_or_else(|_| path.clone())).or_insert_with(|| {
            match map_file(&path) {
                Ok(bytes) => match Image::parse(path, bytes.clone()) {
                    Ok(image) if !image.headers.segments.is_empty() => DumpFile::Elf(Arc::new(image)),
                    _ => DumpFile::Raw(bytes),
                },
                Err(error) => {
                    self.notes.push(format!(
                        "The dump {name} cannot be read: {error}. Restore it, or give the code with --elf."
                    ));
                    DumpFile::Missing
                }
            }
        });
        Ok(file.clone())
    }
}
