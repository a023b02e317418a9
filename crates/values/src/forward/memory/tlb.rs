//! The table that leads from an address to the working copy of its page. Machine code reads it too.

use super::page::{Marks, NO_MARKS, PAGE, Page};

/// No page has this address.
const NO_PAGE: u64 = 1;

/// What a [`Tlb`] has of one page.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TlbEntry {
    /// The address of the page.
    pub readable: u64,
    /// The same, but only if the page is noted as changed already.
    pub writable: u64,
    /// Where the host has the page's bytes.
    pub bytes: usize,
    /// Where the host has its [`Marks`]. They can be read even if the entry is empty.
    pub marks: usize,
}

impl TlbEntry {
    fn empty() -> Self {
        Self { readable: NO_PAGE, writable: NO_PAGE, bytes: 0, marks: address_of(&NO_MARKS) }
    }
}

fn address_of(marks: &Marks) -> usize {
    marks.as_ptr().expose_provenance()
}

/// The pages that were used lately, by the low bits of their numbers.
///
/// A page must be removed from it before it moves, is dropped, or gains or loses its marks.
pub struct Tlb {
    entries: Box<[TlbEntry; Self::ENTRIES]>,
    /// The index of each entry's frame.
    frames: Box<[usize; Self::ENTRIES]>,
}

impl Default for Tlb {
    fn default() -> Self {
        Self { entries: Box::new([TlbEntry::empty(); Self::ENTRIES]), frames: Box::new([0; Self::ENTRIES]) }
    }
}

impl Tlb {
    pub const ENTRIES: usize = 4096;

    #[inline(always)]
    fn index(start: u64) -> usize {
        (start / PAGE as u64) as usize % Self::ENTRIES
    }

    pub fn entries(&self) -> &[TlbEntry; Self::ENTRIES] {
        &self.entries
    }

    /// Returns the frame of the page at `start`, if the table has it for that kind of access.
    #[inline(always)]
    pub fn get(&self, start: u64, is_store: bool) -> Option<usize> {
        let (entry, frame) = (&self.entries[Self::index(start)], self.frames[Self::index(start)]);
        (start == if is_store { entry.writable } else { entry.readable }).then_some(frame)
    }

    pub fn insert(&mut self, start: u64, frame: usize, page: &mut Page, is_writable: bool) {
        let marks = address_of(page.marks());
        let (writable, bytes) = (if is_writable { start } else { NO_PAGE }, page.as_mut_ptr().expose_provenance());
        self.entries[Self::index(start)] = TlbEntry { readable: start, writable, bytes, marks };
        self.frames[Self::index(start)] = frame;
    }

    pub fn remove(&mut self, start: u64) {
        self.entries[Self::index(start)] = TlbEntry::empty();
    }
}
