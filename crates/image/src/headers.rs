//! The ELF header and the program headers of a file.

use std::ops::Range;
use std::path::PathBuf;

use object::read::elf::{ElfFile, FileHeader, ProgramHeader};
use object::{Endianness, FileKind, Object, elf};

/// A PT_LOAD program header, at its link-time address.
#[derive(Clone, Debug)]
pub struct LoadSegment {
    /// The address of its first byte.
    pub address: u64,
    /// Its size in memory, which may be more than in the file.
    pub memory_size: u64,
    /// Where its bytes are in the file. Cut short if the file is.
    pub file_range: Range<usize>,
    /// Whether it has PF_X.
    pub executable: bool,
    /// Whether it has PF_W.
    pub writable: bool,
}

/// What the ELF and program headers say. Addresses are link-time addresses.
#[derive(Clone, Debug)]
pub struct Headers {
    /// The machine that the file is for.
    pub architecture: object::Architecture,
    /// Whether the file can be loaded anywhere: a shared library or a PIE.
    pub relocatable: bool,
    /// The entry point.
    pub entry: u64,
    /// The loadable segments, in the file's order.
    pub segments: Vec<LoadSegment>,
    /// The address of the dynamic section.
    pub dynamic: Option<u64>,
    /// The dynamic linker that the program asks for.
    pub interpreter: Option<PathBuf>,
    /// The GNU build ID.
    pub build_id: Option<Vec<u8>>,
}

impl Headers {
    pub(super) fn parse(bytes: &[u8]) -> object::Result<Self> {
        match FileKind::parse(bytes) {
            Ok(FileKind::Elf32) => headers::<elf::FileHeader32<Endianness>>(bytes),
            _ => headers::<elf::FileHeader64<Endianness>>(bytes),
        }
    }
}

/// Parses the headers. It needs no section headers, so a dump which stops before those still loads.
fn headers<Elf: FileHeader<Endian = Endianness>>(bytes: &[u8]) -> object::Result<Headers> {
    let header = Elf::parse(bytes)?;
    let endian = header.endian()?;
    let mut headers = Headers {
        architecture: ElfFile::<Elf>::parse(bytes).map_or(object::Architecture::Unknown, |file| file.architecture()),
        relocatable: header.e_type(endian) == elf::ET_DYN,
        entry: header.e_entry(endian).into(),
        segments: Vec::new(),
        dynamic: None,
        interpreter: None,
        build_id: None,
    };
    match header.e_machine(endian) {
        elf::EM_AARCH64 => headers.architecture = object::Architecture::Aarch64,
        elf::EM_ARM => headers.architecture = object::Architecture::Arm,
        _ => {}
    }
    let mut unread = bytes.len() as u64;
    for program in header.program_headers(endian, bytes)? {
        let (offset, size) = program.file_range(endian);
        // Damaged headers could each have the whole file read again.
        if [elf::PT_NOTE, elf::PT_INTERP].contains(&program.p_type(endian)) {
            let Some(rest) = unread.checked_sub(size) else { continue };
            unread = rest;
        }
        let in_file = |offset: u64| offset.min(bytes.len() as u64) as usize;
        match program.p_type(endian) {
            elf::PT_LOAD => headers.segments.push(LoadSegment {
                address: program.p_vaddr(endian).into(),
                memory_size: program.p_memsz(endian).into(),
                file_range: in_file(offset)..in_file(offset.saturating_add(size)),
                executable: program.p_flags(endian).contains(elf::PF_X),
                writable: program.p_flags(endian).contains(elf::PF_W),
            }),
            elf::PT_DYNAMIC => headers.dynamic = Some(program.p_vaddr(endian).into()),
            _ => {}
        }
        if let Ok(Some(name)) = program.interpreter(endian, bytes) {
            headers.interpreter = Some(String::from_utf8_lossy(name).as_ref().into());
        }
        if let Ok(Some(mut notes)) = program.notes(endian, bytes) {
            while let Ok(Some(note)) = notes.next() {
                if note.name() == elf::ELF_NOTE_GNU && note.n_type(endian) == elf::NT_GNU_BUILD_ID {
                    headers.build_id = Some(note.desc().to_vec());
                }
            }
        }
    }
    Ok(headers)
}
