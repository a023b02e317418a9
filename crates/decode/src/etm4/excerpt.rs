//! Takes the trace of some threads out of a whole CPU's, as a stream that any decoder can read.
//!
//! Their packets are copied. Each return from the kernel opens with a synchronisation point of our own, and packets
//! that were compressed against earlier ones are written out in full.
//! Of the other threads, only timestamps and losses remain.
//!
//! The tracer must give context IDs, must not speculate, and must leave the kernel out.

use std::ops::RangeInclusive;

use etmdb_core::ThreadId;

use super::packet::{ASYNC, Packet};
use super::{Config, Parser};
use crate::flow::{Atoms, Hop, Location};
use crate::reader::{Alignment, PacketHandler, PacketReader};
use crate::{Context, Security};

const PLAIN_TRACE_INFO: [u8; 3] = [0x01, 0x01, 0x00];
const TRACE_ON: u8 = 0x04;
const OVERFLOW: [u8; 2] = [0x00, 0x05];
const MALFORMED: [u8; 2] = [0x00, 0xff];
/// The headers of packets with a 64-bit address. For T32 code, each is one higher.
const ADDRESS: u8 = 0x9d;
const SOURCE_ADDRESS: u8 = 0xb8;
/// A packet can be compressed against this many addresses before it.
const ADDRESS_HISTORY: u8 = 3;

/// The trace of some threads on one CPU.
#[derive(Debug, Default)]
pub struct Excerpt {
    /// Their trace, as a stream of its own.
    pub bytes: Vec<u8>,
    /// The first and the last timestamp that can be read in the whole stream.
    pub times: Option<RangeInclusive<u64>>,
    /// Whether a context ID named one of the threads.
    pub has_thread: bool,
    /// Whether some trace named no thread, so that theirs may be missing.
    pub lacks_context_ids: bool,
}

impl Excerpt {
    /// Reads `stream` from its first synchronisation point, and keeps the threads that `is_kept` accepts.
    pub fn of(stream: &[u8], config: Config, is_kept: &dyn Fn(ThreadId) -> bool) -> Self {
        let mut writer = ExcerptWriter {
            stream,
            config,
            is_kept,
            excerpt: Self::default(),
            trace_info: None,
            previous: None,
            copy: Copying::Off,
            opening: None,
            context: None,
            awaits_id: false,
            is_in_kernel: false,
            addresses_to_expand: 0,
            time_to_expand: false,
            dropped_time: None,
            owes_time: false,
            batch: Box::new([Hop::new(Atoms::NONE, None); Hop::BATCH]),
        };
        PacketReader::new(Parser::new(config)).feed(stream, &mut writer);
        writer.finish()
    }
}

/// Returns a stream that holds nothing but this timestamp.
pub fn time_mark(time: u64) -> Vec<u8> {
    [&ASYNC[..], &PLAIN_TRACE_INFO, &timestamp(time, None)].concat()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Copying {
    Off,
    /// The bytes from this offset on are kept, and are not in the excerpt yet.
    From(usize),
    /// The last packet has been written in another form, and those after it are kept.
    FromNextPacket,
}

/// Copies packets from a stream into an excerpt.
struct ExcerptWriter<'a> {
    stream: &'a [u8],
    config: Config,
    is_kept: &'a dyn Fn(ThreadId) -> bool,
    excerpt: Excerpt,
    /// The last Trace Info packet. There is none while the stream is out of step.
    trace_info: Option<&'a [u8]>,
    /// The packet before the one at hand, and its offset.
    previous: Option<(usize, Packet)>,
    copy: Copying,
    /// The excerpt's length at the last A-sync or Trace On, if nothing has run since. What follows may be another's.
    opening: Option<usize>,
    context: Option<Context>,
    /// Whether no context has come since Trace Info. The first must have its ID in full.
    awaits_id: bool,
    /// Whether an exception is the last thing that was traced.
    is_in_kernel: bool,
    addresses_to_expand: u8,
    time_to_expand: bool,
    /// The newest timestamp, if it is not in the excerpt.
    dropped_time: Option<u64>,
    /// Whether the excerpt needs the next timestamp, to say by when a stay or a loss was over.
    owes_time: bool,
    batch: Box<[Hop; Hop::BATCH]>,
}

impl PacketHandler<Parser> for ExcerptWriter<'_> {
    fn packet(&mut self, offset: u64, packet: Packet) {
        let offset = offset as usize;
        let previous = self.previous.replace((offset, packet));
        if let Some((start, Packet::TraceInfo { .. })) = previous {
            self.trace_info = Some(&self.stream[start..offset]);
            self.awaits_id = true;
        }
        if self.copy == Copying::FromNextPacket {
            self.copy = Copying::From(offset);
        }
        match packet {
            Packet::Overflow => self.lose(offset, &OVERFLOW),
            // Linux never asks for Q packets.
            Packet::Alignment(Alignment::Bad { .. }) | Packet::Q { .. } => self.lose(offset, &MALFORMED),
            _ if self.trace_info.is_none() => {}
            Packet::Alignment(Alignment::ASync) | Packet::TraceOn if self.copy != Copying::Off => {
                self.copy_up_to(offset);
                self.opening.get_or_insert(self.excerpt.bytes.len());
            }
            Packet::Atoms(_) | Packet::Exception { .. } => {
                self.opening = None;
                self.is_in_kernel = matches!(packet, Packet::Exception { .. });
            }
            Packet::Context(context) => {
                let Some(context) = context.or(self.context) else { return };
                let address = previous.and_then(|(_, packet)| match packet {
                    Packet::Address(location) => Some(location),
                    _ => None,
                });
                self.enter(offset, context, address);
            }
            Packet::AddressWithContext(location, context) => {
                self.enter(offset, context, Some(location));
                if let Copying::From(_) = self.copy {
                    self.expand_address(offset, &[self.context_packet(context), address(ADDRESS, location)].concat());
                }
            }
            Packet::Address(location) => self.expand_address(offset, &address(ADDRESS, location)),
            Packet::SourceAddress(location) => self.expand_address(offset, &address(SOURCE_ADDRESS, location)),
            Packet::Timestamp { time, cycles } => self.timestamp(offset, time, cycles),
            _ => {}
        }
    }

    /// Skips atoms and addresses, where they are all copied or all dropped.
    fn burst<'a>(&mut self, parser: &mut Parser, mut bytes: &'a [u8]) -> &'a [u8] {
        let is_plain = match self.copy {
            Copying::Off => true,
            Copying::From(_) => self.opening.is_none() && self.addresses_to_expand == 0,
            Copying::FromNextPacket => false,
        };
        if is_plain && matches!(self.previous, Some((_, Packet::Atoms(_)))) {
            while parser.hops(&mut bytes, &mut self.batch) == Hop::BATCH {}
        }
        bytes
    }
}

impl ExcerptWriter<'_> {
    fn finish(mut self) -> Excerpt {
        self.copy_up_to(self.stream.len());
        self.excerpt
    }

    fn write(&mut self, bytes: &[u8]) {
        self.excerpt.bytes.extend_from_slice(bytes);
    }

    fn copy_up_to(&mut self, offset: usize) {
        if let Copying::From(start) = self.copy {
            self.excerpt.bytes.extend_from_slice(&self.stream[start..offset]);
            self.copy = Copying::From(offset);
        }
    }

    /// Writes `bytes` in place of the packet at `offset`.
    fn replace(&mut self, offset: usize, bytes: &[u8]) {
        self.copy_up_to(offset);
        self.write(bytes);
        self.copy = Copying::FromNextPacket;
    }

    /// Follows a packet that gives the context, and perhaps the address too.
    fn enter(&mut self, offset: usize, context: Context, location: Option<Location>) {
        if self.awaits_id && !self.has_id(offset) {
            self.excerpt.lacks_context_ids = true;
        }
        self.awaits_id = false;
        let is_kept = !self.excerpt.lacks_context_ids && context.thread.is_some_and(self.is_kept);
        self.excerpt.has_thread |= is_kept;
        self.context = Some(context);
        let is_return = self.is_in_kernel && self.opening.is_some();
        if self.copy != Copying::Off && (is_return || !is_kept) {
            self.stop_copying(offset);
        }
        if is_kept && self.copy == Copying::Off {
            self.synchronise();
            self.opening = Some(self.excerpt.bytes.len());
            self.is_in_kernel = false;
            let location = location.map(|location| address(ADDRESS, location)).unwrap_or_default();
            self.replace(offset, &[vec![TRACE_ON], self.context_packet(context), location].concat());
            self.addresses_to_expand = ADDRESS_HISTORY;
            self.time_to_expand = true;
        }
    }

    /// Returns whether the packet at `offset`, which gives a context, holds the thread's ID.
    fn has_id(&self, offset: usize) -> bool {
        let address_length = match self.stream[offset] {
            0x81 => 0,
            0x82 | 0x83 => 4,
            0x85 | 0x86 => 8,
            _ => return false,
        };
        self.stream[offset + 1 + address_length] & self.id_flag() != 0
    }

    /// Returns the bit by which a context says that the thread's ID follows.
    fn id_flag(&self) -> u8 {
        if self.config.thread_is_vmid() { 0x40 } else { 0x80 }
    }

    /// Ends the copy at `offset`, and takes back the packets that opened a stay in which nothing has run.
    fn stop_copying(&mut self, offset: usize) {
        self.copy_up_to(offset);
        if let Some(length) = self.opening.take() {
            self.excerpt.bytes.truncate(length);
        }
        self.copy = Copying::Off;
        self.owes_time = true;
    }

    /// Keeps a loss whoever was running, since any thread may have run unseen.
    fn lose(&mut self, offset: usize, packet: &[u8]) {
        if self.copy == Copying::Off {
            self.synchronise();
        }
        self.stop_copying(offset);
        self.write(packet);
        self.trace_info = None;
        self.context = None;
    }

    fn synchronise(&mut self) {
        self.write(&ASYNC);
        self.write(self.trace_info.unwrap_or(&PLAIN_TRACE_INFO));
        if let Some(time) = self.dropped_time.take() {
            self.write(&timestamp(time, None));
        }
    }

    fn expand_address(&mut self, offset: usize, in_full: &[u8]) {
        if self.copy != Copying::Off && self.addresses_to_expand > 0 {
            self.addresses_to_expand -= 1;
            self.replace(offset, in_full);
        }
    }

    fn timestamp(&mut self, offset: usize, time: u64, cycles: Option<u32>) {
        let first = self.excerpt.times.as_ref().map_or(time, |times| *times.start());
        self.excerpt.times = Some(first..=time);
        let is_owed = std::mem::take(&mut self.owes_time);
        if self.copy == Copying::Off {
            self.dropped_time = Some(time);
            if is_owed {
                self.synchronise();
            }
        } else if self.time_to_expand {
            self.time_to_expand = false;
            self.replace(offset, &timestamp(time, cycles));
        }
    }

    /// Returns a Context packet that names the thread.
    fn context_packet(&self, context: Context) -> Vec<u8> {
        let security = match context.security {
            Security::Secure => 0x00,
            Security::Root => 0x08,
            Security::NonSecure => 0x20,
            Security::Realm => 0x28,
        };
        let info = context.exception_level.unwrap_or(0) | u8::from(context.aarch64) << 4 | security | self.id_flag();
        [&[0x81, info][..], &context.thread.map_or(0, |thread| thread.0).to_le_bytes()].concat()
    }
}

/// Returns a packet with all 64 bits of an address.
fn address(header: u8, location: Location) -> Vec<u8> {
    let address = location.address.0;
    let low = if location.thumb {
        [header + 1, (address >> 1) as u8 & 0x7f, (address >> 8) as u8]
    } else {
        [header, (address >> 2) as u8 & 0x7f, (address >> 9) as u8 & 0x7f]
    };
    [&low[..], &address.to_le_bytes()[2..]].concat()
}

/// Returns a Timestamp packet with all 64 bits of the time.
fn timestamp(time: u64, cycles: Option<u32>) -> Vec<u8> {
    let mut bytes = vec![0x02 | u8::from(cycles.is_some())];
    bytes.extend((0..8).map(|index| (time >> (7 * index)) as u8 | 0x80));
    bytes.push((time >> 56) as u8);
    if let Some(cycles) = cycles {
        bytes.extend([cycles as u8 | 0x80, (cycles >> 7) as u8 | 0x80, (cycles >> 14) as u8 & 0x7f]);
    }
    bytes
}

#[cfg(test)]
mod tests;
