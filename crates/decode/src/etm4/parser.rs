//! The bytes of one packet to a [`Packet`].

use etmdb_core::ThreadId;

use super::Config;
use super::address::{self, AddressForm, AddressHistory, AddressSize};
use super::packet::Packet;
use crate::flow::{AtomTable, Atoms, Hop, Location};
use crate::reader::{Alignment, Input, Parse, ParseError, Parsed};
use crate::{Context, Security};

/// Headers from here up are atom packets, which are one byte long.
const FIRST_ATOM_HEADER: u8 = 0xc0;

/// The atoms of each header.
static ATOMS: AtomTable = {
    let mut table = AtomTable::EMPTY;
    let mut index = FIRST_ATOM_HEADER as usize;
    while index < 256 {
        let header = index as u32;
        let (bits, count) = match header {
            0xf6..=0xf7 => (header & 1, 1),
            0xd8..=0xdb => (header & 3, 2),
            0xf8..=0xff => (header & 7, 3),
            0xdc..=0xdf => ([0b1110, 0b0000, 0b1010, 0b0101][header as usize & 3], 4),
            0xd5..=0xd7 => ([0, 0b00000, 0b01010, 0b10101][header as usize & 3], 5),
            0xf5 => (0b11110, 5),
            // Format 6: a run of E, and one more atom that is N if bit 5 is set.
            _ => {
                let run = (header & 0x1f) + 3;
                ((1 << (run + (!header >> 5 & 1))) - 1, run + 1)
            }
        };
        table.set(index as u8, Atoms::new(bits, count));
        index += 1;
    }
    table
};

/// Returns the atoms of some of the Atom packets that `bytes` starts with, and how many packets that is.
#[inline(always)]
fn merged_atoms(bytes: &[u8; 8]) -> (Atoms, usize) {
    let word = u64::from_le_bytes(*bytes);
    // Bit 7 of each byte that is no such packet.
    let others = !(word & word << 1) & 0x8080_8080_8080_8080;
    let count = others.trailing_zeros() as usize / 8;
    ATOMS.join(bytes).map_or_else(|| (ATOMS.get(bytes[0]), count.min(1)), |atoms| (atoms, count))
}

/// The state that packets are compressed against.
#[derive(Clone, Debug, PartialEq)]
pub struct Parser {
    config: Config,
    history: AddressHistory,
    context: Context,
    time: u64,
    cycle_threshold: u32,
}

impl Parse for Parser {
    type Packet = Packet;
    const ASYNC_ZEROS: u8 = 11;
    const IGNORE: u8 = 0x70;

    #[inline(always)]
    fn atoms(&self, header: u8) -> Option<Packet> {
        (header >= FIRST_ATOM_HEADER).then(|| Packet::Atoms(ATOMS.get(header)))
    }

    #[inline]
    fn parse(&mut self, header: u8, input: &mut Input<'_>) -> Parsed<Packet> {
        match address::packet(header) {
            Some((size, thumb)) => Ok(Packet::Address(self.remember(address::read(size, thumb, input)?))),
            None => self.parse_rare(header, input),
        }
    }
}

impl Parser {
    pub fn new(config: Config) -> Self {
        Self { config, history: Default::default(), context: Context::default(), time: 0, cycle_threshold: 0 }
    }

    /// Takes some of the Atom and Address packets that `bytes` starts with. Returns how many hops they make.
    #[inline(never)]
    pub(super) fn hops(&mut self, bytes: &mut &[u8], hops: &mut [Hop; Hop::BATCH]) -> usize {
        // A word of atoms, and the longest address. With that much in hand, nothing can be cut short.
        const REACH: usize = 8 + 9;
        let (mut history, mut rest, mut count) = (self.history, *bytes, 0);
        while let Some(ahead) = rest.first_chunk::<REACH>()
            && count < Hop::BATCH
        {
            let word = |at: usize| ahead[at..].first_chunk().unwrap_or(&[0; 8]);
            let (atoms, length) = merged_atoms(word(0));
            let payload = u64::from_le_bytes(*word(length + 1));
            let (form, address_length) = AddressForm::of_packet(ahead[length], payload as u8);
            let (length, is_address) = (length + address_length, address_length > 0);
            if length == 0 {
                break;
            }
            let location = history.expand(form, payload, self.context.aarch64, is_address);
            hops[count] = Hop::leading_to(atoms, location, is_address);
            rest = &rest[length..];
            count += 1;
        }
        self.history = history;
        *bytes = rest;
        count
    }

    #[inline(never)]
    fn parse_rare(&mut self, header: u8, input: &mut Input<'_>) -> Parsed<Packet> {
        let ete = self.config.is_ete();
        // The atoms that a mispredict or cancel packet starts with: none, E, EE or N.
        let atoms =
            |code: u8| [(0, 0), (1, 1), (3, 2), (0, 1)].map(|(bits, count)| Atoms::new(bits, count))[usize::from(code)];
        Ok(match header {
            0x00 => match input.byte()? {
                0x00 => Alignment::ASync.into(),
                0x03 => Packet::Discard,
                0x05 => Packet::Overflow,
                _ => return Err(ParseError::Malformed),
            },
            0x01 => self.trace_info(input)?,
            0x02 | 0x03 => self.timestamp(header & 1 != 0, input)?,
            0x04 => Packet::TraceOn,
            0x05 if !ete => Packet::FunctionReturn,
            0x06 => self.exception(input)?,
            0x07 if !ete => Packet::ExceptionReturn,
            0x09 if ete => {
                input.bytes().map(|[_level, value @ ..]: [u8; 9]| Packet::Instrumentation(u64::from_le_bytes(value)))?
            }
            0x0a if ete => Packet::TransactionStart,
            0x0b if ete => Packet::TransactionCommit,
            0x0c..=0x1f => self.cycle_count(header, input)?,
            0x2d => Packet::Commit(input.continued()?),
            0x2e | 0x2f => Packet::Cancel { atoms: atoms(0), count: input.continued()?, mispredict: header & 1 != 0 },
            0x30..=0x37 => {
                Packet::Cancel { atoms: atoms(header & 3), count: u32::from(header >> 2 & 1), mispredict: true }
            }
            0x38..=0x3f => {
                Packet::Cancel { atoms: atoms(header & 1), count: u32::from(header >> 1 & 3) + 2, mispredict: true }
            }
            0x70 => Packet::Ignore,
            0x71..=0x7f => Packet::Event(header & 0xf),
            0x80 => Packet::Context(None),
            0x81 => Packet::Context(Some(self.context(input)?)),
            0x82 | 0x83 | 0x85 | 0x86 => {
                let size = if header < 0x85 { AddressSize::Long32 } else { AddressSize::Long64 };
                let address = address::read(size, matches!(header, 0x83 | 0x86), input)?;
                // The new context decides what becomes of the top half.
                let context = self.context(input)?;
                Packet::AddressWithContext(self.remember(address), context)
            }
            0x88 => Packet::TimestampMarker,
            0xa0..=0xaf => self.q(header & 0xf, input)?,
            0xb0..=0xb2 | 0xb4..=0xb9 if ete => {
                let size = match header {
                    0xb0..=0xb2 => AddressSize::Exact(header & 3),
                    0xb4 | 0xb5 => AddressSize::Short,
                    0xb6 | 0xb7 => AddressSize::Long32,
                    _ => AddressSize::Long64,
                };
                Packet::SourceAddress(self.remember(address::read(size, header & 1 != 0, input)?))
            }
            _ => return Err(ParseError::Malformed),
        })
    }

    fn remember(&mut self, (form, payload): (AddressForm, u64)) -> Location {
        self.history.expand(&form, payload, self.context.aarch64, true)
    }

    fn trace_info(&mut self, input: &mut Input<'_>) -> Parsed<Packet> {
        let present = input.continued()?;
        let mut sections = [0; 5];
        for (index, section) in sections.iter_mut().enumerate() {
            if present >> index & 1 != 0 {
                *section = input.continued()?;
            }
        }
        let [info, _key, speculation, cycle_threshold, _commit_window] = sections;
        *self = Self { cycle_threshold, context: self.context, ..Self::new(self.config) };
        Ok(Packet::TraceInfo { speculation, in_transaction: self.config.is_ete() && info & 0x40 != 0 })
    }

    fn timestamp(&mut self, has_cycles: bool, input: &mut Input<'_>) -> Parsed<Packet> {
        let time = input.timestamp(self.time, 64)?;
        let cycles = has_cycles.then(|| input.continued()).transpose()?;
        self.time = time;
        Ok(Packet::Timestamp { time, cycles })
    }

    fn exception(&mut self, input: &mut Input<'_>) -> Parsed<Packet> {
        const PE_RESET: u16 = 0x00;
        const TRANSACTION_FAILURE: u16 = 0x18;
        let info = input.byte()?;
        let mut number = u16::from(info >> 1 & 0x1f);
        if self.config.is_ete() && matches!(number, PE_RESET | TRANSACTION_FAILURE) {
            // These have an "unknown address" byte where the others have an address packet.
            input.byte()?;
            self.history.add_zero();
            return Ok(if number == PE_RESET { Packet::PeReset } else { Packet::TransactionFailure });
        }
        if info & 0x80 != 0 {
            number |= u16::from(input.byte()? & 0x1f) << 5;
        }
        match (info >> 6 & 1, info & 1) {
            (0, 1) => Ok(Packet::Exception { number, at_target: false }),
            (1, 0) => Ok(Packet::Exception { number, at_target: true }),
            _ => Err(ParseError::Malformed),
        }
    }

    fn cycle_count(&self, header: u8, input: &mut Input<'_>) -> Parsed<Packet> {
        let commits = self.config.cycle_counts_commit();
        let (cycles, commit) = match header {
            0x0c | 0x0d => {
                let byte = u32::from(input.byte()?);
                let base = if header & 1 != 0 {
                    self.config.max_speculation().saturating_add(byte >> 4)
                } else {
                    16 + (byte >> 4)
                };
                (Some(byte & 0xf), base.saturating_sub(15))
            }
            0x0e | 0x0f => {
                let commit = if commits { input.continued()? } else { 0 };
                ((header & 1 == 0).then(|| input.continued()).transpose()?, commit)
            }
            _ => (Some(u32::from(header & 3)), u32::from(header >> 2 & 3) + 1),
        };
        let cycles = cycles.map(|cycles| cycles.saturating_add(self.cycle_threshold));
        Ok(Packet::CycleCount { cycles, commit: if commits { commit } else { 0 } })
    }

    /// Parses a context. Its IDs are sent only when they change.
    fn context(&mut self, input: &mut Input<'_>) -> Parsed<Context> {
        let info = input.byte()?;
        let mut id = |bit: u8, length| (info & bit != 0).then(|| input.little_endian(length)).transpose();
        let (vmid, context_id) = (id(0x40, self.config.vmid_bytes())?, id(0x80, self.config.context_id_bytes())?);
        let context_id = if self.config.thread_is_context_id() { context_id } else { None };
        let thread = if self.config.thread_is_vmid() { vmid } else { context_id };
        self.context = Context {
            exception_level: Some(info & 3),
            aarch64: info & 0x10 != 0,
            security: match (self.config.is_ete() && info & 0x08 != 0, info & 0x20 != 0) {
                (false, false) => Security::Secure,
                (false, true) => Security::NonSecure,
                (true, false) => Security::Root,
                (true, true) => Security::Realm,
            },
            thread: thread.map(ThreadId).or(self.context.thread),
        };
        Ok(self.context)
    }

    fn q(&mut self, kind: u8, input: &mut Input<'_>) -> Parsed<Packet> {
        let next = match kind {
            0x0..=0x2 => Some(address::read(AddressSize::Exact(kind), false, input)?),
            0x5 | 0x6 => Some(address::read(AddressSize::Short, kind == 0x6, input)?),
            0xa | 0xb => Some(address::read(AddressSize::Long32, kind == 0xb, input)?),
            0xc | 0xf => None,
            _ => return Err(ParseError::Malformed),
        };
        let count = (kind != 0xf).then(|| input.continued()).transpose()?;
        Ok(Packet::Q { count, next: next.map(|next| self.remember(next)) })
    }
}
