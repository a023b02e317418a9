//! CoreSight formatter frames: 16 bytes that interleave up to 15 bytes of several sources.
//!
//! Odd bytes are data. An even byte with bit 0 set changes the trace ID; otherwise it is data whose real bit 0 is in
//! the last byte of the frame. After an ID change, that bit instead says whether one more byte belongs to the old ID.

use super::TraceId;

pub(super) const FRAME: usize = 16;

/// What Linux writes over a frame where a sink lost data.
pub const BARRIER: [u8; FRAME] = 0x7fff_ffff_7fff_ffff_7fff_ffff_7fff_ffff_u128.to_le_bytes();

/// Bit 0 of each even byte.
const ID_FLAGS: u128 = 0x0001_0001_0001_0001_0001_0001_0001_0001;

/// Each value of the last byte, with its bits moved to where they belong in the frame.
static LOW_BITS: [u128; 256] = {
    let mut table = [0; 256];
    let mut index = 0;
    while index < 256 * 8 {
        let (value, bit) = (index / 8, index % 8);
        table[value] |= ((value >> bit & 1) as u128) << (16 * bit);
        index += 1;
    }
    table
};

/// The bytes of each source. One more slot holds those that came before any ID.
pub(super) struct Streams(Vec<Vec<u8>>);

impl Streams {
    pub fn new() -> Self {
        Self(vec![Vec::new(); 129])
    }

    pub fn clear(&mut self) {
        for stream in &mut self.0 {
            stream.clear();
        }
    }

    /// Adds the first `count` bytes of a word. Storing all of it is quicker than a copy of varying length.
    #[inline(always)]
    fn append(&mut self, id: u8, word: u128, count: usize) {
        let stream = &mut self.0[usize::from(id)];
        let length = stream.len() + count;
        stream.extend_from_slice(&word.to_le_bytes());
        stream.truncate(length);
    }

    pub fn of(&self, id: TraceId) -> &[u8] {
        // ID 0 is padding, and those from 0x70 up are reserved. The formatter uses only odd ones of those, and Linux
        // before 6.3 gave the even ones to CPUs 48 to 55.
        let is_source = (0x01..0x70).contains(&id.0) || (0x70..0x80).contains(&id.0) && id.0.is_multiple_of(2);
        if is_source { &self.0[usize::from(id.0)] } else { &[] }
    }
}

/// The ID in force, which is all that carries from one frame to the next.
#[derive(Clone, Copy, Debug)]
pub(super) struct Deformatter(u8);

impl Deformatter {
    /// The state at the start of a buffer and after a barrier, where the source is not known.
    pub const START: Self = Self(128);

    /// Separates whole frames up to the first barrier. Returns the offset of the barrier, if there is one.
    pub fn separate(&mut self, bytes: &[u8], streams: &mut Streams) -> Option<usize> {
        for (index, frame) in bytes.as_chunks::<FRAME>().0.iter().enumerate() {
            let word = u128::from_le_bytes(*frame);
            let data = word | LOW_BITS[usize::from(frame[15])];
            if word & ID_FLAGS == 0 {
                streams.append(self.0, data, 15);
            } else if *frame == BARRIER {
                return Some(index * FRAME);
            } else {
                self.mixed_frame(data, frame, streams);
            }
        }
        None
    }

    /// Returns the state after these frames, barriers and all. It looks no further back than the last ID.
    pub fn after(self, bytes: &[u8]) -> Self {
        let last = bytes.as_chunks::<FRAME>().0.iter().rfind(|&&frame| u128::from_le_bytes(frame) & ID_FLAGS != 0);
        match last {
            Some(&BARRIER) => Self::START,
            _ => last
                .and_then(|frame| frame.iter().step_by(2).rfind(|&even| even & 1 != 0))
                .map_or(self, |id| Self(id >> 1)),
        }
    }

    /// Returns a frame of padding after which a deformatter is in this state. It is a barrier if no ID is in force.
    pub fn as_frame(self) -> [u8; FRAME] {
        if self.0 == Self::START.0 {
            return BARRIER;
        }
        let mut frame = [0; FRAME];
        frame[0] = 1;
        frame[14] = self.0 << 1 | 1;
        frame
    }

    /// Separates a frame that changes the ID. `word` is the frame with its low bits in place.
    fn mixed_frame(&mut self, word: u128, frame: &[u8; FRAME], streams: &mut Streams) {
        let (mut ids, mut start) = (u128::from_le_bytes(*frame) & ID_FLAGS, 0);
        while ids != 0 {
            let at = ids.trailing_zeros() as usize / 8;
            let is_late = usize::from(frame[15] >> (at / 2) & 1 != 0 && at < 14);
            streams.append(self.0, word >> (8 * start), at - start);
            streams.append(self.0, frame[at + 1].into(), is_late);
            self.0 = frame[at] >> 1;
            ids &= ids - 1;
            start = at + 1 + is_late;
        }
        streams.append(self.0, word >> (8 * start), 15 - start);
    }
}

/// Returns at least the first `count` bytes of one source, if it has as many. Returns `None` if a barrier comes first,
/// or data whose source was named in a frame that is gone.
pub fn first_bytes(frames: &[u8], source: TraceId, count: usize) -> Option<Vec<u8>> {
    let (mut deformatter, mut streams) = (Deformatter::START, Streams::new());
    for frame in frames.chunks(FRAME) {
        if deformatter.separate(frame, &mut streams).is_some()
            || !streams.0[usize::from(Deformatter::START.0)].is_empty()
        {
            return None;
        }
        if streams.of(source).len() >= count {
            break;
        }
    }
    Some(streams.of(source).to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn separate(bytes: &[u8]) -> (Streams, Option<usize>) {
        let (mut deformatter, mut streams) = (Deformatter::START, Streams::new());
        let barrier = deformatter.separate(bytes, &mut streams);
        (streams, barrier)
    }

    #[test]
    fn id_changes_take_effect_at_once_or_a_byte_late() {
        let frame = [0x21, 0xa1, 0xa2, 0xa3, 0x23, 0xa4, 0xb0, 0xb2, 0x01, 0, 0, 0, 0, 0, 0x21, 0b0000_1100];
        let plain = [0x10; 16];
        let (streams, barrier) = separate(&[frame, plain].concat());
        assert_eq!(streams.of(TraceId(0x11)), [0xb1, 0xb2]);
        let mut expected = [[0xa1, 0xa2, 0xa3, 0xa4].as_slice(), &[0x10; 15]].concat();
        expected[4 + 8] = 0x11;
        assert_eq!(streams.of(TraceId(0x10)), expected);
        assert!(streams.of(TraceId(0)).is_empty());
        assert_eq!(barrier, None);
    }

    #[test]
    fn a_barrier_ends_the_frames() {
        let frame = [0x21, 1, 0x01, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let (streams, barrier) = separate(&[frame, BARRIER, frame].concat());
        assert_eq!((streams.of(TraceId(0x10)), barrier), ([1].as_slice(), Some(16)));
    }

    #[test]
    fn a_sync_word_and_runs_of_ff_belong_to_no_source() {
        let (streams, _) = separate(&[[0xff, 0xff, 0xff, 0x7f].as_slice(), &[0xff; 47]].concat());
        assert!((0..=0x7f).all(|id| streams.of(TraceId(id)).is_empty()));
    }
}
