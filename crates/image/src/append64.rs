//! A copy of a 64-bit ELF file with symbols and unwind tables added, for a debugger that needs them.

use std::ops::Range;

use object::{Object, ObjectSection, SectionKind, elf};

// ELF64: where the header describes the section table, and the sizes of entries.
const E_SHOFF: usize = 0x28;
const E_SHNUM: usize = 0x3c;
const E_SHSTRNDX: usize = 0x3e;
const SECTION_SIZE: usize = 64;
const SH_OFFSET: usize = 24;
const SYMBOL_SIZE: usize = 24;

/// Returns a copy of the file `original`, with a symbol for each of `nameless` and with `debug_frame`.
pub(super) fn append_sections(original: &[u8], nameless: &[Range<u64>], debug_frame: &[u8]) -> Option<Vec<u8>> {
    let file = object::File::parse(original).ok().filter(|file| file.is_64() && file.is_little_endian())?;
    let half = |offset: usize| Some(usize::from(u16::from_le_bytes(*original.get(offset..)?.first_chunk()?)));
    let (count, names_index) = (half(E_SHNUM).filter(|&count| count < 0xf000)?, half(E_SHSTRNDX)?);
    let table = u64::from_le_bytes(*original.get(E_SHOFF..)?.first_chunk()?) as usize;
    let mut sections = original.get(table..)?.get(..count * SECTION_SIZE)?.to_vec();
    let mut section_names = file.section_by_index(object::SectionIndex(names_index)).ok()?.data().ok()?.to_vec();

    let mut bytes = original.to_vec();
    let mut append = |part: &[u8]| {
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        bytes.extend(part);
        [(bytes.len() - part.len()) as u64, part.len() as u64]
    };
    let mut add_section = |name: &str, kind: elf::SectionType, data: &[u8], link_and_info: u64, entry_size: u64| {
        let [offset, size] = append(data);
        let name_and_kind = u64::from(kind.0) << 32 | section_names.len() as u64;
        let header = [name_and_kind, 0, 0, offset, size, link_and_info, 1, entry_size];
        let old = if kind == elf::SHT_PROGBITS { file.section_by_name(name) } else { None };
        let start = old.map_or(sections.len(), |old| old.index().0 * SECTION_SIZE);
        sections.splice(start..sections.len().min(start + SECTION_SIZE), header.map(u64::to_le_bytes).concat());
        section_names.extend(name.bytes().chain([0]));
    };
    if !nameless.is_empty() {
        let (symbols, locals, names) = symbol_table(&file, nameless);
        add_section(".symtab", elf::SHT_SYMTAB, &symbols, locals << 32 | (count as u64 + 1), SYMBOL_SIZE as u64);
        add_section(".strtab", elf::SHT_STRTAB, &names, 0, 0);
    }
    if !debug_frame.is_empty() {
        add_section(".debug_frame", elf::SHT_PROGBITS, debug_frame, 0, 0);
    }
    let place = append(&section_names).map(u64::to_le_bytes).concat();
    sections.get_mut(names_index * SECTION_SIZE + SH_OFFSET..)?.get_mut(..16)?.copy_from_slice(&place);
    let [table, _] = append(&sections);
    bytes[E_SHOFF..][..8].copy_from_slice(&table.to_le_bytes());
    bytes[E_SHNUM..][..2].copy_from_slice(&((sections.len() / SECTION_SIZE) as u16).to_le_bytes());
    Some(bytes)
}

/// Returns the symbols, how many of them are local, and their names.
fn symbol_table(file: &object::File<'_>, nameless: &[Range<u64>]) -> (Vec<u8>, u64, Vec<u8>) {
    const LOCAL_FUNCTION: [u8; 2] = [2, 0];
    // Debuggers read the dynamic symbols only if there are no others, so they must be repeated.
    let data = |name| file.section_by_name(name).and_then(|section| section.data().ok());
    let (exported, names) = data(".dynsym").zip(data(".dynstr")).unwrap_or((&[], b"\0"));
    let text: Vec<_> = file.sections().filter(|section| section.kind() == SectionKind::Text).collect();
    let mut symbols = vec![0; SYMBOL_SIZE];
    for function in nameless {
        if let Some(section) =
            text.iter().find(|section| function.start.wrapping_sub(section.address()) < section.size())
        {
            symbols.extend((names.len() as u32).to_le_bytes().into_iter().chain(LOCAL_FUNCTION));
            symbols.extend((section.index().0 as u16).to_le_bytes());
            symbols.extend([function.start, function.end.wrapping_sub(function.start)].map(u64::to_le_bytes).concat());
        }
    }
    let locals = (symbols.len() / SYMBOL_SIZE) as u64;
    symbols.extend(exported.chunks_exact(SYMBOL_SIZE).filter(|symbol| symbol[4] >> 4 != 0).flatten());
    (symbols, locals, [names, b"??\0"].concat())
}
