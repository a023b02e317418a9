//! The layout of an epoch's member: blocks of data that can each be unpacked alone, the index, and a trailer.

use std::io::{self, Write};

use bytes::{Buf, BufMut, Bytes};

use super::index::Block;

/// The size of every block but the last, once it is unpacked.
pub const BLOCK: usize = 64 << 10;
/// The index's sizes as it is stored and unpacked, and the checksum of it and of those.
const TRAILER: usize = 8 + 8 + 4;
/// An index unpacks to at most this many times its size, which bounds what a small file can make a reader allocate.
const INDEX_RATIO: usize = 16;

/// Compresses an epoch's data as it comes.
pub struct BlockWriter<'a> {
    out: &'a mut dyn Write,
    pending: Vec<u8>,
    packed: Vec<u8>,
    blocks: Vec<Block>,
}

impl<'a> BlockWriter<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        let packed = vec![0; lz4_flex::block::get_maximum_output_size(BLOCK)];
        Self { out, pending: Vec::with_capacity(BLOCK), packed, blocks: Vec::new() }
    }

    pub fn push(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (first, rest) = bytes.split_at(bytes.len().min(BLOCK - self.pending.len()));
            self.pending.extend_from_slice(first);
            bytes = rest;
            if self.pending.len() == BLOCK {
                self.end_block()?;
            }
        }
        Ok(())
    }

    /// Writes what is left, and returns the list of blocks.
    pub fn finish(mut self) -> io::Result<Vec<Block>> {
        if !self.pending.is_empty() {
            self.end_block()?;
        }
        Ok(self.blocks)
    }

    fn end_block(&mut self) -> io::Result<()> {
        let size = lz4_flex::block::compress_into(&self.pending, &mut self.packed).map_err(io::Error::other)?;
        self.pending.clear();
        self.blocks.push(Block { size: size as u32, crc32: crc32fast::hash(&self.packed[..size]) });
        self.out.write_all(&self.packed[..size])
    }
}

/// Returns the end of a member that has this encoded index.
pub fn pack_index(index: &[u8]) -> Vec<u8> {
    let mut bytes = lz4_flex::block::compress(index);
    let size = bytes.len();
    // The reader compares the index with the whole member, so padding before it keeps the ratio.
    let padding = vec![0; index.len().div_ceil(INDEX_RATIO).saturating_sub(size)];
    bytes.put_u64_le(size as u64);
    bytes.put_u64_le(index.len() as u64);
    bytes.put_u32_le(crc32fast::hash(&bytes));
    [padding, bytes].concat()
}

/// Returns what comes before a member's index, and the index in its encoding. Returns `None` if that is damaged.
pub fn unpack_index(member: &Bytes) -> Option<(Bytes, Vec<u8>)> {
    let end = member.len().checked_sub(TRAILER)?;
    let mut trailer = &member[end..];
    let start = end.checked_sub(usize::try_from(trailer.get_u64_le()).ok()?)?;
    let length = usize::try_from(trailer.get_u64_le()).ok()?;
    if trailer.get_u32_le() != crc32fast::hash(&member[start..member.len() - 4]) || length / INDEX_RATIO > member.len()
    {
        return None;
    }
    Some((member.slice(..start), unpack(&member[start..end], length)?))
}

fn unpack(packed: &[u8], most: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(most).ok()?;
    bytes.resize(most, 0);
    let length = lz4_flex::block::decompress_into(packed, &mut bytes).ok()?;
    bytes.truncate(length);
    Some(bytes)
}

/// An epoch's data, still compressed. A block that fails its checksum is `None`.
#[derive(Default)]
pub struct Blocks(Vec<Option<Bytes>>);

impl Blocks {
    /// Checks the blocks that `data` starts with. Returns `None` if it is too short for them.
    pub fn check(mut data: Bytes, list: &[Block]) -> Option<Self> {
        let check = |block: &Block| {
            let size = Some(block.size as usize).filter(|size| (1..=data.len()).contains(size))?;
            Some(Some(data.split_to(size)).filter(|bytes| crc32fast::hash(bytes) == block.crc32))
        };
        list.iter().map(check).collect::<Option<_>>().map(Self)
    }

    pub fn has_damage(&self) -> bool {
        self.0.iter().any(Option::is_none)
    }

    /// Returns a block's bytes, unless it is damaged or there is no such block.
    pub fn unpack(&self, number: u64) -> Option<Bytes> {
        let packed = self.0.get(usize::try_from(number).ok()?)?.as_ref()?;
        // No byte of LZ4 stands for more than 255.
        unpack(packed, BLOCK.min(packed.len().saturating_mul(255))).map(Bytes::from)
    }
}
