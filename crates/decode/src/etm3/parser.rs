//! The bytes of one packet to a [`Packet`].

use std::sync::LazyLock;

use etmdb_core::{Address, ThreadId};

use super::Config;
use super::packet::{ExceptionInfo, IsaState, Packet, SyncReason, Target};
use crate::flow::{Atoms, Hop, Location};
use crate::reader::{Alignment, Input, Parse, ParseError, Parsed};
use crate::{Context, Security};

/// The state that packets are compressed against.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parser {
    config: Config,
    last: Target,
    context: Context,
    /// The last timestamp as it was sent, which may be in Gray code.
    time: u64,
}

impl Parse for Parser {
    type Packet = Packet;
    const ASYNC_ZEROS: u8 = 5;
    const IGNORE: u8 = 0x66;

    #[inline]
    fn atoms(&self, header: u8) -> Option<Packet> {
        self.atom_table()[usize::from(header)].map(Packet::Atoms)
    }

    fn parse(&mut self, header: u8, input: &mut Input<'_>) -> Parsed<Packet> {
        // A packet that is cut short must change nothing.
        let mut next = *self;
        let packet = next.packet(header, input)?;
        *self = next;
        Ok(packet)
    }
}

/// The atoms of each header that is a whole packet of them.
type HeaderAtoms = [Option<Atoms>; 256];

/// The tables for ETMv3 and then PTM, each without and then with cycle counts.
static ATOM_TABLES: LazyLock<[[HeaderAtoms; 2]; 2]> = LazyLock::new(|| {
    let table = |ptm: bool, cycle_accurate: bool| {
        std::array::from_fn(|header| match (header & 0x81, ptm, cycle_accurate) {
            (0x80, true, false) => Some(waypoint_atoms(header as u8)),
            (0x80, false, _) => p_header(header as u8, cycle_accurate),
            _ => None,
        })
    };
    [false, true].map(|ptm| [table(ptm, false), table(ptm, true)])
});

/// Returns the atoms of a PTM header: below a marker bit are one to five atoms, oldest first and set for N.
fn waypoint_atoms(header: u8) -> Atoms {
    let count = (header >> 1 & 0x3f | 2).ilog2();
    Atoms::new(u32::from(!header >> 1).reverse_bits() >> (32 - count), count)
}

/// Returns the atoms of an ETMv3 P-header, without the W atoms that count cycles.
fn p_header(header: u8, cycle_accurate: bool) -> Option<Atoms> {
    let header = u32::from(header);
    let run = |executed: u32| Atoms::new((1 << executed) - 1, executed + (header >> 6 & 1));
    Some(match header {
        _ if header & 0x73 == 0x02 => Atoms::new(!header >> 3 & 1 | !header >> 1 & 2, 2),
        _ if header & 0x03 == 0x00 && !cycle_accurate => run(header >> 2 & 0xf),
        _ if !cycle_accurate => return None,
        _ if header & 0x23 == 0x00 => run(header >> 2 & 7),
        _ if header & 0x23 == 0x20 => Atoms::new(header >> 6 & 1, header >> 6 & 1),
        _ if header & 0x7b == 0x12 => Atoms::new(!header >> 2 & 1, 1),
        _ => return None,
    })
}

/// What the last byte of an address says comes next.
enum Trailer {
    None,
    ExceptionBytes,
    /// The deprecated form, in which the fifth byte itself holds an exception.
    Exception(u8),
}

impl Parser {
    pub fn new(config: Config) -> Self {
        Self { config, last: Target::default(), context: Context::default(), time: 0 }
    }

    #[inline]
    fn atom_table(&self) -> &'static HeaderAtoms {
        &ATOM_TABLES[usize::from(self.config.is_ptm())][usize::from(self.config.is_cycle_accurate())]
    }

    /// Takes some of the one-byte packets of atoms that `bytes` starts with. It leaves room for one more atom.
    #[inline]
    pub(super) fn merged_atoms(&self, bytes: &mut &[u8]) -> Atoms {
        // No packet has more than 16.
        const ROOM: u32 = 62 - 16;
        let (table, mut merged) = (self.atom_table(), Atoms::NONE);
        while merged.len() <= ROOM
            && let Some((&header, rest)) = bytes.split_first()
            && let Some(atoms) = table[usize::from(header)]
        {
            merged = merged.then(atoms);
            *bytes = rest;
        }
        merged
    }

    /// Takes some of the PTM atoms and plain branches that `bytes` starts with. Returns how many hops they make.
    pub(super) fn hops(&mut self, bytes: &mut &[u8], hops: &mut [Hop; Hop::BATCH]) -> usize {
        for (count, hop) in hops.iter_mut().enumerate() {
            let atoms = self.merged_atoms(bytes);
            *hop = match self.plain_branch(bytes) {
                // The packet also stands for the branch's atom.
                Some(target) => Hop::new(atoms.then(Atoms::one(true)), Some(target)),
                None if atoms.is_empty() => return count,
                None => Hop::new(atoms, None),
            };
        }
        Hop::BATCH
    }

    /// Takes a whole branch to A32 or T32 code that is no exception, if `bytes` starts with one.
    #[inline]
    fn plain_branch(&mut self, bytes: &mut &[u8]) -> Option<Location> {
        let (last, mut input) = (self.last, Input(bytes));
        let header = input.byte().ok().filter(|header| header & 1 != 0)?;
        let is_plain = matches!(self.address(header, &mut input), Ok(Trailer::None))
            && matches!(self.last.state, IsaState::Arm | IsaState::Thumb)
            && self.ptm_cycle_count(&mut input).is_ok();
        if !is_plain {
            self.last = last;
            return None;
        }
        *bytes = input.0;
        Some(Location { address: self.last.address, thumb: self.last.state == IsaState::Thumb })
    }

    fn packet(&mut self, header: u8, input: &mut Input<'_>) -> Parsed<Packet> {
        let ptm = self.config.is_ptm();
        Ok(match header {
            _ if header & 1 != 0 => self.branch(header, input)?,
            0x80.. if ptm => {
                skip_cycle_count(header, input)?;
                Packet::Atoms(Atoms::one(header & 2 == 0))
            }
            0x00 if input.byte()? == 0 => Alignment::ASync.into(),
            0x04 if !ptm => Packet::CycleCount(input.continued()?),
            0x08 if ptm => self.ptm_i_sync(input)?,
            0x08 => self.etm_i_sync(input)?,
            0x70 if !ptm => input.continued().and_then(|_cycles| self.etm_i_sync(input))?,
            0x0c => Packet::Trigger,
            0x3c => Packet::Vmid(input.byte()?),
            0x42 | 0x46 => self.timestamp(input)?,
            0x66 => Packet::Ignore,
            0x6e => Packet::ContextId(self.context_id(input)?, self.context),
            0x72 if ptm => {
                if let Trailer::ExceptionBytes = self.address(input.byte()?, input)? {
                    self.set_alt_isa(input.byte()? & 0x40 != 0);
                }
                Packet::WaypointUpdate(self.last)
            }
            0x76 => Packet::ExceptionReturn,
            0x7e if !ptm => Packet::ExceptionEntry,
            _ => return Err(ParseError::Malformed),
        })
    }

    /// Reads the low bits that changed into `self.last`. Only the full five bytes can change the instruction set.
    #[inline(always)]
    fn address(&mut self, first: u8, input: &mut Input<'_>) -> Parsed<Trailer> {
        let (mut value, mut bits) = (u64::from(first >> 1 & 0x3f), 6);
        let (mut byte, mut trailer) = (first, Trailer::None);
        while byte & 0x80 != 0 && bits < 27 {
            byte = input.byte()?;
            let width = if byte & 0x80 == 0 && self.config.has_alternative_branches() { 6 } else { 7 };
            if width == 6 && byte & 0x40 != 0 {
                trailer = Trailer::ExceptionBytes;
            }
            value |= u64::from(byte & ((1 << width) - 1)) << bits;
            bits += width;
        }
        if byte & 0x80 != 0 {
            byte = input.byte()?;
            (self.last.state, trailer) = match (byte & 0xb8, byte & 0x40 != 0) {
                (0x80.., _) if !self.config.is_ptm() => (IsaState::Arm, Trailer::Exception(byte)),
                (0x80.. | 0, _) => return Err(ParseError::Malformed),
                (marker, follows) => {
                    let state = match marker {
                        0x20.. => IsaState::Jazelle,
                        0x10.. if self.last.state == IsaState::ThumbEE => IsaState::ThumbEE,
                        0x10.. => IsaState::Thumb,
                        _ => IsaState::Arm,
                    };
                    (state, if follows { Trailer::ExceptionBytes } else { Trailer::None })
                }
            };
            value |= u64::from(byte) << bits;
            bits = 32;
        }
        let shift = match self.last.state {
            IsaState::Arm => 2,
            IsaState::Thumb | IsaState::ThumbEE => 1,
            IsaState::Jazelle => 0,
        };
        let address = self.last.address.0 & u64::MAX << (bits + shift) | value << shift;
        self.last.address = Address(address & u64::from(u32::MAX));
        Ok(trailer)
    }

    fn branch(&mut self, header: u8, input: &mut Input<'_>) -> Parsed<Packet> {
        let exception = match self.address(header, input)? {
            Trailer::None => None,
            Trailer::ExceptionBytes => Some(self.exception(input)?),
            Trailer::Exception(byte) => {
                // Type 0 leaves the vector to say which exception it is.
                let by_vector = [8, 9, 10, 11, 12, 13, 14, 15][(self.last.address.0 >> 2 & 7) as usize];
                let number = [by_vector, 14, 6, 7, 5, 15, 4, 1][usize::from(byte >> 3 & 7)];
                Some(ExceptionInfo { number, cancel: byte & 0x40 != 0, context: self.context })
            }
        };
        self.ptm_cycle_count(input)?;
        Ok(Packet::Branch(self.last, exception))
    }

    fn exception(&mut self, input: &mut Input<'_>) -> Parsed<ExceptionInfo> {
        let first = input.byte()?;
        let (mut number, mut hyp) = (u16::from(first >> 1 & 0xf), false);
        let mut byte = first;
        for _ in 0..if self.config.is_ptm() { 1 } else { 2 } {
            if byte & 0x80 != 0 {
                byte = input.byte()?;
                // With bit 6 set, it only says where an M-profile core will resume a load or store multiple.
                if byte & 0x40 == 0 {
                    number |= u16::from(byte & 0x1f) << 4;
                    hyp = byte & 0x20 != 0;
                }
            }
        }
        self.set_alt_isa(first & 0x40 != 0);
        self.set_mode(first & 1 != 0, hyp);
        Ok(ExceptionInfo { number, cancel: !self.config.is_ptm() && first & 0x20 != 0, context: self.context })
    }

    fn etm_i_sync(&mut self, input: &mut Input<'_>) -> Parsed<Packet> {
        self.context_id(input)?;
        let info = input.byte()?;
        let address = input.little_endian(4)?;
        let reason = self.synchronise(address, info);
        if info & 0x10 != 0 {
            self.last = Target { address: Address(address.into()), state: IsaState::Jazelle };
        }
        // That was a load or store in progress. The current instruction follows.
        if info & 0x80 != 0 {
            self.address(input.byte()?, input)?;
        }
        Ok(Packet::ISync { reason, target: self.last, context: self.context })
    }

    fn ptm_i_sync(&mut self, input: &mut Input<'_>) -> Parsed<Packet> {
        let reason = self.synchronise(input.little_endian(4)?, input.byte()?);
        if reason != SyncReason::Periodic {
            self.ptm_cycle_count(input)?;
        }
        self.context_id(input)?;
        Ok(Packet::ISync { reason, target: self.last, context: self.context })
    }

    fn synchronise(&mut self, address: u32, info: u8) -> SyncReason {
        let state = if address & 1 != 0 { IsaState::Thumb } else { IsaState::Arm };
        self.last = Target { address: Address((address & !1).into()), state };
        self.set_alt_isa(self.config.has_alt_isa() && info & 4 != 0);
        self.set_mode(info & 8 != 0, info & 2 != 0);
        [SyncReason::Periodic, SyncReason::TraceOn, SyncReason::Overflow, SyncReason::DebugExit]
            [usize::from(info >> 5 & 3)]
    }

    fn set_alt_isa(&mut self, alt_isa: bool) {
        if let IsaState::Thumb | IsaState::ThumbEE = self.last.state {
            self.last.state = if alt_isa { IsaState::ThumbEE } else { IsaState::Thumb };
        }
    }

    /// Sets the security state and the exception level. These protocols tell Hyp mode from the rest, and no more.
    fn set_mode(&mut self, non_secure: bool, hyp: bool) {
        self.context.security = if non_secure { Security::NonSecure } else { Security::Secure };
        self.context.exception_level = (hyp && self.config.has_virtualization()).then_some(2);
    }

    fn context_id(&mut self, input: &mut Input<'_>) -> Parsed<u32> {
        let id = input.little_endian(self.config.context_id_bytes())?;
        // Linux keeps the thread ID in CONTEXTIDR.PROCID, above the ASID. Fewer bytes would hold only part of it.
        self.context.thread = (self.config.context_id_bytes() == 4).then_some(ThreadId(id >> 8));
        Ok(id)
    }

    fn timestamp(&mut self, input: &mut Input<'_>) -> Parsed<Packet> {
        self.time = input.timestamp(self.time, self.config.timestamp_bits())?;
        self.ptm_cycle_count(input)?;
        let from_gray = |code: u64| [1, 2, 4, 8, 16, 32].iter().fold(code, |value, shift| value ^ value >> shift);
        Ok(Packet::Timestamp(if self.config.has_gray_timestamps() { from_gray(self.time) } else { self.time }))
    }

    fn ptm_cycle_count(&self, input: &mut Input<'_>) -> Parsed<()> {
        if self.config.is_ptm() && self.config.is_cycle_accurate() {
            skip_cycle_count(input.byte()?, input)?;
        }
        Ok(())
    }
}

/// Skips a PTM cycle count. Bit 6 of the first byte says that more follow, up to four.
fn skip_cycle_count(first: u8, input: &mut Input<'_>) -> Parsed<()> {
    let mut more = first & 0x40 != 0;
    for _ in 0..4 {
        more = more && input.byte()? & 0x80 != 0;
    }
    Ok(())
}
