//! Gives a stripped file a symbol table with the bounds of its nameless functions.
//!
//! GDB cannot `reverse-finish` or `next` in a function whose bounds it does not know, and it takes bounds from symbols
//! alone, although the unwind tables have them too.

use object::{Object, ObjectSection};

use super::Image;

/// What GDB shows for a function with no name in any case.
const NAME: &[u8] = b"??\0";

// ELF64: where the header keeps the section table, and the sizes of its entries.
const E_SHOFF: usize = 0x28;
const E_SHNUM: usize = 0x3c;
const SECTION_SIZE: usize = 64;
const SYMBOL_SIZE: usize = 24;

impl Image {
    /// The file with such a table appended, or `None` if it needs none.
    pub fn with_function_bounds(&self) -> Option<Vec<u8>> {
        let file =
            self.object().filter(|file| file.is_64() && file.is_little_endian() && file.symbol_table().is_none())?;
        // GDB reads the dynamic symbols only if there are no others, so they must be repeated.
        let data = |name| file.section_by_name(name).and_then(|section| section.data().ok());
        let (exported, names) = data(".dynsym").zip(data(".dynstr")).unwrap_or((&[], b"\0"));
        let mut symbols = vec![0; SYMBOL_SIZE];
        for function in self.unwind()?.functions().filter(|function| self.symbols().at(function.start).is_none()) {
            let holds =
                |section: &object::Section<'_, '_>| function.start.wrapping_sub(section.address()) < section.size();
            let Some(section) =
                file.sections().filter(|section| section.kind() == object::SectionKind::Text).find(holds)
            else {
                continue;
            };
            const LOCAL_FUNCTION: [u8; 2] = [2, 0];
            symbols.extend(
                (names.len() as u32)
                    .to_le_bytes()
                    .into_iter()
                    .chain(LOCAL_FUNCTION)
                    .chain((section.index().0 as u16).to_le_bytes()),
            );
            symbols.extend([function.start, function.end.wrapping_sub(function.start)].map(u64::to_le_bytes).concat());
        }
        let table = u64::from_le_bytes(*self.bytes.get(E_SHOFF..)?.first_chunk()?) as usize;
        let count = u16::from_le_bytes(*self.bytes.get(E_SHNUM..)?.first_chunk()?);
        let old_sections = self.bytes.get(table..)?.get(..usize::from(count) * SECTION_SIZE)?;
        if symbols.len() == SYMBOL_SIZE || count > 0xf000 {
            return None;
        }

        let locals = symbols.len() / SYMBOL_SIZE;
        let is_global = |symbol: &&[u8]| symbol[4] >> 4 != 0;
        symbols.extend(exported.chunks_exact(SYMBOL_SIZE).filter(is_global).flatten());
        let names = [names, NAME].concat();

        let mut bytes = self.bytes.to_vec();
        let mut append = |part: &[u8]| {
            bytes.resize(bytes.len().next_multiple_of(8), 0);
            bytes.extend(part);
            (bytes.len() - part.len()) as u64
        };
        // Name, type, flags, address, offset, size, link, info, alignment and entry size. Readers go by the type.
        let header = |kind: u64, offset: u64, size: usize, link: u16, locals: usize, entry: usize| {
            [kind << 32, 0, 0, offset, size as u64, (locals as u64) << 32 | u64::from(link), 1, entry as u64]
                .map(u64::to_le_bytes)
                .concat()
        };
        const SHT_SYMTAB: u64 = 2;
        const SHT_STRTAB: u64 = 3;
        let symtab = header(SHT_SYMTAB, append(&symbols), symbols.len(), count + 1, locals, SYMBOL_SIZE);
        let strtab = header(SHT_STRTAB, append(&names), names.len(), 0, 0, 0);
        let table = append(&[old_sections, &symtab, &strtab].concat());
        bytes[E_SHOFF..][..8].copy_from_slice(&table.to_le_bytes());
        bytes[E_SHNUM..][..2].copy_from_slice(&(count + 2).to_le_bytes());
        Some(bytes)
    }
}
