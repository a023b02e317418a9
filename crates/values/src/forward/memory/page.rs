//! A page of memory, of which any byte may be unknown.

use std::ops::Range;

use crate::forward::loss::Loss;

/// The size of a page, whatever the kernel's.
pub const PAGE: usize = 4096;
const WORDS: usize = PAGE / 8;
/// The bits of a byte's mark.
const UNKNOWN: u8 = 1;
const GUARDED: u8 = 2;

/// A byte, or why it is not known.
pub type Byte = Result<u8, Loss>;

/// A mark for each byte of a page, which is zero if a micro-operation may access it.
///
/// Machine code reads an access's marks before it knows that the access is within the page, so there are spare ones.
pub type Marks = [u8; PAGE + 8];

pub static NO_MARKS: Marks = [0; PAGE + 8];

#[derive(Clone)]
pub struct Page {
    bytes: [u8; PAGE],
    /// Its marks, unless it has never had any.
    marks: Option<Box<Marks>>,
    /// The loss of each word's unknown bytes.
    losses: Option<Box<[Loss; WORDS]>>,
}

impl Page {
    pub const ZERO: Self = Self { bytes: [0; PAGE], marks: None, losses: None };

    /// Returns how much room it takes.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.marks.as_deref().map_or(0, size_of_val) + self.losses.as_deref().map_or(0, size_of_val)
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr()
    }

    pub fn has_marks(&self) -> bool {
        self.marks.is_some()
    }

    pub fn marks(&self) -> &Marks {
        self.marks.as_deref().unwrap_or(&NO_MARKS)
    }

    fn marks_mut(&mut self) -> &mut Marks {
        self.marks.get_or_insert_with(|| Box::new(NO_MARKS))
    }

    /// Clears a bit in the marks of a part.
    fn unmark(&mut self, part: Range<usize>, bit: u8) {
        if let Some(marks) = &mut self.marks {
            for mark in &mut marks[part] {
                *mark &= !bit;
            }
        }
    }

    /// Returns `N` bytes, unless they pass the end of the page, or any is guarded or unknown.
    #[inline(always)]
    pub fn plain<const N: usize>(&mut self, offset: usize) -> Option<&mut [u8; N]> {
        if self.marks.as_ref().is_some_and(|marks| marks[offset..].first_chunk() != Some(&[0; N])) {
            return None;
        }
        self.bytes[offset..].first_chunk_mut()
    }

    pub fn get(&self, offset: usize) -> Byte {
        match &self.losses {
            Some(losses) if self.marks()[offset] & UNKNOWN != 0 => Err(losses[offset / 8]),
            _ => Ok(self.bytes[offset]),
        }
    }

    pub fn set(&mut self, offset: usize, byte: Byte) {
        match byte {
            Ok(byte) => self.overwrite(offset..offset + 1)[0] = byte,
            Err(loss) => {
                self.losses.get_or_insert_with(|| Box::new([loss; WORDS]))[offset / 8] = loss;
                self.marks_mut()[offset] |= UNKNOWN;
            }
        }
    }

    /// Makes a part known, and returns it for the caller to fill.
    pub fn overwrite(&mut self, part: Range<usize>) -> &mut [u8] {
        self.unmark(part.clone(), UNKNOWN);
        &mut self.bytes[part]
    }

    pub fn forget(&mut self, part: Range<usize>, loss: Loss) {
        for offset in part {
            self.set(offset, Err(loss));
        }
    }

    pub fn is_guarded(&self, offset: usize) -> bool {
        self.marks()[offset] & GUARDED != 0
    }

    /// Guards these parts, and no others.
    pub fn set_guards(&mut self, parts: impl Iterator<Item = Range<usize>>) {
        self.unmark(0..PAGE, GUARDED);
        for part in parts {
            for mark in &mut self.marks_mut()[part] {
                *mark |= GUARDED;
            }
        }
    }

    /// Returns the offsets at which it and another page do not have the same known byte, or both an unknown one.
    pub fn disagreements<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = usize> + 'a {
        let words = (0..PAGE).step_by(8).filter(|&start| {
            let word = start..start + 8;
            self.bytes[word.clone()] != other.bytes[word.clone()] || self.marks()[word.clone()] != other.marks()[word]
        });
        let is_same = self.bytes == other.bytes && self.marks() == other.marks();
        let offsets = words.take(if is_same { 0 } else { WORDS }).flat_map(|start| start..start + 8);
        offsets.filter(|&offset| self.get(offset).ok() != other.get(offset).ok())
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
