//! Collects the code that a slice runs.
//!
//! A short slice lists each block as it first meets it. A long one only marks them, which costs one store and no
//! branch, and at its end goes through all the marks. It finds thousands, so the order of their addresses is kept, not
//! sorted for.

use std::ops::Range;

use etmdb_core::Address;
use etmdb_decode::{BlockId, Run};

use super::code_set::{CodeSet, merge};

/// The code that the slice under way has run.
#[derive(Default)]
pub(super) struct CodeCollector {
    /// The addresses of each block of this generation of the decoder's cache.
    extents: Vec<Range<Address>>,
    generation: u64,
    /// 1 for each block that has run. Its length is a multiple of 64.
    marks: Vec<u8>,
    /// The blocks that are marked, unless `is_dense`.
    listed: Vec<BlockId>,
    is_dense: bool,
    order: AddressOrder,
    ranges: Vec<Range<Address>>,
    /// Scratch space for the marked blocks that `order` has.
    in_order: Vec<Range<Address>>,
}

/// The order by address of the cache's first blocks.
#[derive(Default)]
struct AddressOrder {
    sorted: Vec<Range<Address>>,
    /// Each block's place in `sorted`.
    ranks: Vec<u32>,
    /// Scratch space, with a bit for each place.
    bits: Vec<u64>,
}

impl CodeCollector {
    pub fn add_run(&mut self, run: &Run) {
        self.ranges.push(run.start..run.end);
    }

    /// Learns of the blocks that are new to the cache. Its generation may change only between slices.
    #[inline]
    pub fn follow(&mut self, runs: &[Run], generation: u64) {
        if self.generation != generation {
            *self = Self { generation, ranges: std::mem::take(&mut self.ranges), ..Self::default() };
        }
        if self.extents.len() < runs.len() {
            self.extents.extend(runs[self.extents.len()..].iter().map(|run| run.start..run.end));
            self.marks.resize(runs.len().next_multiple_of(64), 0);
        }
    }

    /// Whether a slice of so many instructions has paid for a pass over the marks.
    pub fn is_long(&self, instructions: u64) -> bool {
        instructions > 1024 + self.marks.len() as u64 / 2
    }

    /// Returns a function that adds one of the cache's `count` blocks to a short slice.
    #[inline(always)]
    pub fn sparse_marker(&mut self, count: usize) -> impl FnMut(BlockId) {
        let (marks, listed) = (&mut self.marks[..count], &mut self.listed);
        move |id| {
            if std::mem::replace(&mut marks[id.0 as usize], 1) == 0 {
                listed.push(id);
            }
        }
    }

    /// Returns a function that adds one of the cache's `count` blocks to a long slice.
    #[inline(always)]
    pub fn dense_marker(&mut self, count: usize) -> impl FnMut(BlockId) {
        self.is_dense = true;
        let marks = &mut self.marks[..count];
        move |id| marks[id.0 as usize] = 1
    }

    /// Returns the code that has been collected, and leaves this empty.
    pub fn take(&mut self) -> CodeSet {
        if self.is_dense {
            self.is_dense = false;
            self.listed.clear();
            self.take_marks();
        }
        for id in self.listed.drain(..) {
            self.marks[id.0 as usize] = 0;
            self.ranges.push(self.extents[id.0 as usize].clone());
        }
        CodeSet::new(&mut self.ranges)
    }

    /// Adds the marked blocks to `ranges`, nearly all in order.
    fn take_marks(&mut self) {
        if self.extents.len() > self.order.ranks.len() + self.order.ranks.len() / 16 {
            self.order = AddressOrder::of(&self.extents);
        }
        let AddressOrder { sorted, ranks, bits } = &mut self.order;
        for (index, marks) in self.marks.as_chunks_mut::<64>().0.iter_mut().enumerate() {
            // The product has bit 0 of each byte in its top byte.
            let gather = |bytes: &[u8; 8]| u64::from_le_bytes(*bytes).wrapping_mul(0x0102_0408_1020_4080) >> 56;
            for block in ones(marks.as_chunks().0.iter().rfold(0, |word, bytes| word << 8 | gather(bytes))) {
                match ranks.get(64 * index + block) {
                    Some(&rank) => bits[rank as usize / 64] |= 1 << (rank % 64),
                    None => self.ranges.push(self.extents[64 * index + block].clone()),
                }
            }
            *marks = [0; 64];
        }
        // Joining these first leaves far fewer to be sorted together with the rest.
        for (word, sorted) in bits.iter_mut().zip(sorted.chunks(64)) {
            self.in_order.extend(ones(std::mem::take(word)).map(|place| sorted[place].clone()));
        }
        merge(&mut self.in_order);
        self.in_order.append(&mut self.ranges);
        std::mem::swap(&mut self.ranges, &mut self.in_order);
    }
}

impl AddressOrder {
    fn of(extents: &[Range<Address>]) -> Self {
        let mut blocks: Vec<_> = (0..extents.len()).collect();
        blocks.sort_unstable_by_key(|&block| extents[block].start);
        let mut ranks = vec![0; extents.len()];
        for (&block, rank) in blocks.iter().zip(0..) {
            ranks[block] = rank;
        }
        let sorted = blocks.iter().map(|&block| extents[block].clone()).collect();
        Self { sorted, ranks, bits: vec![0; extents.len().div_ceil(64)] }
    }
}

/// Returns the index of each bit that is set.
#[inline(always)]
fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = (word != 0).then_some(word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(index)
    })
}
