//! The kernel's symbol table as text, and an ELF file made from it, which is the only form in which GDB takes symbols.

use std::ops::Range;

use bytes::{BufMut, Bytes};
use etmdb_image::{Image, Segment};
use object::elf;

use super::elf_writer::{Class, FileHeader, ProgramHeader};
use super::images::KERNEL;

/// Code symbols: address, name, and whether it is global.
pub struct Kallsyms(Vec<(u64, String, bool)>);

impl Kallsyms {
    pub fn parse(text: &[u8]) -> Self {
        let symbol = |line: &str| {
            let mut fields = line.split_whitespace();
            // Without privilege, every address reads as zero.
            let address = u64::from_str_radix(fields.next()?, 16).ok().filter(|&address| address != 0)?;
            let kind = fields.next().filter(|kind| ["T", "t", "W", "w"].contains(kind))?;
            let name = fields.next().filter(|name| !name.starts_with('$') && !name.contains('\0'))?;
            Some((address, name.to_owned(), kind == "T"))
        };
        let mut symbols: Vec<_> = String::from_utf8_lossy(text).lines().filter_map(symbol).collect();
        symbols.sort_by_key(|(address, ..)| *address);
        Self(symbols)
    }

    pub fn address(&self, name: &str) -> Option<u64> {
        self.0.iter().find(|(_, known, _)| known == name).map(|(address, ..)| *address)
    }

    /// Adds a local symbol.
    pub fn add(&mut self, name: &str, address: u64) {
        self.0.insert(self.0.partition_point(|(other, ..)| *other <= address), (address, name.into(), false));
    }

    /// An executable with these symbols, and with a section for each segment of `kcore`.
    pub fn with_code(&self, kcore: &Image) -> Bytes {
        self.executable(&kcore.bytes, &kcore.headers.segments)
    }

    /// The stretches of addresses that hold the code. A function is taken to end by the next, or within 64 KiB.
    fn code_ranges(&self) -> Vec<Range<u64>> {
        const REACH: u64 = 64 << 10;
        const PAGE: u64 = 4096;
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for &(address, ..) in &self.0 {
            let end = (address | (PAGE - 1)).saturating_add(1);
            match ranges.last_mut() {
                Some(last) if address.saturating_sub(last.end) < REACH => last.end = end,
                _ => ranges.push(address & !3..end),
            }
        }
        ranges
    }

    fn executable(&self, code: &[u8], segments: &[Segment]) -> Bytes {
        const NAMES: &[u8] = b"\0.text\0.symtab\0.strtab\0";
        const SECTION_SIZE: u64 = 64;
        // Leaves room for our own sections below the reserved indices.
        let segments = segments.iter().filter(|segment| !segment.file_range.is_empty()).take(0xf000);
        let mut segments: Vec<_> = segments.collect();
        segments.sort_by_key(|segment| segment.address);

        // The copy of kcore keeps its offsets, after our file header.
        let mut file = vec![0; Class::AArch64.file_header_size()];
        let base = file.len() as u64;
        file.put_slice(code);
        file.resize(file.len().next_multiple_of(8), 0);
        let program_headers = file.len() as u64;
        let mut sections = vec![0; SECTION_SIZE as usize];
        for segment in &segments {
            let (offset, size) = (base + segment.file_range.start as u64, segment.file_range.len() as u64);
            let (kind, flags, address) = (elf::PT_LOAD.0, elf::PF_R.0 | elf::PF_X.0, segment.address);
            ProgramHeader { kind, flags, offset, address, file_size: size, memory_size: size }
                .put(Class::AArch64, &mut file);
            let flags = elf::SHF_ALLOC.0 | elf::SHF_EXECINSTR.0;
            put_section(&mut sections, [1, elf::SHT_PROGBITS.0], [flags, address, offset, size], [0, 0], 0);
        }

        let (mut names, symbols) = (NAMES.to_vec(), file.len() as u64);
        file.put_bytes(0, 24);
        let mut first_global = 1;
        // ELF wants the local symbols first.
        for wanted in [false, true] {
            for (address, name, _) in self.0.iter().filter(|(.., is_global)| *is_global == wanted) {
                let section = segments.partition_point(|segment| segment.address <= *address);
                let Some(segment) = segments[..section].last() else { continue };
                let end = segment.address.saturating_add(segment.file_range.len() as u64);
                let next = self.0.get(self.0.partition_point(|(other, ..)| other <= address));
                if *address < end {
                    file.put_u32_le(names.len() as u32);
                    file.put_slice(&[u8::from(wanted) << 4 | elf::STT_FUNC.0, 0]);
                    file.put_u16_le(section as u16);
                    file.put_u64_le(*address);
                    file.put_u64_le(next.map_or(end, |(next, ..)| end.min(*next)) - address);
                    names.extend(name.bytes().chain([0]));
                    first_global += u32::from(!wanted);
                }
            }
        }
        let (strings, last) = (file.len() as u64, segments.len() as u16 + 2);
        let links = [last.into(), first_global];
        put_section(&mut sections, [7, elf::SHT_SYMTAB.0], [0, 0, symbols, strings - symbols], links, 24);
        put_section(&mut sections, [15, elf::SHT_STRTAB.0], [0, 0, strings, names.len() as u64], [0, 0], 0);
        file.put_slice(&names);
        file.resize(file.len().next_multiple_of(8), 0);

        let header = FileHeader {
            kind: elf::ET_EXEC.0,
            entry: segments.first().map_or(0, |segment| segment.address),
            program_headers: (program_headers, segments.len() as u16),
            sections: (file.len() as u64, last + 1),
        };
        file.put_slice(&sections);
        header.put(Class::AArch64, &mut &mut file[..]);
        file.into()
    }
}

/// The running kernel as an ELF file, from its symbols and a way to read its memory.
pub fn kernel_image(symbols: &Kallsyms, read: impl Fn(Range<u64>) -> Option<Vec<u8>>) -> Option<Image> {
    let (mut code, mut segments) = (Vec::new(), Vec::new());
    for (address, bytes) in symbols.code_ranges().into_iter().filter_map(|range| Some((range.start, read(range)?))) {
        let (memory_size, file_range) = (bytes.len() as u64, code.len()..code.len() + bytes.len());
        segments.push(Segment { address, memory_size, file_range, executable: true, writable: false });
        code.extend(bytes);
    }
    Image::parse(KERNEL.into(), symbols.executable(&code, &segments)).ok().filter(|_| !segments.is_empty())
}

fn put_section(out: &mut Vec<u8>, name_and_type: [u32; 2], place: [u64; 4], links: [u32; 2], entry_size: u64) {
    name_and_type.iter().for_each(|&field| out.put_u32_le(field));
    place.iter().for_each(|&field| out.put_u64_le(field));
    links.iter().for_each(|&field| out.put_u32_le(field));
    out.put_u64_le(1);
    out.put_u64_le(entry_size);
}
