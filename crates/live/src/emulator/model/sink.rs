//! A circular trace buffer, which keeps the newest frames and remembers where its chunks end.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_decode::{Chunk, Framing, Loss, Tracer};
use etmdb_image::AddressSpace;
use memmap2::MmapOptions;

use super::formatter::{FRAME, Formatter};

/// The most chunks that are kept. Each chunk may pin its own version of the code, which weighs far more than its few
/// bytes of trace.
const MAX_CHUNKS: usize = 4096;
/// The capacity of a buffer that is drained as it fills, and so never wraps.
pub const DRAINED: usize = usize::MAX;
/// What Linux writes over the first frame of a buffer that has wrapped.
const BARRIER: [u8; FRAME] = *b"\xff\xff\xff\x7f\xff\xff\xff\x7f\xff\xff\xff\x7f\xff\xff\xff\x7f";

/// The buffer, with the formatter that feeds it.
pub struct CircularBuffer {
    tracers: Arc<[Tracer]>,
    formatter: Formatter,
    capacity: usize,
    frames: VecDeque<u8>,
    /// How many bytes have left the front of `frames`.
    removed: u64,
    /// Where each finished chunk ends, counting the removed bytes too, and the code that it ran.
    ends: VecDeque<(u64, Arc<AddressSpace>)>,
    wrapped: bool,
}

impl CircularBuffer {
    /// Makes an empty buffer. `capacity` is a whole number of frames.
    pub fn new(tracer: Tracer, capacity: usize) -> Self {
        Self {
            tracers: [tracer].into(),
            formatter: Formatter::new(tracer.id),
            capacity,
            frames: VecDeque::new(),
            removed: 0,
            ends: VecDeque::new(),
            wrapped: false,
        }
    }

    pub fn write(&mut self, packets: &[u8]) {
        self.formatter.write(packets, &mut self.frames);
        self.wrap();
    }

    /// Ends the chunk, unless it is empty.
    pub fn cut(&mut self, code: impl FnOnce() -> Arc<AddressSpace>) {
        self.formatter.flush(&mut self.frames);
        let end = self.removed + self.frames.len() as u64;
        if end > self.ends.back().map_or(self.removed, |(end, _)| *end) {
            self.ends.push_back((end, code()));
        }
        self.wrap();
    }

    /// Takes the finished chunks.
    pub fn take(&mut self) -> Vec<Chunk> {
        let mut chunks = Vec::new();
        for (end, code) in self.ends.drain(..) {
            let loss = std::mem::take(&mut self.wrapped).then_some(Loss::Wrapped);
            let barrier: &[u8] = if loss.is_some() { &BARRIER } else { &[] };
            let length = (end - self.removed) as usize;
            let bytes = joined(barrier, &self.frames.make_contiguous()[..length]);
            self.frames.drain(..length);
            self.removed = end;
            let (framing, tracers) = (Framing::Frames, self.tracers.clone());
            chunks.push(Chunk { bytes, framing, tracers, code: Arc::new(code), thread: None, loss });
        }
        chunks
    }

    /// Whether it never wraps, and holds `bytes` or as many chunks as it should.
    pub fn needs_draining(&self, bytes: u64) -> bool {
        self.capacity == DRAINED && (self.frames.len() as u64 >= bytes || self.ends.len() >= MAX_CHUNKS)
    }

    /// Overwrites the oldest frames, as far as the limits require.
    fn wrap(&mut self) {
        if self.capacity == DRAINED {
            return;
        }
        if self.ends.len() > MAX_CHUNKS {
            self.overwrite((self.ends[0].0 - self.removed) as usize);
        }
        if self.frames.len() + usize::from(self.wrapped) * BARRIER.len() > self.capacity {
            self.overwrite(self.frames.len() + BARRIER.len() - self.capacity);
        }
    }

    fn overwrite(&mut self, length: usize) {
        self.frames.drain(..length);
        self.removed += length as u64;
        self.wrapped = true;
        while self.ends.pop_front_if(|(end, _)| *end <= self.removed).is_some() {}
    }
}

/// Returns a copy of two slices. A large one has a mapping of its own, since in the heap it would leave a hole when it
/// is dropped. Small allocations then split those holes, and the heap of a full history keeps growing.
fn joined(first: &[u8], second: &[u8]) -> Bytes {
    const LARGE: usize = 256 << 10;
    let length = first.len() + second.len();
    if length >= LARGE
        && let Ok(mut map) = MmapOptions::new().len(length).populate().map_anon()
    {
        map[..first.len()].copy_from_slice(first);
        map[first.len()..].copy_from_slice(second);
        return Bytes::from_owner(map);
    }
    [first, second].concat().into()
}
