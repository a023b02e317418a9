//! Reads glibc's private structures through the descriptors that it publishes for libthread_db.

use etmdb_core::{Address, ThreadId};
use etmdb_image::AddressSpace;

use super::error::LinkMapError;
use super::reader::{MAX_ENTRIES, WordReader};
use crate::Result;

pub(super) struct Glibc<'a> {
    pub memory: WordReader<'a>,
    pub code: &'a AddressSpace,
}

impl Glibc<'_> {
    /// Returns the offset of a module's entry in an array of `dtv_t` or of `struct dtv_slotinfo`. Both are two words.
    fn entry_offset(&self, id: u64) -> u64 {
        id.wrapping_mul(2 * self.memory.word_size)
    }

    /// Finds a thread's pointer from its `struct pthread`, which ends where that points.
    pub fn thread_pointer(&mut self, thread: ThreadId) -> Result<Address> {
        let (list, tid) = (self.offset_of("pthread_list")?, self.offset_of("pthread_tid")?);
        for name in ["_dl_stack_user", "_dl_stack_used"] {
            let head = match self.symbol(name) {
                Ok(head) => head,
                Err(_) => self.symbol("_rtld_global")? + self.offset_of(&format!("rtld_global_{name}"))?,
            };
            let mut link = head;
            for _ in 0..MAX_ENTRIES {
                link = Address(self.memory.word(link)?);
                if link == head {
                    break;
                } else if self.memory.int(link - list + tid)? == thread.0 {
                    let size = self.symbol("_thread_db_sizeof_pthread")?;
                    return Ok(link - list + u64::from(self.memory.int(size)?));
                }
            }
        }
        Err(LinkMapError::UnlistedThread.into())
    }

    /// Returns the address of a library's block of thread-local storage, for the thread with this pointer.
    pub fn block(&mut self, thread_pointer: Address, link_map: Address) -> Result<Address> {
        let id = self.field(link_map, "link_map_l_tls_modid")?;
        if id == 0 {
            return Err(LinkMapError::NoLibraryTls.into());
        }
        // Zero and small negative numbers mean that the block is allocated on first use.
        let offset = self.field(link_map, "link_map_l_tls_offset")?;
        let minus_one = u64::MAX >> (64 - 8 * self.memory.word_size);
        if (1..=minus_one / 2).contains(&offset) {
            return Ok(thread_pointer + offset);
        }
        // A vector older than the library may still hold the block of an unloaded one that had the same number.
        let dtv = Address(self.memory.word(thread_pointer)?);
        if self.memory.word(dtv)? >= self.generation(id)? {
            let block = self.memory.word(dtv + self.entry_offset(id))?;
            if block != 0 && block != minus_one {
                return Ok(Address(block));
            }
        }
        Err(LinkMapError::BlockNotAllocated.into())
    }

    /// Returns the generation in which the module with this number was loaded.
    fn generation(&mut self, mut id: u64) -> Result<u64> {
        let rtld_global = self.symbol("_rtld_global")?;
        let mut list = Address(self.field(rtld_global, "rtld_global__dl_tls_dtv_slotinfo_list")?);
        for _ in 0..MAX_ENTRIES {
            let length = self.field(list, "dtv_slotinfo_list_len")?;
            if id < length {
                let slot = list + self.offset_of("dtv_slotinfo_list_slotinfo")? + self.entry_offset(id);
                return self.field(slot, "dtv_slotinfo_gen");
            }
            id -= length;
            list = Address(self.field(list, "dtv_slotinfo_list_next")?);
        }
        Err(LinkMapError::DamagedSlotList.into())
    }

    fn field(&mut self, structure: Address, name: &str) -> Result<u64> {
        let offset = self.offset_of(name)?;
        self.memory.word(structure + offset)
    }

    /// Returns the offset of a field from its descriptor, which is three 32-bit words: size in bits, count and offset.
    fn offset_of(&mut self, name: &str) -> Result<u64> {
        let descriptor = self.symbol(&format!("_thread_db_{name}"))?;
        self.memory.int(descriptor + 8).map(u64::from)
    }

    fn symbol(&self, name: &str) -> Result<Address> {
        let mut modules = self.code.modules().iter();
        let address = modules.find_map(|module| Some(Address(module.image.symbol_address(name)?) + module.bias));
        address.ok_or_else(|| LinkMapError::MissingSymbol(name.into()).into())
    }
}
