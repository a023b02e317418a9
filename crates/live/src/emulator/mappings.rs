//! What the program has asked of its address space. The kernel knows only what QEMU has made of that.

use std::ops::Range;

use etmdb_core::Address;
use nix::sys::mman::ProtFlags;
use rangemap::RangeMap;

/// The outcome of the program's calls to `mmap`, `mprotect`, `mremap`, `munmap` and `brk`.
#[derive(Default)]
pub struct Mappings {
    /// The pages that it has mapped or protected itself. QEMU never maps them executable, and takes write permission
    /// from those whose code it has translated.
    pub protections: RangeMap<Address, ProtFlags>,
    /// The addresses of the heap, from the first program break to the latest.
    pub heap: Option<Range<Address>>,
}

impl Mappings {
    pub fn protect(&mut self, range: Range<Address>, protection: ProtFlags) {
        if !range.is_empty() {
            self.protections
                .insert(range, protection & (ProtFlags::PROT_READ | ProtFlags::PROT_WRITE | ProtFlags::PROT_EXEC));
        }
    }

    pub fn unmap(&mut self, range: Range<Address>) {
        if !range.is_empty() {
            self.protections.remove(range);
        }
    }

    pub fn remap(&mut self, from: Range<Address>, to: Range<Address>) {
        let protection = self.protections.get(&from.start).copied();
        self.unmap(from);
        match protection {
            Some(protection) => self.protect(to, protection),
            None => self.unmap(to),
        }
    }

    pub fn note_break(&mut self, address: Address) {
        self.heap.get_or_insert(address..address).end = address;
    }
}
