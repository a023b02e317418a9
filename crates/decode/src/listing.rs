//! The packets of any protocol, as text.

use std::fmt::Display;

use super::reader::{PacketHandler, PacketReader, Parse};
use super::{Protocol, etm3, etm4};

/// Turns the bytes of one source into a description of each packet.
pub struct PacketLister(AnyReader);

enum AnyReader {
    Etm4(PacketReader<etm4::Parser>),
    Etm3(PacketReader<etm3::Parser>),
}

impl PacketLister {
    /// Makes a lister that starts at the first synchronisation point that it is fed.
    pub fn new(protocol: Protocol) -> Self {
        Self(match protocol {
            Protocol::Etm4(config) => AnyReader::Etm4(PacketReader::new(etm4::Parser::new(config))),
            Protocol::Etm3(config) => AnyReader::Etm3(PacketReader::new(etm3::Parser::new(config))),
        })
    }

    /// Gives `each` the offset and the text of every packet that these bytes complete.
    pub fn feed(&mut self, bytes: &[u8], each: &mut dyn FnMut(u64, &dyn Display)) {
        match &mut self.0 {
            AnyReader::Etm4(reader) => reader.feed(bytes, &mut PacketPrinter(each)),
            AnyReader::Etm3(reader) => reader.feed(bytes, &mut PacketPrinter(each)),
        }
    }
}

struct PacketPrinter<'a>(&'a mut dyn FnMut(u64, &dyn Display));

impl<P: Parse<Packet: Display>> PacketHandler<P> for PacketPrinter<'_> {
    fn packet(&mut self, offset: u64, packet: P::Packet) {
        self.0(offset, &packet);
    }
}
