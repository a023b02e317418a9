//! One line for each packet of a source, with its offset in that source's stream.

use std::fmt::Display;
use std::io::{self, Write};
use std::ops::ControlFlow;

use etmdb_decode::{Chunk, PacketLister, TraceId};

/// Lists the packets of one source.
pub fn list_packets(out: &mut dyn Write, chunks: &[Chunk], source: TraceId) -> io::Result<()> {
    let streams = chunks.iter().map(|chunk| (chunk, source));
    visit_packets(streams, &mut |offset, text| writeln!(out, "{offset:>8}  {text}"))
}

/// Gives `each` the offset and the text of every packet, until it fails.
pub fn visit_packets<'a, E>(
    streams: impl IntoIterator<Item = (&'a Chunk, TraceId)>,
    each: &mut dyn FnMut(u64, &dyn Display) -> Result<(), E>,
) -> Result<(), E> {
    let mut visitor = PacketVisitor { each, base: 0, result: Ok(()) };
    for (chunk, source) in streams {
        let Some(tracer) = chunk.tracers.iter().find(|tracer| tracer.id == source) else { continue };
        let mut reader = PacketLister::new(tracer.protocol);
        let mut length = visitor.base;
        let flow = etmdb_decode::split_chunk(chunk, source, |bytes, barrier| {
            reader.feed(bytes, &mut |offset, text| visitor.line(offset, text));
            length += bytes.len() as u64;
            if barrier {
                visitor.base = length;
                visitor.line(0, &"barrier");
                reader = PacketLister::new(tracer.protocol);
            }
            if visitor.result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        visitor.base = length;
        if flow.is_break() {
            break;
        }
    }
    visitor.result
}

/// Passes packets on with their offsets in the whole stream, and keeps the first failure.
struct PacketVisitor<'a, E> {
    each: &'a mut dyn FnMut(u64, &dyn Display) -> Result<(), E>,
    /// The length of the stream before the present reader began.
    base: u64,
    result: Result<(), E>,
}

impl<E> PacketVisitor<'_, E> {
    fn line(&mut self, offset: u64, text: &dyn Display) {
        if self.result.is_ok() {
            self.result = (self.each)(self.base + offset, text);
        }
    }
}
