//! A page of memory, of which any byte may be unknown.

use std::ops::Range;

use crate::forward::loss::Loss;

/// The size of a page, whatever the kernel's.
pub const PAGE: usize = 4096;
const WORDS: usize = PAGE / 8;
/// A word's mark has a bit for each byte that is unknown, and from this bit up, one for each that is guarded.
const GUARDED: usize = 8;

/// A byte, or why it is not known.
pub type Byte = Result<u8, Loss>;

#[derive(Clone)]
pub struct Page {
    bytes: [u8; PAGE],
    /// A mark for each word, which is zero if a micro-operation may access all of it.
    marks: [u16; WORDS],
    /// The loss of each word's unknown bytes.
    losses: Option<Box<[Loss; WORDS]>>,
}

impl Page {
    pub const ZERO: Self = Self { bytes: [0; PAGE], marks: [0; WORDS], losses: None };

    /// Returns `N` bytes, unless they pass the end of the page, or any is guarded or unknown.
    #[inline(always)]
    pub fn plain<const N: usize>(&mut self, offset: usize) -> Option<&mut [u8; N]> {
        let last = offset + N - 1;
        if last >= PAGE || self.marks[offset / 8] | self.marks[last / 8] != 0 && self.is_marked(offset..last + 1) {
            return None;
        }
        self.bytes[offset..].first_chunk_mut()
    }

    /// Whether any of up to eight bytes is guarded or unknown.
    #[cold]
    fn is_marked(&self, part: Range<usize>) -> bool {
        let bytes = |word: usize| self.marks.get(word).map_or(0, |mark| (mark | mark >> GUARDED) & 0xff);
        let marked = bytes(part.start / 8) | bytes(part.start / 8 + 1) << 8;
        marked >> (part.start % 8) & ((1 << part.len()) - 1) != 0
    }

    pub fn get(&self, offset: usize) -> Byte {
        match &self.losses {
            Some(losses) if self.marks[offset / 8] >> (offset % 8) & 1 == 1 => Err(losses[offset / 8]),
            _ => Ok(self.bytes[offset]),
        }
    }

    pub fn set(&mut self, offset: usize, byte: Byte) {
        let (word, bit) = (offset / 8, 1 << (offset % 8));
        match byte {
            Ok(byte) => {
                self.bytes[offset] = byte;
                self.marks[word] &= !bit;
            }
            Err(loss) => {
                self.losses.get_or_insert_with(|| Box::new([loss; WORDS]))[word] = loss;
                self.marks[word] |= bit;
            }
        }
    }

    /// Makes a part known, and returns it for the caller to fill.
    pub fn overwrite(&mut self, part: Range<usize>) -> &mut [u8] {
        if self.losses.is_some() {
            for offset in part.clone() {
                self.marks[offset / 8] &= !(1 << (offset % 8));
            }
        }
        &mut self.bytes[part]
    }

    pub fn forget(&mut self, part: Range<usize>, loss: Loss) {
        for offset in part {
            self.set(offset, Err(loss));
        }
    }

    pub fn is_guarded(&self, offset: usize) -> bool {
        self.marks[offset / 8] >> (GUARDED + offset % 8) & 1 == 1
    }

    /// Guards these parts, and no others.
    pub fn set_guards(&mut self, parts: impl Iterator<Item = Range<usize>>) {
        for mark in &mut self.marks {
            *mark &= (1 << GUARDED) - 1;
        }
        for offset in parts.flatten() {
            self.marks[offset / 8] |= 1 << (GUARDED + offset % 8);
        }
    }

    /// Returns the offsets of the known bytes that differ from the start of the page as `other` has it.
    pub fn differences(&self, other: &[u8]) -> impl Iterator<Item = usize> {
        let length = if self.bytes[..other.len()] == *other { 0 } else { other.len() };
        (0..length).filter(|&offset| self.get(offset).is_ok_and(|byte| byte != other[offset]))
    }
}

/// Returns the address of the page that holds an address.
pub fn page_of(address: u64) -> u64 {
    address & !(PAGE as u64 - 1)
}

/// Returns the offsets in a page of the addresses of `range` that lie in it.
pub fn part_in(page: u64, range: &Range<u64>) -> Range<usize> {
    let offset = |address: u64| address.saturating_sub(page).min(PAGE as u64) as usize;
    offset(range.start)..offset(range.end)
}

/// Returns the addresses of a page.
pub fn page_range(page: u64) -> Range<u64> {
    page..page.saturating_add(PAGE as u64)
}
