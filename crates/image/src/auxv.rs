//! The auxiliary vector, in which Linux tells a process where its parts are.

use bytes::Buf;

/// The key of the address of the program's headers.
pub const AT_PHDR: u64 = 3;
/// The key of the size of one program header.
pub const AT_PHENT: u64 = 4;
/// The key of the number of program headers.
pub const AT_PHNUM: u64 = 5;
/// The key of the page size.
pub const AT_PAGESZ: u64 = 6;
/// The key of the dynamic linker's load address.
pub const AT_BASE: u64 = 7;
/// The key of the program's entry point.
pub const AT_ENTRY: u64 = 9;
/// The key of the bits that say which features the processor has.
pub const AT_HWCAP: u64 = 16;
/// The key of the address of the program's name, which is at the top of the stack.
pub const AT_EXECFN: u64 = 31;
/// The key of the vDSO's address.
pub const AT_SYSINFO_EHDR: u64 = 33;
/// The bit of `AT_HWCAP` for pointer authentication, in AArch64.
pub const HWCAP_PACA: u64 = 1 << 30;
/// The one for the instruction that sets PSTATE.SSBS.
pub const HWCAP_SSBS: u64 = 1 << 28;
/// The bit of `AT_HWCAP` for the atomic instructions of Armv8.1.
pub const HWCAP_ATOMICS: u64 = 1 << 8;

/// The bytes of an auxiliary vector, as `/proc/PID/auxv` has them.
#[derive(Clone, Copy)]
pub struct Auxv<'a>(pub &'a [u8]);

impl Auxv<'_> {
    /// Returns the size of the process's pointers, which the size of its program headers gives away.
    pub fn word_size(self) -> usize {
        const ELF32_PHDR_SIZE: u64 = 32;
        if self.entry(AT_PHENT, 4) == Some(ELF32_PHDR_SIZE) { 4 } else { 8 }
    }

    /// Returns the value of the entry with this key.
    pub fn get(self, key: u64) -> Option<u64> {
        self.entry(key, self.word_size())
    }

    /// Does as [`Self::get`], for a vector whose words are known to have `word_size` bytes.
    pub fn entry(self, key: u64, word_size: usize) -> Option<u64> {
        let pair = |mut entry: &[u8]| (entry.get_uint_le(word_size), entry.get_uint_le(word_size));
        self.0.chunks_exact(2 * word_size).map(pair).find(|entry| entry.0 == key).map(|(_, value)| value)
    }
}
