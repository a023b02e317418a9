//! Frames as they leave a TPIU's port: at any offset, with synchronisation packets among them.
//!
//! Both packets would set the reserved trace ID 0x7f, so no frame holds either.

use super::frames::{BARRIER, FRAME};

/// Comes between frames.
const FULL_SYNC: [u8; 4] = [0xff, 0xff, 0xff, 0x7f];
/// Comes between any two halfwords.
const HALFWORD_SYNC: [u8; 2] = [0xff, 0x7f];

/// Whether the bytes hold a synchronisation packet that is not part of one of Linux's barriers.
pub fn is_from_port(bytes: &[u8]) -> bool {
    // Twice the longest period that a TPIU can be set to.
    let start = &bytes[..bytes.len().min(2 * 4096 * FRAME)];
    let between_barriers = start.as_chunks::<FRAME>().0.split(|frame| *frame == BARRIER);
    between_barriers.into_iter().any(|frames| find_sync(frames.as_flattened()).is_some())
}

/// Returns the frames as a sink would have stored them, with a barrier where the port lost bytes.
pub fn frames(bytes: &[u8]) -> Vec<u8> {
    let mut frames = Vec::with_capacity(bytes.len());
    // Before the first packet, there is no telling where frames start.
    let mut sync = find_sync(bytes);
    while let Some(start) = sync.map(|sync| sync + FULL_SYNC.len()) {
        sync = find_sync(&bytes[start..]).map(|length| start + length);
        let (halfwords, odd) = bytes[start..sync.unwrap_or(bytes.len())].as_chunks::<2>();
        let before = frames.len();
        frames.extend(halfwords.iter().filter(|&&halfword| halfword != HALFWORD_SYNC).flatten());
        // The loss could be anywhere since the packet before.
        if sync.is_some() && !(odd.is_empty() && frames.len().is_multiple_of(FRAME)) {
            frames.truncate(before);
            frames.extend(BARRIER);
        }
    }
    frames
}

/// Returns the bytes without halfword packets, which a port that sends no full ones may still pad with.
pub(super) fn without_padding(bytes: &[u8]) -> Vec<u8> {
    let (mut kept, mut start) = (Vec::with_capacity(bytes.len()), 0);
    for at in padding(bytes) {
        kept.extend(&bytes[start..at]);
        start = at + HALFWORD_SYNC.len();
    }
    kept.extend(&bytes[start..]);
    kept
}

/// Returns the offset of each halfword packet that is no part of a barrier.
pub(super) fn padding(bytes: &[u8]) -> impl Iterator<Item = usize> {
    let is_in_barrier = |end: usize| {
        bytes[..end].ends_with(&BARRIER[..8])
            || bytes[..end].ends_with(&FULL_SYNC) && bytes[end..].starts_with(&FULL_SYNC)
    };
    memchr::memmem::find_iter(bytes, &HALFWORD_SYNC).filter(move |at| !is_in_barrier(at + HALFWORD_SYNC.len()))
}

fn find_sync(bytes: &[u8]) -> Option<usize> {
    memchr::memmem::find(bytes, &FULL_SYNC)
}
