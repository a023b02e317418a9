//! The kernel's symbol table as text, and an ELF file made from it, since a debugger takes symbols only in that form.

use std::ops::Range;

use bytes::Bytes;
use etmdb_image::{Image, LoadSegment};
use object::elf;

use crate::elf_class::Class;
use crate::executable::{Executable, FileRange, Function};
use crate::names::KERNEL;

/// The kernel's code symbols, in address order.
pub struct Kallsyms(Vec<Symbol>);

struct Symbol {
    address: u64,
    name: String,
    is_global: bool,
}

impl Kallsyms {
    /// Parses the text of `/proc/kallsyms`, and skips any line that is not a code symbol.
    pub fn parse(text: &[u8]) -> Self {
        let symbol = |line: &str| {
            let mut fields = line.split_whitespace();
            // Without privilege, every address reads as zero.
            let address = u64::from_str_radix(fields.next()?, 16).ok().filter(|&address| address != 0)?;
            let kind = fields.next().filter(|kind| ["T", "t", "W", "w"].contains(kind))?;
            let name = fields.next().filter(|name| !name.starts_with('$') && !name.contains('\0'))?;
            Some(Symbol { address, name: name.to_owned(), is_global: kind == "T" })
        };
        let mut symbols: Vec<_> = String::from_utf8_lossy(text).lines().filter_map(symbol).collect();
        symbols.sort_by_key(|symbol| symbol.address);
        Self(symbols)
    }

    /// Returns the address of the first symbol with this name.
    pub fn address(&self, name: &str) -> Option<u64> {
        self.0.iter().find(|symbol| symbol.name == name).map(|symbol| symbol.address)
    }

    /// Adds a local symbol.
    pub fn add(&mut self, name: &str, address: u64) {
        let index = self.0.partition_point(|other| other.address <= address);
        self.0.insert(index, Symbol { address, name: name.into(), is_global: false });
    }

    /// Returns an executable with these symbols, and with a section for each segment of `kcore`.
    pub fn with_code(&self, kcore: &Image) -> Bytes {
        self.executable(&kcore.bytes, &kcore.headers.segments)
    }

    /// Returns the ranges of addresses that hold the code. A function is taken to end by the next, or within 64 KiB.
    fn code_ranges(&self) -> Vec<Range<u64>> {
        const REACH: u64 = 64 << 10;
        const PAGE: u64 = 4096;
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for &Symbol { address, .. } in &self.0 {
            let end = (address | (PAGE - 1)).saturating_add(1);
            match ranges.last_mut() {
                Some(last) if address.saturating_sub(last.end) < REACH => last.end = end,
                _ => ranges.push(address & !3..end),
            }
        }
        ranges
    }

    fn executable(&self, code: &[u8], segments: &[LoadSegment]) -> Bytes {
        // Leaves room for our own sections below the reserved indices.
        let segments = segments.iter().filter(|segment| !segment.file_range.is_empty()).take(0xf000);
        let mut segments: Vec<_> = segments.collect();
        segments.sort_by_key(|segment| segment.address);

        // The copy of the code keeps its offsets, after our headers.
        let code_offset = Class::AArch64.headers_size(segments.len());
        let range = |segment: &LoadSegment| FileRange {
            address: segment.address,
            offset: code_offset + segment.file_range.start as u64,
            size: segment.file_range.len() as u64,
        };
        let sections: Vec<_> = segments.into_iter().map(range).collect();
        let executable = Executable {
            class: Class::AArch64,
            entry: sections.first().map_or(0, |section| section.address),
            code,
            code_offset,
            segments: sections.iter().map(|section| section.segment(elf::PT_LOAD, elf::PF_R | elf::PF_X)).collect(),
            functions: self.0.iter().filter_map(|symbol| self.function(symbol, &sections)).collect(),
            sections,
        };
        executable.write().into()
    }

    /// Returns the function at a symbol, if one of `sections` holds it. It lasts until the next, or its section's end.
    fn function<'a>(&self, symbol: &'a Symbol, sections: &[FileRange]) -> Option<Function<'a>> {
        let &Symbol { address, ref name, is_global } = symbol;
        let section = sections.partition_point(|section| section.address <= address).checked_sub(1)?;
        let section_end = sections[section].address.saturating_add(sections[section].size);
        let next = self.0.get(self.0.partition_point(|other| other.address <= address));
        let end = next.map_or(section_end, |next| section_end.min(next.address));
        (address < section_end).then(|| Function { name, address, size: end - address, section, is_global })
    }
}

/// Returns the running kernel as an ELF file, from its symbols and a way to read its memory.
pub fn kernel_image(symbols: &Kallsyms, read: impl Fn(Range<u64>) -> Option<Vec<u8>>) -> Option<Image> {
    let (mut code, mut segments) = (Vec::new(), Vec::new());
    for (address, bytes) in symbols.code_ranges().into_iter().filter_map(|range| Some((range.start, read(range)?))) {
        let (memory_size, file_range) = (bytes.len() as u64, code.len()..code.len() + bytes.len());
        segments.push(LoadSegment { address, memory_size, file_range, executable: true, writable: false });
        code.extend(bytes);
    }
    if segments.is_empty() {
        return None;
    }
    Image::parse(KERNEL.into(), symbols.executable(&code, &segments)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_image_has_the_code_and_both_kinds_of_symbol() {
        let symbols = Kallsyms::parse(b"ffff800000001000 T global\nffff800000001010 t local\nffff800000401000 T far\n");
        let image = kernel_image(&symbols, |range| Some(vec![(range.start >> 16) as u8; 4096])).unwrap();
        for name in ["global", "local", "far"] {
            assert_eq!(image.symbol_address(name), symbols.address(name));
        }
        let segments = image.headers.segments.iter().map(|s| (s.address, image.bytes[s.file_range.clone()].to_vec()));
        assert!(segments.eq([(0xffff_8000_0000_1000, vec![0; 4096]), (0xffff_8000_0040_1000, vec![0x40; 4096])]));
    }
}
