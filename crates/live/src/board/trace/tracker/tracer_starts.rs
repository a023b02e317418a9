//! What trace shows of the times that its tracer was started.

use std::ops::ControlFlow;

use etmdb_decode::etm4::{self, ASYNC};
use etmdb_decode::{Chunk, Framing, Protocol, Tracer, first_bytes};

/// The packets that may come before a tracer's first A-sync: Ignore, with which a TRBE pads, Overflow and Discard.
const PREAMBLES: [&[u8]; 3] = [&[0x70], &[0x00, 0x05], &[0x00, 0x03]];

/// Returns whether the bytes are the start of a slice, as opposed to what a wrap left of one. A slice may hold no trace
/// at all.
pub fn opens_with_async(bytes: &[u8], framing: Framing, tracer: Tracer) -> bool {
    let separated;
    let mut opening = match framing {
        Framing::Raw(_) => bytes,
        Framing::Frames => {
            let Some(first) = first_bytes(bytes, tracer.id, 2 * ASYNC.len()) else { return false };
            separated = first;
            &separated
        }
    };
    if let Protocol::Etm3(_) = tracer.protocol {
        // The A-sync of ETMv3 and PTM has five zeros or more.
        return opening.is_empty() || (0..=6).any(|left_out| opening.starts_with(&ASYNC[left_out..]));
    }
    while let Some(rest) = PREAMBLES.iter().find_map(|packet| opening.strip_prefix(*packet)) {
        opening = rest;
    }
    opening.is_empty() || opening.starts_with(&ASYNC)
}

/// Returns how many time slices of one CPU the chunk is sure to hold.
pub fn count_slices(chunk: &Chunk, tracer: Tracer) -> usize {
    let Protocol::Etm4(config) = tracer.protocol else { return 0 };
    let mut stream = Vec::new();
    let _ = etmdb_decode::split_chunk(chunk, tracer.id, |bytes, _| {
        stream.extend_from_slice(bytes);
        ControlFlow::Continue(())
    });
    etm4::count_starts(&stream, config)
}
