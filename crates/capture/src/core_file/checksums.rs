//! The checksums of a core's memory, which a recording keeps beside it. Each is checked when its piece is first read.

use std::sync::OnceLock;

use bytes::Bytes;
use etmdb_core::Address;

/// How much of a segment each checksum is of.
pub const PIECE: usize = 64 << 10;

/// Returns the checksum of the piece at `address`.
pub fn checksum(address: Address, piece: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&address.0.to_le_bytes());
    hasher.update(piece);
    hasher.finalize().to_le_bytes()
}

/// The checksums of one segment, and what has come of each.
pub struct Checksums {
    expected: Bytes,
    verdicts: Vec<OnceLock<bool>>,
}

impl Checksums {
    /// Takes those of a segment of `size` bytes from the start of `list`.
    pub fn take(list: &mut Bytes, size: usize) -> Self {
        let count = size.div_ceil(PIECE);
        Self { expected: list.split_to(list.len().min(4 * count)), verdicts: vec![OnceLock::new(); count] }
    }

    /// Returns a segment's bytes from `offset` to the end of that piece, or none if the piece is damaged.
    pub fn sound_part<'a>(&self, start: Address, segment: &'a [u8], offset: usize) -> &'a [u8] {
        let number = offset / PIECE;
        let Some((piece, verdict)) = segment.chunks(PIECE).nth(number).zip(self.verdicts.get(number)) else {
            return &[];
        };
        let actual = || checksum(start + (number * PIECE) as u64, piece);
        let is_sound = *verdict.get_or_init(|| self.expected.chunks(4).nth(number) == Some(&actual()));
        if is_sound { piece.get(offset % PIECE..).unwrap_or_default() } else { &[] }
    }
}
