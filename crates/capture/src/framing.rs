//! Takes the frames out of a buffer that a sink stored or a port sent, and says what that took.

use std::sync::Arc;

use bytes::Bytes;
use etmdb_decode::{Aligned, CodeMap, Tracer, port};

/// Returns the frames of a buffer. `name` begins each of the notes.
pub fn find_frames(
    bytes: &Bytes,
    tracers: &[Tracer],
    code: Arc<dyn CodeMap>,
    name: &str,
    notes: &mut Vec<String>,
) -> Aligned {
    if port::is_from_port(bytes) {
        notes.push(format!("{name} has synchronisation packets: it is read as a TPIU's output."));
        return Aligned::as_it_is(port::frames(bytes).into(), tracers, code);
    }
    let aligned = Aligned::find(bytes, tracers, code);
    if aligned.was_padded {
        notes.push(format!("{name} is padded with halfword synchronisation packets, which are skipped."));
    }
    if aligned.offset > 0 {
        notes.push(format!(
            "{name} begins in the middle of a frame: the first whole one is at byte {}.",
            aligned.offset
        ));
    }
    match aligned.losses {
        0 => {}
        1 => notes.push(format!("{name} has lost bytes in one place, which is a gap.")),
        count => notes.push(format!("{name} has lost bytes in {count} places, each of which is a gap.")),
    }
    aligned
}
