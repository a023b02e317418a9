//! Writes static executables that have only code and function symbols.

use etmdb_core::Address;
use object::elf;
use object::write::elf::{FileHeaderLayout, ProgramHeader, SectionHeader, Sym};

use crate::elf_class::Class;

/// The largest page of an Arm kernel.
const ALIGNMENT: u64 = 64 << 10;

/// Returns an ELF file that has `code` at `start`, which must be at least 256 bytes past a multiple of 64 KiB.
///
/// `functions` are in address order, and each lasts until the next.
pub fn executable(class: Class, start: Address, code: &[u8], functions: &[(&str, Address)], entry: Address) -> Vec<u8> {
    let text = FileRange { address: start.0, offset: start.0 % ALIGNMENT, size: code.len() as u64 };
    let loaded = FileRange { address: start.0 - text.offset, offset: 0, size: text.offset + text.size };
    // Without PT_GNU_STACK, a 32-bit program's stack would be executable, and would count as its code.
    let stack = FileRange::default().segment(elf::PT_GNU_STACK, elf::PF_R | elf::PF_W);
    let ends = functions.iter().skip(1).map(|&(_, next)| next).chain([start + text.size]);
    let functions = functions.iter().zip(ends).map(|(&(name, address), end)| Function {
        name,
        address: address.0,
        size: end - address,
        section: 0,
        is_global: true,
    });
    Executable {
        class,
        entry: entry.0,
        code,
        code_offset: text.offset,
        segments: vec![loaded.segment(elf::PT_LOAD, elf::PF_R | elf::PF_X), stack],
        sections: vec![text],
        functions: functions.collect(),
    }
    .write()
}

/// A part of a file, and the address at which it is loaded.
#[derive(Clone, Copy, Default)]
pub struct FileRange {
    pub address: u64,
    pub offset: u64,
    pub size: u64,
}

impl FileRange {
    /// Returns the program header that describes this range.
    pub fn segment(self, p_type: elf::ProgramType, p_flags: elf::ProgramFlags) -> ProgramHeader {
        let Self { address, offset, size } = self;
        ProgramHeader {
            p_type,
            p_flags,
            p_offset: offset,
            p_vaddr: address,
            p_paddr: 0,
            p_filesz: size,
            p_memsz: size,
            p_align: 1,
        }
    }
}

/// A function's symbol.
pub struct Function<'a> {
    pub name: &'a str,
    pub address: u64,
    pub size: u64,
    /// An index in [`Executable::sections`].
    pub section: usize,
    pub is_global: bool,
}

/// An ELF file that is to be written.
pub struct Executable<'a> {
    pub class: Class,
    pub entry: u64,
    pub code: &'a [u8],
    /// Where `code` goes in the file. That must leave room for the file header and the program headers.
    pub code_offset: u64,
    pub segments: Vec<ProgramHeader>,
    /// The `.text` sections.
    pub sections: Vec<FileRange>,
    pub functions: Vec<Function<'a>>,
}

impl Executable<'_> {
    /// Returns the file: the headers, the code, the symbols, one table of all names, and the section headers.
    pub fn write(mut self) -> Vec<u8> {
        let encoder = self.class.encoder();
        let mut names = vec![0];
        let mut add_name = |name: &str| {
            let offset = names.len() as u32;
            names.extend(name.bytes().chain([0]));
            offset
        };
        let [text_name, symtab_name, strtab_name] = [".text", ".symtab", ".strtab"].map(&mut add_name);

        let mut file = vec![0; self.code_offset as usize];
        file.extend_from_slice(self.code);
        let symtab_offset = align(&mut file);
        // ELF wants the local symbols first.
        self.functions.sort_by_key(|function| function.is_global);
        encoder.null_symbol(&mut file);
        for function in &self.functions {
            let binding = if function.is_global { elf::STB_GLOBAL } else { elf::STB_LOCAL };
            let symbol = Sym {
                section: Some(1 + function.section as u32),
                st_name: add_name(function.name),
                st_info: elf::SymbolInfo::new(binding, elf::STT_FUNC),
                st_other: Default::default(),
                st_shndx: Default::default(),
                st_value: function.address,
                st_size: function.size,
            };
            encoder.symbol(&mut file, &symbol);
        }
        let strtab_offset = file.len() as u64;
        file.extend_from_slice(&names);

        let strtab_index = self.sections.len() as u32 + 2;
        let layout = FileHeaderLayout {
            e_phoff: encoder.file_header_size(),
            segment_num: self.segments.len() as u32,
            e_shoff: align(&mut file),
            section_num: strtab_index + 1,
            shstrtab_index: strtab_index,
        };
        let texts = self.sections.iter().map(|range| SectionHeader {
            sh_name: text_name,
            sh_type: elf::SHT_PROGBITS,
            sh_flags: elf::SHF_ALLOC | elf::SHF_EXECINSTR,
            sh_addr: range.address,
            sh_offset: range.offset,
            sh_size: range.size,
            sh_addralign: 1,
            ..SectionHeader::default()
        });
        let first_global = 1 + self.functions.partition_point(|function| !function.is_global) as u32;
        let symtab = SectionHeader {
            sh_name: symtab_name,
            sh_offset: symtab_offset,
            sh_size: strtab_offset - symtab_offset,
            ..encoder.symtab_section_header(strtab_index, first_global)
        };
        let strtab = SectionHeader {
            sh_name: strtab_name,
            sh_offset: strtab_offset,
            sh_size: names.len() as u64,
            ..encoder.strtab_section_header()
        };
        encoder.null_section_header(&mut file, &layout);
        for section in texts.chain([symtab, strtab]) {
            encoder.section_header(&mut file, &section);
        }

        let mut headers = self.class.file_header(elf::ET_EXEC, self.entry, &layout);
        for segment in &self.segments {
            encoder.program_header(&mut headers, segment);
        }
        file[..headers.len()].copy_from_slice(&headers);
        file
    }
}

/// Pads a file so that a table can follow, and returns its new length.
fn align(file: &mut Vec<u8>) -> u64 {
    file.resize(file.len().next_multiple_of(8), 0);
    file.len() as u64
}
