//! The smallest static executable that has symbols.

use bytes::BufMut;
use etmdb_core::Address;
use object::elf;

use super::elf_writer::{Class, FileHeader, ProgramHeader};

/// The largest page of an Arm kernel.
const ALIGNMENT: u64 = 64 << 10;

/// Returns an ELF file that has `code` at `start`, which must be at least 256 bytes past a multiple of 64 KiB.
///
/// `functions` are in address order, and each lasts until the next.
pub fn executable(class: Class, start: Address, code: &[u8], functions: &[(&str, Address)], entry: Address) -> Vec<u8> {
    const SECTION_NAMES: &[u8] = b"\0.text\0.symtab\0.strtab\0";
    let (text, code_size) = (start.0 % ALIGNMENT, code.len() as u64);
    let mut file = vec![0; text as usize];
    file.put_slice(code);
    file.resize(file.len().next_multiple_of(8), 0);

    let symbols = file.len() as u64;
    let symbol_size = 8 + 2 * class.word_size();
    file.put_bytes(0, symbol_size);
    let mut names = SECTION_NAMES.to_vec();
    let ends = functions.iter().skip(1).map(|&(_, next)| next).chain([start + code_size]);
    for (&(name, address), end) in functions.iter().zip(ends) {
        // The kind, the visibility, and the number of the section.
        let attributes = [elf::STB_GLOBAL.0 << 4 | elf::STT_FUNC.0, 0, 1, 0];
        file.put_u32_le(names.len() as u32);
        if class == Class::AArch64 {
            file.put_slice(&attributes);
        }
        class.put_words(&mut file, [address.0, end - address]);
        if class == Class::Arm {
            file.put_slice(&attributes);
        }
        names.extend(name.bytes().chain([0]));
    }
    let strings = file.len() as u64;
    file.put_slice(&names);
    file.resize(file.len().next_multiple_of(8), 0);

    let sections = file.len() as u64;
    let is_code = elf::SHF_ALLOC.0 | elf::SHF_EXECINSTR.0;
    // The name and type; the flags, address, offset and size; the link and information; and the size of an entry.
    for (name_and_type, place, links, entry_size) in [
        ([0, 0], [0; 4], [0, 0], 0),
        ([1, elf::SHT_PROGBITS.0], [is_code, start.0, text, code_size], [0, 0], 0),
        ([7, elf::SHT_SYMTAB.0], [0, 0, symbols, strings - symbols], [3, 1], symbol_size as u64),
        ([15, elf::SHT_STRTAB.0], [0, 0, strings, names.len() as u64], [0, 0], 0),
    ] {
        name_and_type.into_iter().for_each(|field| file.put_u32_le(field));
        class.put_words(&mut file, place);
        links.into_iter().for_each(|field| file.put_u32_le(field));
        class.put_words(&mut file, [1, entry_size]);
    }

    let mut headers = &mut file[..];
    let program_headers = (class.file_header_size() as u64, 2);
    FileHeader { kind: elf::ET_EXEC.0, entry: entry.0, program_headers, sections: (sections, 4) }
        .put(class, &mut headers);
    // Without PT_GNU_STACK, a 32-bit program's stack would be executable, and would count as its code.
    for (kind, flags, address, size) in [
        (elf::PT_LOAD.0, elf::PF_R.0 | elf::PF_X.0, start.0 - text, text + code_size),
        (elf::PT_GNU_STACK.0, elf::PF_R.0 | elf::PF_W.0, 0, 0),
    ] {
        ProgramHeader { kind, flags, offset: 0, address, file_size: size, memory_size: size }.put(class, &mut headers);
    }
    file
}
