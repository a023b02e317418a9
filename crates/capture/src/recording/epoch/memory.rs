//! The memory of every snapshot in a recording, unpacked as it is read.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use etmdb_core::Address;

use super::blocks::{BLOCK, Blocks};
use crate::core_file::Core;

/// How many unpacked blocks are kept.
const CACHED_BLOCKS: usize = 128;

/// Where the bytes of an extent are.
pub enum Source {
    Unknown,
    Zero,
    /// They start at this offset in the epoch's data.
    Stored(u64),
    /// They are these, which are a part of a file.
    File(Bytes),
}

/// The differences of one snapshot from the next.
#[derive(Default)]
pub struct Layer {
    /// The extents, which are in address order and do not overlap.
    pub extents: Vec<(Range<u64>, Source)>,
    pub blocks: Blocks,
}

/// A block that has been unpacked, with the numbers of its epoch and of itself.
type CachedBlock = ((usize, u64), Bytes);

/// The layers of all epochs, oldest first, and the core behind the newest.
pub struct Memory {
    layers: Vec<Layer>,
    core: Option<Core>,
    /// The most recently used comes first.
    cache: Mutex<VecDeque<CachedBlock>>,
}

impl Memory {
    pub fn new(layers: Vec<Layer>, core: Option<Core>) -> Self {
        Self { layers, core, cache: Mutex::default() }
    }

    /// Fills the start of `buffer` from an epoch's snapshot, and returns how many bytes were known. `areas` are the
    /// addresses that the snapshot has, in order.
    pub fn read(&self, epoch: usize, areas: &[Range<u64>], address: Address, buffer: &mut [u8]) -> usize {
        let mut done = 0;
        while done < buffer.len() {
            let at = address.0 + done as u64;
            let Some(area) = areas.get(areas.partition_point(|area| area.end <= at)).filter(|area| area.start <= at)
            else {
                break;
            };
            match self.read_piece(epoch, at, at_most(&mut buffer[done..], area.end - at)) {
                0 => break,
                length => done += length,
            }
        }
        done
    }

    /// Reads as far as the bytes have one source.
    fn read_piece(&self, epoch: usize, address: u64, mut buffer: &mut [u8]) -> usize {
        for (number, layer) in self.layers.iter().enumerate().skip(epoch) {
            let after = layer.extents.partition_point(|(range, _)| range.end <= address);
            let Some((range, source)) = layer.extents.get(after) else { continue };
            let Some(offset) = address.checked_sub(range.start) else {
                buffer = at_most(buffer, range.start - address);
                continue;
            };
            let buffer = at_most(buffer, range.end - address);
            return match source {
                Source::Unknown => 0,
                Source::Zero => {
                    buffer.fill(0);
                    buffer.len()
                }
                Source::Stored(start) => copy(&self.stored(number, start + offset), buffer),
                Source::File(bytes) => copy(&bytes[offset as usize..], buffer),
            };
        }
        self.core.as_ref().map_or(0, |core| copy(core.bytes_at(Address(address)), buffer))
    }

    /// Returns an epoch's data from `offset` to the end of that block. There is none if the block is damaged.
    pub fn stored(&self, epoch: usize, offset: u64) -> Bytes {
        let block = self.block(epoch, offset / BLOCK as u64).unwrap_or_default();
        block.slice(block.len().min((offset % BLOCK as u64) as usize)..)
    }

    fn block(&self, epoch: usize, number: u64) -> Option<Bytes> {
        let lock = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let mut cache = lock();
        if let Some(place) = cache.iter().position(|(key, _)| *key == (epoch, number)) {
            let entry = cache.remove(place)?;
            cache.push_front(entry.clone());
            return Some(entry.1);
        }
        // Other threads go on reading while this one unpacks.
        drop(cache);
        let bytes = self.layers[epoch].blocks.unpack(number)?;
        let mut cache = lock();
        cache.truncate(CACHED_BLOCKS - 1);
        cache.push_front(((epoch, number), bytes.clone()));
        Some(bytes)
    }
}

fn at_most(buffer: &mut [u8], length: u64) -> &mut [u8] {
    let length = length.min(buffer.len() as u64) as usize;
    &mut buffer[..length]
}

fn copy(bytes: &[u8], buffer: &mut [u8]) -> usize {
    let length = bytes.len().min(buffer.len());
    buffer[..length].copy_from_slice(&bytes[..length]);
    length
}
