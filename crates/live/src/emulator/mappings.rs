//! What the program has asked of its address space. The kernel knows only what QEMU has made of that.

use std::ops::Range;

use etmdb_capture::DontDumpMarks;
use etmdb_core::Address;
use nix::sys::mman::ProtFlags;
use rangemap::{RangeMap, RangeSet};

/// The outcome of the program's calls to `mmap`, `mprotect`, `mremap`, `munmap`, `madvise` and `brk`.
#[derive(Default)]
pub struct Mappings {
    /// The pages that it has mapped or protected itself. QEMU never maps them executable, and takes write permission
    /// from those whose code it has translated.
    pub protections: RangeMap<Address, ProtFlags>,
    /// The addresses of the heap, from the first program break to the latest.
    pub heap: Option<Range<Address>>,
    /// The addresses that have ever been marked `MADV_DONTDUMP`.
    pub kept_from_cores: DontDumpMarks,
    /// The addresses whose mark `mremap` would take along. `MADV_DODUMP` is ignored, since the marked bytes stay.
    marked: RangeSet<Address>,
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
            self.protections.remove(range.clone());
            self.marked.remove(range);
        }
    }

    pub fn remap(&mut self, from: Range<Address>, to: Range<Address>) {
        let protection = self.protections.get(&from.start).copied();
        // With an old length of zero, the call shows a shared mapping again.
        let is_marked = self.marked.contains(&from.start) || self.marked.overlaps(&from);
        self.unmap(from);
        self.unmap(to.clone());
        if let Some(protection) = protection {
            self.protect(to.clone(), protection);
        }
        if is_marked {
            self.keep_from_cores(to);
        }
    }

    pub fn keep_from_cores(&mut self, range: Range<Address>) {
        if !range.is_empty() {
            self.kept_from_cores.add(Some(range.start.0..range.end.0));
            self.marked.insert(range);
        }
    }

    pub fn note_break(&mut self, address: Address) {
        self.heap.get_or_insert(address..address).end = address;
    }
}
