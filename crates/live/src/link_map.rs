//! What the dynamic linker keeps in a process: its list of libraries, and their thread-local storage.
//!
//! The process may have scribbled on any of it, so every walk is bounded.

mod glibc;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use etmdb_core::{Address, Library, LibraryList, ThreadId};
use etmdb_image::AddressSpace;
use etmdb_image::auxv::{AT_PHDR, AT_PHNUM, Auxv};

use self::glibc::Glibc;
use super::code::ReadMemory;
use crate::{Error, Result};

const MAX_ENTRIES: u64 = 1 << 14;
const DT_NULL: u64 = 0;
const DT_DEBUG: u64 = 21;

/// The libraries of the process with this auxiliary vector. Empty until the dynamic linker has run.
pub fn libraries(auxv: &[u8], read: ReadMemory<'_>) -> Result<LibraryList> {
    let mut memory = Memory::new(auxv, read);
    let mut list = LibraryList::default();
    let Some(r_debug) = memory.r_debug(auxv)? else { return Ok(list) };
    let [_r_version, mut link_map] = memory.words(r_debug)?;
    let mut previous = 0;
    for _ in 0..MAX_ENTRIES {
        // A list that is being changed, or is damaged, is good as far as its links agree.
        let Ok([l_addr, l_name, l_ld, l_next, l_prev]) = memory.words(Address(link_map)) else { break };
        if link_map == 0 || l_prev != previous {
            break;
        }
        if previous == 0 {
            list.main_link_map = Some(link_map);
        } else if let Some(path) = memory.path(Address(l_name)) {
            list.libraries.push(Library { path, link_map, bias: l_addr, dynamic: l_ld });
        }
        (previous, link_map) = (link_map, l_next);
    }
    Ok(list)
}

/// The address of the variable at `offset` in a module's thread-local storage, for the thread that has this
/// `thread_pointer`. A static program has no `link_map`, and is named by zero.
pub fn thread_local_address(
    auxv: &[u8],
    code: &AddressSpace,
    thread_pointer: Address,
    link_map: Address,
    offset: u64,
    read: ReadMemory<'_>,
) -> Result<Address> {
    if thread_pointer.0 == 0 {
        return Err(failed("the thread has no thread-local storage yet"));
    }
    let is_program = link_map.0 == 0 || libraries(auxv, read)?.main_link_map == Some(link_map.0);
    let mut memory = Memory::new(auxv, read);
    if !is_program {
        return Ok(Glibc { memory, code }.block(thread_pointer, link_map)? + offset);
    }
    // The ABI puts the program's block after a thread control block of two words, aligned as it is in the file.
    let tls = memory.program_headers(auxv)?.into_iter().find(|header| header.p_type == libc::PT_TLS);
    let tls = tls.ok_or_else(|| failed("the program has no thread-local storage"))?;
    let control = 2 * memory.word_size;
    Ok(thread_pointer + control + (tls.p_vaddr.wrapping_sub(control) & tls.p_align.saturating_sub(1)) + offset)
}

/// Finds a thread's pointer in glibc's lists of threads. Linux leaves the register out of a 32-bit core.
pub fn thread_pointer(auxv: &[u8], code: &AddressSpace, thread: ThreadId, read: ReadMemory<'_>) -> Result<Address> {
    Glibc { memory: Memory::new(auxv, read), code }.thread_pointer(thread)
}

fn failed(reason: &str) -> Error {
    Error::Failed(reason.into())
}

struct ProgramHeader {
    p_type: u32,
    p_offset: u64,
    p_vaddr: u64,
    p_align: u64,
}

struct Memory<'a> {
    read: ReadMemory<'a>,
    word_size: u64,
}

impl<'a> Memory<'a> {
    fn new(auxv: &[u8], read: ReadMemory<'a>) -> Self {
        Self { read, word_size: Auxv(auxv).word_size() as u64 }
    }

    fn fill(&mut self, address: Address, buffer: &mut [u8]) -> Result<()> {
        if (self.read)(address, buffer) < buffer.len() {
            return Err(Error::Failed(format!("cannot read the dynamic linker's data at {address}")));
        }
        Ok(())
    }

    fn int(&mut self, address: Address) -> Result<u32> {
        let mut bytes = [0; 4];
        self.fill(address, &mut bytes).map(|()| u32::from_le_bytes(bytes))
    }

    fn words<const N: usize>(&mut self, address: Address) -> Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        for (word, index) in words.iter_mut().zip(0..) {
            self.fill(address + index * self.word_size, &mut word[..self.word_size as usize])?;
        }
        Ok(words.map(u64::from_le_bytes))
    }

    fn word(&mut self, address: Address) -> Result<u64> {
        self.words(address).map(|[word]| word)
    }

    fn path(&mut self, address: Address) -> Option<PathBuf> {
        let mut bytes = vec![0; libc::PATH_MAX as usize];
        let length = (self.read)(address, &mut bytes);
        bytes.truncate(bytes[..length].iter().position(|&byte| byte == 0)?);
        (!bytes.is_empty()).then(|| OsString::from_vec(bytes).into())
    }

    fn program_headers(&mut self, auxv: &[u8]) -> Result<Vec<ProgramHeader>> {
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

    fn r_debug(&mut self, auxv: &[u8]) -> Result<Option<Address>> {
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

#[cfg(all(test, target_env = "gnu", not(target_feature = "crt-static")))]
mod tests {
    use std::fs::{
        File, {self},
    };
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn lists_the_libraries_of_this_process() {
        let memory = File::open("/proc/self/mem").unwrap();
        let mut read = |address: Address, buffer: &mut [u8]| memory.read_at(buffer, address.0).unwrap_or(0);
        let list = libraries(&fs::read("/proc/self/auxv").unwrap(), &mut read).unwrap();
        let libc = list.libraries.iter().find(|library| library.path.ends_with("libc.so.6")).unwrap();
        assert!((libc.bias..libc.dynamic).contains(&(libc::getpid as *const () as u64)));
        assert!(list.main_link_map.is_some());
    }

    #[test]
    fn a_circular_list_ends() {
        let mut words = [0u64; 64];
        words[1..4].copy_from_slice(&[libc::PT_PHDR.into(), 0, 8]);
        words[8..11].copy_from_slice(&[libc::PT_DYNAMIC.into(), 0, 16 * 8]);
        words[16..18].copy_from_slice(&[DT_DEBUG, 20 * 8]);
        words[20..22].copy_from_slice(&[1, 30 * 8]);
        words[30..35].copy_from_slice(&[0, 0, 0, 40 * 8, 0]);
        words[40..45].copy_from_slice(&[0x7000, 50 * 8, 0x7100, 40 * 8, 30 * 8]);
        words[50] = u64::from_le_bytes(*b"/lib.so\0");
        let memory = AddressSpace::new([etmdb_image::Mapping::of_bytes(
            Address(0),
            words.map(u64::to_le_bytes).as_flattened().to_vec().into(),
        )]);
        let auxv = [AT_PHDR, 8, AT_PHNUM, 2].map(u64::to_le_bytes);
        let list = libraries(auxv.as_flattened(), &mut |address, buffer| memory.read(address, buffer)).unwrap();
        assert_eq!(list.libraries, [Library { path: "/lib.so".into(), link_map: 320, bias: 0x7000, dynamic: 0x7100 }]);
    }
}
