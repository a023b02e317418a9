//! Keeps the newest trace in our own memory, for a sink whose driver cannot overwrite old trace in the AUX area.

use std::collections::VecDeque;
use std::ops::Range;

/// The last so many bytes of a stream. Positions count all the bytes ever added.
pub struct TailBuffer {
    bytes: VecDeque<u8>,
    limit: usize,
    end: u64,
}

impl TailBuffer {
    pub fn new(limit: u64) -> Self {
        Self { bytes: VecDeque::new(), limit: limit as usize, end: 0 }
    }

    /// Appends bytes, and returns the position of the first of them.
    pub fn add(&mut self, bytes: &[u8]) -> u64 {
        let kept = &bytes[bytes.len().saturating_sub(self.limit)..];
        self.bytes.drain(..(self.bytes.len() + kept.len()).saturating_sub(self.limit));
        self.bytes.extend(kept);
        let start = self.end;
        self.end += bytes.len() as u64;
        start
    }

    /// Returns the positions that are still held.
    pub fn window(&self) -> Range<u64> {
        self.end - self.bytes.len() as u64..self.end
    }

    /// Returns the bytes at `positions`, which must lie within [`Self::window`].
    pub fn read(&self, positions: Range<u64>) -> Vec<u8> {
        let first = self.window().start;
        self.bytes.range((positions.start - first) as usize..(positions.end - first) as usize).copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_bytes_make_way_and_positions_go_on() {
        let mut tail = TailBuffer::new(4);
        assert_eq!([tail.add(b"abc"), tail.add(b""), tail.add(b"def")], [0, 3, 3]);
        assert_eq!((tail.window(), tail.read(3..6)), (2..6, b"def".to_vec()));
        assert_eq!(tail.add(b"ghijkl"), 6);
        assert_eq!((tail.window(), tail.read(8..12)), (8..12, b"ijkl".to_vec()));
    }
}
