//! One line for each packet of a source, with its offset in that source's stream.

use std::io::{self, Write};
use std::ops::ControlFlow;

use crate::decode::etm4::{Packet, PacketHandler, PacketReader};
use crate::decode::{self, Chunk, Protocol, TraceId};

pub fn list_packets(out: &mut dyn Write, chunks: &[Chunk], source: TraceId) -> io::Result<()> {
    let mut lister = Lister { out, base: 0, result: Ok(()) };
    for chunk in chunks {
        let Some(tracer) = chunk.tracers.iter().find(|tracer| tracer.id == source) else { continue };
        let Protocol::Etm4(config) = tracer.protocol;
        let mut reader = PacketReader::new(config);
        let mut length = lister.base;
        let flow = decode::split_chunk(chunk, source, |bytes, barrier| {
            reader.feed(bytes, &mut lister);
            length += bytes.len() as u64;
            if barrier {
                lister.base = length;
                lister.line(0, "barrier");
                reader = PacketReader::new(config);
            }
            if lister.result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        lister.base = length;
        if flow.is_break() {
            break;
        }
    }
    lister.result
}

struct Lister<'a> {
    out: &'a mut dyn Write,
    /// The length of the stream before the present reader began.
    base: u64,
    result: io::Result<()>,
}

impl Lister<'_> {
    fn line(&mut self, offset: u64, text: impl std::fmt::Display) {
        if self.result.is_ok() {
            self.result = writeln!(self.out, "{:>8}  {text}", self.base + offset);
        }
    }
}

impl PacketHandler for Lister<'_> {
    fn packet(&mut self, offset: u64, packet: Packet) {
        self.line(offset, packet);
    }
}
