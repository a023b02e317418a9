//! Finds the packets in a stream that arrives in pieces and may start, or go wrong, anywhere.

use std::fmt;

/// One protocol's packets.
pub trait Parse {
    type Packet: From<Alignment> + PartialEq;
    /// An A-sync packet is this many zeros and then 0x80.
    const ASYNC_ZEROS: u8;
    /// The Ignore packet, which a sink may pad with.
    const IGNORE: u8;

    /// Returns the packet, if this header is a whole packet of atoms, as most are.
    fn atoms(&self, header: u8) -> Option<Self::Packet>;

    /// Parses what follows any other header. A-sync is reported after its first two bytes.
    fn parse(&mut self, header: u8, input: &mut Input<'_>) -> Parsed<Self::Packet>;
}

/// What the reader itself finds, in every protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alignment {
    ASync,
    /// A reserved header or a malformed payload. The stream is out of step until the next A-sync.
    Bad {
        header: u8,
    },
    /// Bytes that came while the stream was out of step.
    Unsynchronised,
}

impl fmt::Display for Alignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ASync => write!(f, "a-sync"),
            Self::Bad { header } => write!(f, "bad packet, header {header:#04x}"),
            Self::Unsynchronised => write!(f, "unsynchronised bytes"),
        }
    }
}

/// Why bytes do not make a packet.
pub enum ParseError {
    /// The packet goes on past the bytes given. The parser is unchanged.
    Incomplete,
    Malformed,
}

pub type Parsed<T> = Result<T, ParseError>;

/// The unread bytes.
pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    #[inline]
    pub fn bytes<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(ParseError::Incomplete)?;
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline]
    pub fn byte(&mut self) -> Parsed<u8> {
        self.bytes().map(|[byte]| byte)
    }

    pub fn little_endian(&mut self, length: usize) -> Parsed<u32> {
        (0..length).try_fold(0, |value, index| Ok(value | u32::from(self.byte()?) << (8 * index)))
    }

    /// Reads a number that has seven bits to a byte, lowest first, for as long as bit 7 is set.
    pub fn continued(&mut self) -> Parsed<u32> {
        let mut value = 0;
        for shift in (0..32).step_by(7) {
            let byte = self.byte()?;
            value |= u32::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Ok(value);
            }
        }
        Err(ParseError::Malformed)
    }

    /// Reads a timestamp of `bits` bits. Only the low ones that differ from `time` are sent.
    pub fn timestamp(&mut self, mut time: u64, bits: u32) -> Parsed<u64> {
        for shift in (0..bits).step_by(7) {
            let byte = self.byte()?;
            let is_last = bits - shift <= 8;
            let mask: u64 = if is_last { (1 << (bits - shift)) - 1 } else { 0x7f };
            time = time & !(mask << shift) | (u64::from(byte) & mask) << shift;
            if is_last || byte & 0x80 == 0 {
                break;
            }
        }
        Ok(time)
    }
}

/// Receives the packets of one source.
pub trait PacketHandler<P: Parse> {
    /// Receives a packet that starts at `offset` in its source's stream.
    fn packet(&mut self, offset: u64, packet: P::Packet);

    /// Takes as many whole packets as it likes, to spare the commonest a trip through [`Self::packet`]. Returns the
    /// bytes that are left.
    #[inline(always)]
    fn burst<'a>(&mut self, _parser: &mut P, bytes: &'a [u8]) -> &'a [u8] {
        bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SyncState {
    InStep,
    /// Looking for the end of an A-sync.
    Seeking {
        zeros: u8,
        skipped: Skipped,
    },
}

/// What has been passed over in the search for an A-sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Skipped {
    /// No bytes were passed over: we were in step when the zeros began.
    InStep,
    /// The only bytes passed over are those that a sink may pad with.
    Padding,
    /// Other bytes were passed over, and the handler has been told of them.
    Reported,
}

/// Splits a stream into packets, and finds the next A-sync whenever it is out of step.
#[derive(Clone, Debug)]
pub struct PacketReader<P> {
    parser: P,
    state: SyncState,
    /// The start of a packet that the last piece cut short.
    partial: Vec<u8>,
    /// How many bytes have been given.
    length: u64,
}

/// Two readers are equal if they will find the same packets from here on.
impl<P: PartialEq> PartialEq for PacketReader<P> {
    fn eq(&self, other: &Self) -> bool {
        let Self { parser, state, partial, length: _ } = self;
        (parser, state, partial) == (&other.parser, &other.state, &other.partial)
    }
}

impl<P: Parse> PacketReader<P> {
    pub fn new(parser: P) -> Self {
        let state = SyncState::Seeking { zeros: 0, skipped: Skipped::Padding };
        Self { parser, state, partial: Vec::new(), length: 0 }
    }

    /// Whether the stream so far ends inside a packet, rather than between two or in padding.
    pub fn is_cut_short(&self) -> bool {
        self.partial.iter().any(|&byte| byte != 0)
    }

    #[inline]
    pub fn feed(&mut self, mut bytes: &[u8], handler: &mut impl PacketHandler<P>) {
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
    fn read(&mut self, mut bytes: &[u8], handler: &mut impl PacketHandler<P>) {
        if self.state != SyncState::InStep {
            bytes = self.seek(bytes, handler);
        }
        loop {
            bytes = handler.burst(&mut self.parser, bytes);
            let Some((&header, rest)) = bytes.split_first() else { return };
            let offset = self.length - bytes.len() as u64;
            if let Some(atoms) = self.parser.atoms(header) {
                handler.packet(offset, atoms);
                bytes = rest;
                continue;
            }
            let mut input = Input(rest);
            bytes = match self.parser.parse(header, &mut input) {
                Ok(packet) if header == 0 && packet == Alignment::ASync.into() => {
                    self.state = SyncState::Seeking { zeros: 2, skipped: Skipped::InStep };
                    self.seek(input.0, handler)
                }
                Ok(packet) => {
                    handler.packet(offset, packet);
                    input.0
                }
                Err(ParseError::Malformed) => {
                    handler.packet(offset, Alignment::Bad { header }.into());
                    self.state = SyncState::Seeking { zeros: 0, skipped: Skipped::Reported };
                    self.seek(input.0, handler)
                }
                Err(ParseError::Incomplete) => {
                    self.partial = bytes.to_vec();
                    return;
                }
            };
        }
    }

    /// Returns what follows the next A-sync.
    #[cold]
    fn seek<'a>(&mut self, mut bytes: &'a [u8], handler: &mut impl PacketHandler<P>) -> &'a [u8] {
        while let SyncState::Seeking { zeros, skipped } = self.state
            && let Some((&byte, rest)) = bytes.split_first()
        {
            let offset = self.length - bytes.len() as u64;
            bytes = rest;
            self.state = match (byte, skipped) {
                (0, _) => SyncState::Seeking { zeros: zeros.saturating_add(1), skipped },
                (0x80, _) if zeros >= P::ASYNC_ZEROS => {
                    handler.packet(offset - u64::from(P::ASYNC_ZEROS), Alignment::ASync.into());
                    SyncState::InStep
                }
                (_, Skipped::Padding) if byte == P::IGNORE => SyncState::Seeking { zeros: 0, skipped },
                (_, Skipped::Reported) => SyncState::Seeking { zeros: 0, skipped },
                (_, Skipped::InStep | Skipped::Padding) => {
                    let packet = if skipped == Skipped::InStep {
                        Alignment::Bad { header: 0 }
                    } else {
                        Alignment::Unsynchronised
                    };
                    handler.packet(offset - u64::from(zeros), packet.into());
                    SyncState::Seeking { zeros: 0, skipped: Skipped::Reported }
                }
            };
        }
        bytes
    }
}
