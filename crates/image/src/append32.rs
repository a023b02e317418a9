//! A copy of a 32-bit ELF file with another `.debug_frame`. All that it had stays where it was.

use object::{Object, ObjectSection, elf};

const E_SHOFF: usize = 32;
const E_SHNUM: usize = 48;
const E_SHSTRNDX: usize = 50;
const SECTION_SIZE: usize = 40;
const SH_OFFSET: usize = 16;
const NAME: &str = ".debug_frame";

/// Returns a copy of the file `original`, with `debug_frame` in place of any that it has.
pub(super) fn replace_debug_frame(original: &[u8], debug_frame: &[u8]) -> Option<Vec<u8>> {
    let file = object::File::parse(original).ok().filter(|file| !file.is_64() && file.is_little_endian())?;
    let half = |offset: usize| Some(usize::from(u16::from_le_bytes(*original.get(offset..)?.first_chunk()?)));
    let (count, names_index) = (half(E_SHNUM).filter(|&count| count < 0xf000)?, half(E_SHSTRNDX)?);
    let table = u32::from_le_bytes(*original.get(E_SHOFF..)?.first_chunk()?) as usize;
    let mut sections = original.get(table..)?.get(..count * SECTION_SIZE)?.to_vec();
    let names = file.section_by_index(object::SectionIndex(names_index)).ok()?.data().ok()?;

    let mut bytes = original.to_vec();
    let mut append = |part: &[u8]| {
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes.extend(part);
        Some([u32::try_from(bytes.len()).ok()? - part.len() as u32, part.len() as u32])
    };
    let [offset, size] = append(debug_frame)?;
    let header = [names.len() as u32, elf::SHT_PROGBITS.0, 0, 0, offset, size, 0, 0, 4, 0].map(u32::to_le_bytes);
    let index = file.section_by_name(NAME).map_or(count, |section| section.index().0);
    sections.resize(sections.len().max((index + 1) * SECTION_SIZE), 0);
    sections[index * SECTION_SIZE..][..SECTION_SIZE].copy_from_slice(header.as_flattened());

    let place = append(&[names, NAME.as_bytes(), &[0]].concat())?.map(u32::to_le_bytes);
    sections.get_mut(names_index * SECTION_SIZE + SH_OFFSET..)?.get_mut(..8)?.copy_from_slice(place.as_flattened());
    let [table, _] = append(&sections)?;
    bytes[E_SHOFF..][..4].copy_from_slice(&table.to_le_bytes());
    bytes[E_SHNUM..][..2].copy_from_slice(&((sections.len() / SECTION_SIZE) as u16).to_le_bytes());
    Some(bytes)
}
