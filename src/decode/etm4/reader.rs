//! Finds the packets in a stream that arrives in pieces and may start, or go wrong, anywhere.

use super::parser::{ATOMS, FIRST_ATOM_HEADER, Failure, Input, Parser};
use super::{Config, Packet};

/// An A-sync packet is this many zeros and then 0x80.
const ASYNC_ZEROS: u8 = 11;
/// What TRBE pads with.
const IGNORE: u8 = 0x70;

pub trait PacketHandler {
    /// `offset` is where the packet starts in its source's stream.
    fn packet(&mut self, offset: u64, packet: Packet);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    InStep,
    /// Looking for the end of an A-sync.
    Seeking {
        zeros: u8,
        skipped: Skipped,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Skipped {
    /// Nothing: we were in step when the zeros began.
    InStep,
    Padding,
    Reported,
}

#[derive(Clone, Debug)]
pub struct PacketReader {
    parser: Parser,
    state: State,
    /// The start of a packet that the last piece cut short.
    partial: Vec<u8>,
    /// How many bytes have been given.
    length: u64,
}

impl PacketReader {
    pub fn new(config: Config) -> Self {
        let state = State::Seeking { zeros: 0, skipped: Skipped::Padding };
        Self { parser: Parser::new(config), state, partial: Vec::new(), length: 0 }
    }

    /// Whether the stream so far ends inside a packet, rather than between two or in padding.
    pub fn is_cut_short(&self) -> bool {
        self.partial.iter().any(|&byte| byte != 0)
    }

    #[inline]
    pub fn feed(&mut self, mut bytes: &[u8], handler: &mut impl PacketHandler) {
        while !self.partial.is_empty()
            && let Some((&byte, rest)) = bytes.split_first()
        {
            let mut joined = std::mem::take(&mut self.partial);
            joined.push(byte);
            bytes = rest;
            self.length += 1;
            self.read(&joined, handler);
        }
        if !bytes.is_empty() {
            self.length += bytes.len() as u64;
            self.read(bytes, handler);
        }
    }

    /// Reads bytes that end at `self.length`.
    fn read(&mut self, mut bytes: &[u8], handler: &mut impl PacketHandler) {
        if self.state != State::InStep {
            bytes = self.seek(bytes, handler);
        }
        while let Some((&header, rest)) = bytes.split_first() {
            let offset = self.length - bytes.len() as u64;
            if header >= FIRST_ATOM_HEADER {
                handler.packet(offset, Packet::Atoms(ATOMS[usize::from(header - FIRST_ATOM_HEADER)]));
                bytes = rest;
                continue;
            }
            let mut input = Input(rest);
            bytes = match self.parser.parse(header, &mut input) {
                Ok(Packet::ASync) => {
                    self.state = State::Seeking { zeros: 2, skipped: Skipped::InStep };
                    self.seek(input.0, handler)
                }
                Ok(packet) => {
                    handler.packet(offset, packet);
                    input.0
                }
                Err(Failure::Malformed) => {
                    handler.packet(offset, Packet::Bad { header });
                    self.state = State::Seeking { zeros: 0, skipped: Skipped::Reported };
                    self.seek(input.0, handler)
                }
                Err(Failure::Incomplete) => return self.partial = bytes.to_vec(),
            };
        }
    }

    /// Returns what follows the next A-sync.
    #[cold]
    fn seek<'a>(&mut self, mut bytes: &'a [u8], handler: &mut impl PacketHandler) -> &'a [u8] {
        while let State::Seeking { zeros, skipped } = self.state
            && let Some((&byte, rest)) = bytes.split_first()
        {
            let offset = self.length - bytes.len() as u64;
            bytes = rest;
            self.state = match (byte, skipped) {
                (0, _) => State::Seeking { zeros: zeros.saturating_add(1), skipped },
                (0x80, _) if zeros >= ASYNC_ZEROS => {
                    handler.packet(offset - u64::from(ASYNC_ZEROS), Packet::ASync);
                    State::InStep
                }
                (IGNORE, Skipped::Padding) | (_, Skipped::Reported) => State::Seeking { zeros: 0, skipped },
                (_, Skipped::InStep | Skipped::Padding) => {
                    let packet =
                        if skipped == Skipped::InStep { Packet::Bad { header: 0 } } else { Packet::Unsynchronised };
                    handler.packet(offset - u64::from(zeros), packet);
                    State::Seeking { zeros: 0, skipped: Skipped::Reported }
                }
            };
        }
        bytes
    }
}
