//! What the dynamic linker keeps in a process: its list of libraries, and their thread-local storage.
//!
//! The process may have scribbled on any of it, so every walk is bounded.

mod error;
mod glibc;
mod reader;

use etmdb_core::{Address, Library, LibraryList, ThreadId};
use etmdb_image::AddressSpace;

pub use self::error::LinkMapError;
use self::glibc::Glibc;
use self::reader::{MAX_ENTRIES, WordReader};
use super::code::MemoryReader;
use crate::Result;

/// Returns the libraries of the process with this auxiliary vector. There are none until the dynamic linker has run.
pub fn libraries(auxv: &[u8], read: MemoryReader<'_>) -> Result<LibraryList> {
    let mut memory = WordReader::new(auxv, read);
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
        previous = link_map;
        link_map = l_next;
    }
    Ok(list)
}

/// Returns the address of the variable at `offset` in a module's thread-local storage, for the thread that has this
/// `thread_pointer`. A static program has no `link_map`, and is named by zero.
pub fn thread_local_address(
    auxv: &[u8],
    code: &AddressSpace,
    thread_pointer: Address,
    link_map: Address,
    offset: u64,
    read: MemoryReader<'_>,
) -> Result<Address> {
    if thread_pointer.0 == 0 {
        return Err(LinkMapError::NoThreadPointer.into());
    }
    let is_program = link_map.0 == 0 || libraries(auxv, read)?.main_link_map == Some(link_map.0);
    let mut memory = WordReader::new(auxv, read);
    if !is_program {
        return Ok(Glibc { memory, code }.block(thread_pointer, link_map)? + offset);
    }
    // The ABI puts the program's block after a thread control block of two words, aligned as it is in the file.
    let tls = memory.program_headers(auxv)?.into_iter().find(|header| header.p_type == libc::PT_TLS);
    let tls = tls.ok_or(LinkMapError::NoProgramTls)?;
    let control = 2 * memory.word_size;
    Ok(thread_pointer + control + (tls.p_vaddr.wrapping_sub(control) & tls.p_align.saturating_sub(1)) + offset)
}

/// Finds a thread's pointer in glibc's lists of threads. Linux leaves the register out of a 32-bit core.
pub fn thread_pointer(auxv: &[u8], code: &AddressSpace, thread: ThreadId, read: MemoryReader<'_>) -> Result<Address> {
    Glibc { memory: WordReader::new(auxv, read), code }.thread_pointer(thread)
}

#[cfg(all(test, target_env = "gnu", not(target_feature = "crt-static")))]
mod tests {
    use std::fs::{self, File};
    use std::os::unix::fs::FileExt;

    use etmdb_image::auxv::{AT_PHDR, AT_PHNUM};

    use super::reader::DT_DEBUG;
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
