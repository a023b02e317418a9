//! Formatter frames and each protocol, through the flow and into the index.
//!
//! An input is a header, some code and then the trace. The header has five registers, the code's address and its size.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use etmdb_capture::{Capture, InputOptions, Period};
use etmdb_core::{Address, ThreadId, parse_number};
use etmdb_decode::{BARRIER, Chunk, Framing, Protocol, TraceId, Tracer, etm3, etm4, port};
use etmdb_history::{Attribution, Histories};
use etmdb_image::{AddressSpace, Mapping};

use super::examine::Depth;
use super::target::Target;
use super::{examine, material};
use crate::report;

const ASYNC: &[u8] = b"\0\0\0\0\0\0\0\0\0\0\0\x80";
const WORDS: &[&[u8]] = &[ASYNC, b"\0\0\0\0\0\x80", b"\x01\x01\0\x04", &[0xff; 9], &BARRIER, b"\xff\xff\xff\x7f"];

pub const ETM4: Target =
    Target { run: |input| raw_source(Kind::Etm4, input), seeds: || seeds(Kind::Etm4), words: WORDS };
pub const ETE: Target = Target { run: |input| raw_source(Kind::Ete, input), seeds: || seeds(Kind::Ete), words: WORDS };
pub const ETM3: Target =
    Target { run: |input| raw_source(Kind::Etm3, input), seeds: || seeds(Kind::Etm3), words: WORDS };
pub const PTM: Target = Target { run: |input| raw_source(Kind::Ptm, input), seeds: || seeds(Kind::Ptm), words: WORDS };
pub const FRAMES: Target = Target { run: frames, seeds: framed_seeds, words: WORDS };

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Etm4,
    Ete,
    Etm3,
    Ptm,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Etm4, Self::Ete, Self::Etm3, Self::Ptm];

    /// Returns a tracer of this kind from any registers, with the settings that we refuse turned off.
    fn tracer(self, [options, a, b, c, d]: [u32; 5]) -> Tracer {
        let etm4 = |trcdevarch| {
            let trcconfigr = options & !0x3_0706;
            Protocol::Etm4(etm4::Config { trcconfigr, trcidr0: a, trcidr1: b, trcidr2: c, trcidr8: d, trcdevarch })
        };
        let etm3 = |major: u32| {
            let (etmcr, etmidr) = (options & !0x18_000e, a & !0xf00 | major << 8);
            Protocol::Etm3(etm3::Config { etmcr, etmidr, etmccer: b, m_profile: c & 1 != 0 })
        };
        let protocol = match self {
            Self::Etm4 => etm4(0),
            Self::Ete => etm4(0x4770_5a13),
            Self::Etm3 => etm3(2),
            Self::Ptm => etm3(3),
        };
        assert_eq!(protocol.unsupported(), None);
        Tracer { id: TraceId(0x10 + self as u8), protocol }
    }

    fn name(self) -> &'static str {
        self.tracer([0; 5]).protocol.name()
    }
}

#[derive(Default)]
struct Case {
    registers: [u32; 5],
    address: u64,
    code: Vec<u8>,
    trace: Vec<u8>,
}

impl Case {
    fn parse(mut input: &[u8]) -> Option<Self> {
        let mut header = input.split_off(..30)?;
        let (registers, address) = ([(); 5].map(|()| header.get_u32_le()), header.get_u64_le());
        let (code, trace) = input.split_at_checked(header.get_u16_le().into())?;
        Some(Self { registers, address, code: code.into(), trace: trace.into() })
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = self.registers.map(u32::to_le_bytes).concat();
        bytes.put_u64_le(self.address);
        bytes.put_u16_le(self.code.len() as u16);
        [&bytes[..], &self.code, &self.trace].concat()
    }

    /// Returns the trace with its code, which is also at each place where an address wraps.
    fn chunk(self, framing: Framing, tracers: &[Tracer]) -> Chunk {
        let size = self.code.len() as u64;
        let (starts, code) = ([0, (1 << 32) - size / 2, size.wrapping_neg(), self.address], Bytes::from(self.code));
        let code = AddressSpace::new(starts.map(|start| Mapping::of_bytes(Address(start), code.clone())));
        let (bytes, thread) = (self.trace.into(), Some(ThreadId(1)));
        Chunk { bytes, framing, tracers: tracers.into(), code: Arc::new(code), thread, loss: None }
    }
}

fn raw_source(kind: Kind, input: &[u8]) -> bool {
    Case::parse(input).is_some_and(|case| {
        let tracer = kind.tracer(case.registers);
        decode(case.chunk(Framing::Raw(tracer.id), &[tracer]), Depth::of(input))
    })
}

/// Decodes a source of each protocol, from a buffer or from a port.
fn frames(input: &[u8]) -> bool {
    let Some(mut case) = Case::parse(input) else { return false };
    if port::is_from_port(&case.trace) {
        case.trace = port::frames(&case.trace);
    }
    let tracers = Kind::ALL.map(|kind| kind.tracer(case.registers));
    let chunk = case.chunk(Framing::Frames, &tracers);
    let carried: u64 = etmdb_decode::sources_in(&chunk).values().sum();
    assert!(carried <= chunk.bytes.len() as u64 / 16 * 15);
    decode(chunk, Depth::of(input))
}

fn decode(chunk: Chunk, depth: Depth) -> bool {
    let capture = Capture { chunks: vec![chunk], ..Capture::default() };
    let (chunks, tracers) = (&capture.chunks, &capture.chunks[0].tracers);
    if depth == Depth::Everything {
        for tracer in tracers.iter() {
            examine::plain_listing(|out| report::list_packets(out, chunks, tracer.id));
            examine::plain_listing(|out| report::list_source_ranges(out, chunks, tracer.id, &[]));
        }
    }
    // Index it both as a snapshot and as perf.data.
    let threads = tracers.iter().map(|tracer| (tracer.id, ThreadId(tracer.id.0.into())));
    let mut by_source = Histories::new(Attribution::BySource(threads.collect()));
    by_source.append(chunks);
    let mut by_context = Histories::new(Attribution::ByContext);
    by_context.append_concurrent(chunks, &[Period { stream: 0, span: 0..1, shared_clock: true }], |_| true);
    examine::decoded(&capture, by_context, depth);
    examine::decoded(&capture, by_source, depth)
}

fn seeds(kind: Kind) -> Vec<Vec<u8>> {
    cases(kind).iter().map(Case::bytes).collect()
}

/// Returns one source's trace in formatter frames.
pub(super) fn framed(source: TraceId, trace: &[u8]) -> Vec<u8> {
    let frame = |bytes: &[u8]| {
        let mut frame = [0; 16];
        frame[0] = source.0 << 1 | 1;
        frame[1..][..bytes.len()].copy_from_slice(bytes);
        for even in (2..15).step_by(2) {
            frame[15] |= (frame[even] & 1) << (even / 2);
            frame[even] &= !1;
        }
        frame
    };
    trace.chunks(14).flat_map(frame).collect()
}

fn framed_seeds() -> Vec<Vec<u8>> {
    let framed = |kind: Kind, mut case: Case| {
        case.trace = framed(kind.tracer([0; 5]).id, &case.trace);
        case.bytes()
    };
    Kind::ALL.into_iter().flat_map(|kind| cases(kind).into_iter().map(move |case| framed(kind, case))).collect()
}

fn cases(kind: Kind) -> Vec<Case> {
    let own = material::cases().into_iter().map(|text| own_case(&text));
    let public = material::entries(&material::public("traces")).into_iter();
    let public =
        public.filter_map(|path| etmdb_capture::open(&path, &InputOptions::default()).ok()).flat_map(|capture| {
            let chunk = &capture.chunks[0];
            let wanted = chunk.tracers.iter().filter(|tracer| tracer.protocol.name() == kind.name());
            wanted.take(2).filter_map(|tracer| public_case(chunk, tracer)).collect::<Vec<_>>()
        });
    // ETE reads all that ETMv4 writes.
    let suits = |of: Kind| of == kind || (of, kind) == (Kind::Etm4, Kind::Ete);
    own.filter(|(of, _)| suits(*of)).map(|(_, case)| case).chain(public).collect()
}

/// Returns the trace of a text in tests/cases.
pub(super) fn own_trace(text: &str) -> Vec<u8> {
    let long = |header: u8, address: &str| {
        let address = parse_number(address).unwrap();
        [&[header, (address >> 2) as u8 & 0x7f, (address >> 9) as u8 & 0x7f], &address.to_le_bytes()[2..]].concat()
    };
    let encode = |line: &str| match (line.split_once('|'), line.split_once(' ').unwrap_or((line, ""))) {
        (Some((hex, _)), _) => hex.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect(),
        (_, ("a-sync", _)) => ASYNC.to_vec(),
        (_, ("a-sync-v3", _)) => ASYNC[6..].to_vec(),
        (_, ("sync", _)) => [ASYNC, &[1, 1, 0]].concat(),
        (_, ("address", address)) => long(0x9d, address),
        (_, ("start", address)) => [ASYNC, &[1, 1, 0, 4], &long(0x85, address), &[0x30]].concat(),
        _ => Vec::new(),
    };
    text.lines().skip_while(|&line| line != "[trace]").take_while(|&line| line != "[ranges]").flat_map(encode).collect()
}

/// Returns repeats of a conditional branch, a call, a plain instruction, a system call, an indirect call and a return.
pub(super) fn own_code(text: &str) -> Vec<u8> {
    const A64: [u32; 6] = [0x5400_0040, 0x9400_0002, 0xd503_201f, 0xd400_0001, 0xd63f_0020, 0xd65f_03c0];
    const A32: [u32; 6] = [0x0a00_0000, 0xeb00_0000, 0xe320_f000, 0xef00_0000, 0xe12f_ff31, 0xe12f_ff1e];
    const T32: [u32; 6] = [0xbf00_d001, 0xf802_f000, 0xbf00_bf08, 0xdf00_bf00, 0x4788_bf00, 0x4770_bf00];
    let words = [(": .thumb", T32), (": .arm", A32)].into_iter().find(|(mark, _)| text.contains(mark));
    words.map_or(A64, |(_, words)| words).map(u32::to_le_bytes).concat().repeat(12)
}

fn own_case(text: &str) -> (Kind, Case) {
    let given: BTreeMap<_, _> = text.lines().filter_map(|line| line.split_once('=')).collect();
    let register = |name, default| given.get(name).and_then(|value| parse_number(value)).unwrap_or(default) as u32;
    let (kind, registers) = match register("ETMIDR", 0) {
        0 => {
            let ids = [("TRCIDR0", 0x2800_0ea1), ("TRCIDR1", 0x4100_f403), ("TRCIDR2", 0x488), ("TRCIDR8", 0)];
            let [a, b, c, d] = ids.map(|(name, default)| register(name, default));
            let kind = if given.contains_key("TRCDEVARCH") { Kind::Ete } else { Kind::Etm4 };
            (kind, [register("TRCCONFIGR", 1), a, b, c, d])
        }
        id => {
            let kind = if id >> 8 & 0xf == 3 { Kind::Ptm } else { Kind::Etm3 };
            (kind, [register("ETMCR", 0), id, register("ETMCCER", 0x3440_08f2), 0, 0])
        }
    };
    (kind, Case { registers, address: 0x1000, code: own_code(text), trace: own_trace(text) })
}

/// Returns the start of a source's trace, with the code around the first instruction that it ran.
fn public_case(chunk: &Chunk, tracer: &Tracer) -> Option<Case> {
    const SIZE: usize = 512;
    let mut case = Case::default();
    for (register, (_, value)) in case.registers.iter_mut().zip(tracer.protocol.registers()) {
        *register = value;
    }
    let _ = etmdb_decode::split_chunk(chunk, tracer.id, |bytes, _| {
        case.trace.extend(bytes);
        if case.trace.len() < 32 * SIZE { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    let sync = case.trace.windows(6).position(|window| window == &ASYNC[6..])?;
    case.trace = case.trace.iter().copied().skip(sync.saturating_sub(6)).take(SIZE).collect();

    let start = Chunk { bytes: case.trace.clone().into(), framing: Framing::Raw(tracer.id), ..chunk.clone() };
    let mut histories = Histories::new(Attribution::BySource([(tracer.id, ThreadId(1))].into()));
    histories.append(&[start]);
    let first =
        histories.get(ThreadId(1)).and_then(|all| etmdb_history::Cursor::default().instruction(all, all.first()));
    if let Some(first) = first {
        case.address = first.address.0;
        case.code = first.space.bytes_at(first.address).iter().copied().take(SIZE).collect();
    }
    Some(case)
}
