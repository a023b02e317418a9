//! The CoreSight formatter: one source's bytes to 16-byte frames.

use std::collections::VecDeque;

use etmdb_decode::TraceId;

pub const FRAME: usize = 16;
/// How many bytes of a frame hold data or IDs. The last holds the low bits of the even ones.
const SLOTS: usize = FRAME - 1;
/// How often the ID is repeated, so that frames can still be read once the first have been overwritten.
const FRAMES_PER_ID: usize = 8;
const PADDING: TraceId = TraceId(0);

pub struct Formatter {
    id: TraceId,
    frame: [u8; FRAME],
    used: usize,
    frames: usize,
}

impl Formatter {
    pub fn new(id: TraceId) -> Self {
        Self { id, frame: [0; FRAME], used: 0, frames: 0 }
    }

    pub fn write(&mut self, mut bytes: &[u8], output: &mut VecDeque<u8>) {
        if self.used > 0 {
            let (first, rest) = bytes.split_at(bytes.len().min(SLOTS - self.used));
            self.write_bytes(first, output);
            bytes = rest;
        }
        while let Some(&next) = bytes.first_chunk() {
            let id = self.frames.is_multiple_of(FRAMES_PER_ID).then_some(self.id);
            output.extend(&whole_frame(id, next));
            self.frames += 1;
            bytes = &bytes[SLOTS - usize::from(id.is_some())..];
        }
        self.write_bytes(bytes, output);
    }

    fn write_bytes(&mut self, bytes: &[u8], output: &mut VecDeque<u8>) {
        for &byte in bytes {
            if self.used == 0 && self.frames.is_multiple_of(FRAMES_PER_ID) {
                self.frame[0] = id_byte(self.id);
                self.used = 1;
            }
            if self.used.is_multiple_of(2) {
                self.frame[self.used] = byte & !1;
                self.frame[SLOTS] |= (byte & 1) << (self.used / 2);
            } else {
                self.frame[self.used] = byte;
            }
            self.used += 1;
            if self.used == SLOTS {
                self.end_frame(output);
            }
        }
    }

    /// Pads the last frame. The next one starts with the ID.
    pub fn flush(&mut self, output: &mut VecDeque<u8>) {
        if self.used > 0 {
            // An ID can only be in an even slot. Its low bit then says that the next byte is still the old source's.
            let slot = self.used & !1;
            if slot < self.used {
                self.frame[slot + 1] = self.frame[slot] | self.frame[SLOTS] >> (slot / 2) & 1;
                self.frame[SLOTS] |= 1 << (slot / 2);
            }
            self.frame[slot] = id_byte(PADDING);
            self.end_frame(output);
        }
        self.frames = 0;
    }

    fn end_frame(&mut self, output: &mut VecDeque<u8>) {
        output.extend(std::mem::take(&mut self.frame));
        self.used = 0;
        self.frames += 1;
    }
}

/// Returns a frame of the `id`, if there is one, and as many of the `bytes` as then fit.
fn whole_frame(id: Option<TraceId>, bytes: [u8; FRAME]) -> [u8; FRAME] {
    let mut frame = (u128::from_le_bytes(bytes) << (8 * u32::from(id.is_some()))).to_le_bytes();
    frame[SLOTS] = 0;
    for slot in (0..SLOTS).step_by(2) {
        frame[SLOTS] |= (frame[slot] & 1) << (slot / 2);
        frame[slot] &= !1;
    }
    if let Some(id) = id {
        frame[0] = id_byte(id);
    }
    frame
}

fn id_byte(id: TraceId) -> u8 {
    id.0 << 1 | 1
}
