//! Reads words, paths and ELF tables from the memory of a process.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use etmdb_core::Address;
use etmdb_image::auxv::{AT_PHDR, AT_PHNUM, Auxv};

use super::error::LinkMapError;
use crate::Result;
use crate::code::MemoryReader;

/// The most steps of any walk through a list or table.
pub const MAX_ENTRIES: u64 = 1 << 14;
const DT_NULL: u64 = 0;
pub const DT_DEBUG: u64 = 21;

/// The fields of an ELF program header that are needed here.
pub struct ProgramHeader {
    pub p_type: u32,
    pub p_offset: u64,
    pub p_vaddr: u64,
    pub p_align: u64,
}

/// Reads a process's memory in words of the process's own size.
pub struct WordReader<'a> {
    read: MemoryReader<'a>,
    pub word_size: u64,
}

impl<'a> WordReader<'a> {
    pub fn new(auxv: &[u8], read: MemoryReader<'a>) -> Self {
        Self { read, word_size: Auxv(auxv).word_size() as u64 }
    }

    fn fill(&mut self, address: Address, buffer: &mut [u8]) -> Result<()> {
        if (self.read)(address, buffer) < buffer.len() {
            return Err(LinkMapError::Unreadable(address).into());
        }
        Ok(())
    }

    pub fn int(&mut self, address: Address) -> Result<u32> {
        let mut bytes = [0; 4];
        self.fill(address, &mut bytes).map(|()| u32::from_le_bytes(bytes))
    }

    pub fn words<const N: usize>(&mut self, address: Address) -> Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        for (word, index) in words.iter_mut().zip(0..) {
            self.fill(address + index * self.word_size, &mut word[..self.word_size as usize])?;
        }
        Ok(words.map(u64::from_le_bytes))
    }

    pub fn word(&mut self, address: Address) -> Result<u64> {
        self.words(address).map(|[word]| word)
    }

    pub fn path(&mut self, address: Address) -> Option<PathBuf> {
        let mut bytes = vec![0; libc::PATH_MAX as usize];
        let length = (self.read)(address, &mut bytes);
        bytes.truncate(bytes[..length].iter().position(|&byte| byte == 0)?);
        (!bytes.is_empty()).then(|| OsString::from_vec(bytes).into())
    }

    pub fn program_headers(&mut self, auxv: &[u8]) -> Result<Vec<ProgramHeader>> {
        let table = Address(Auxv(auxv).get(AT_PHDR).unwrap_or(0));
        let header = |index| {
            let [p_type, p_offset, p_vaddr, p_align] = match self.word_size {
                4 => self
                    .words(table + index * 32)
                    .map(|[kind, offset, address, _, _, _, _, align]| [kind, offset, address, align])?,
                _ => self
                    .words(table + index * 56)
                    .map(|[kind, offset, address, _, _, _, align]| [kind, offset, address, align])?,
            };
            Ok(ProgramHeader { p_type: p_type as u32, p_offset, p_vaddr, p_align })
        };
        (0..Auxv(auxv).get(AT_PHNUM).unwrap_or(0).min(MAX_ENTRIES)).map(header).collect()
    }

    /// Returns the address of the dynamic linker's `struct r_debug`, once it has put that in the program's `DT_DEBUG`.
    pub fn r_debug(&mut self, auxv: &[u8]) -> Result<Option<Address>> {
        let headers = self.program_headers(auxv)?;
        let find = |p_type| headers.iter().find(|header| header.p_type == p_type);
        // A static PIE has no PT_PHDR. Its table follows the ELF header.
        let header_size = 40 + 3 * self.word_size;
        let linked = find(libc::PT_PHDR).map(|phdr| Address(phdr.p_vaddr));
        let linked =
            linked.or_else(|| find(libc::PT_LOAD).map(|load| Address(load.p_vaddr) - load.p_offset + header_size));
        let (Some(table), Some(linked), Some(dynamic)) = (Auxv(auxv).get(AT_PHDR), linked, find(libc::PT_DYNAMIC))
        else {
            return Ok(None);
        };
        let dynamic = Address(dynamic.p_vaddr) + (Address(table) - linked);
        for index in 0..MAX_ENTRIES {
            match self.words(dynamic + index * 2 * self.word_size)? {
                [DT_NULL, _] | [DT_DEBUG, 0] => break,
                [DT_DEBUG, r_debug] => return Ok(Some(Address(r_debug))),
                _ => {}
            }
        }
        Ok(None)
    }
}
