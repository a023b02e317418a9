//! Writes chunks as a perf.data that `perf script` decodes, laid out as `perf record --per-thread` would.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::{BufMut, Bytes};
use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, Framing, Loss, Protocol};
use etmdb_image::Module;

use crate::perf_event::abi::{self, Flag};

const PMU: u32 = 8;
const EVENT_ID: u64 = 1;
const ATTR_SIZE: u32 = 128;
/// The offset of the records: after the header, one event ID, and one attribute with the place of its IDs.
const DATA: usize = 104 + 8 + ATTR_SIZE as usize + 16;

/// A perf.data that is being built in memory. It shares the trace with the chunks, since that may be most of ours.
pub struct PerfWriter {
    /// What follows the header, up to the last trace.
    pieces: Vec<Bytes>,
    /// The offset of the end of those.
    length: usize,
    /// The records since.
    bytes: Vec<u8>,
    pid: u32,
    /// The number of each thread's ring, and how much it has delivered.
    rings: BTreeMap<ThreadId, (u32, u64)>,
    named: BTreeSet<ThreadId>,
    /// The places of the AUXTRACE records.
    index: Vec<u64>,
}

impl PerfWriter {
    /// Starts a file with the tracers of `chunks`.
    ///
    /// perf has room for one setting of each tracer, so that is the one in the last of `chunks` to use it.
    pub fn new<'a>(pid: u32, chunks: impl Iterator<Item = &'a Chunk>) -> Self {
        let mut writer = Self {
            pieces: Vec::new(),
            length: DATA,
            bytes: Vec::new(),
            pid,
            rings: BTreeMap::new(),
            named: BTreeSet::new(),
            index: Vec::new(),
        };
        let tracers: BTreeMap<_, _> =
            chunks.flat_map(|chunk| chunk.tracers.iter().map(|t| (t.id, t.protocol))).collect();
        let mut info = vec![abi::PERF_AUXTRACE_CS_ETM.into(), 1, u64::from(PMU) << 32 | tracers.len() as u64, 0];
        for (cpu, (id, protocol)) in (0..).zip(tracers) {
            let config = match protocol {
                Protocol::Etm4(config) => config,
                Protocol::Etm3(config) => {
                    info.extend([abi::CS_ETMV3_MAGIC, cpu, 4]);
                    info.extend([config.etmcr, id.0.into(), config.etmccer, config.etmidr].map(u64::from));
                    continue;
                }
            };
            let registers =
                [config.trcconfigr, id.0.into(), config.trcidr0, config.trcidr1, config.trcidr2, config.trcidr8, 0];
            info.extend(if config.is_ete() { [abi::CS_ETE_MAGIC, cpu, 8] } else { [abi::CS_ETMV4_MAGIC, cpu, 7] });
            info.extend(registers.into_iter().chain(config.is_ete().then_some(config.trcdevarch)).map(u64::from));
        }
        writer.record(abi::PERF_RECORD_AUXTRACE_INFO, 0, &encode_words(&info));
        writer
    }

    /// Names a thread.
    pub fn thread(&mut self, thread: ThreadId, name: &str) {
        self.named.insert(thread);
        let name = &name[..name.floor_char_boundary(15)];
        self.event(abi::PERF_RECORD_COMM, 0, thread, [encode_words(&[self.task(thread)]), encode_text(name)].concat());
    }

    /// Maps a module's code. `name` is where perf will find the file under its `--symfs`.
    pub fn module(&mut self, module: &Module, name: &str) {
        const PAGE: u64 = 4096;
        const READ_EXECUTE_PRIVATE: u64 = 2 << 32 | 5;
        for segment in module.image.headers.segments.iter().filter(|segment| segment.executable) {
            let (offset, thread) = (segment.file_range.start as u64, ThreadId(self.pid));
            let start = segment.address.wrapping_add(module.bias).wrapping_sub(offset % PAGE);
            let length = (segment.file_range.len() as u64 + offset % PAGE).next_multiple_of(PAGE);
            let fields = [self.task(thread), start, length, offset - offset % PAGE, 0, 0, 0, READ_EXECUTE_PRIVATE];
            self.event(
                abi::PERF_RECORD_MMAP2,
                abi::PERF_RECORD_MISC_USER,
                thread,
                [encode_words(&fields), encode_text(name)].concat(),
            );
        }
    }

    /// Adds a chunk, and returns the place of its bytes in the file.
    pub fn chunk(&mut self, chunk: &Chunk) -> Range<usize> {
        let thread = chunk.thread.unwrap_or(ThreadId(self.pid));
        // perf drops what is left of a chunk's last frame if its decoder pauses there, so that frame is an empty one.
        let is_frames = chunk.framing == Framing::Frames && !chunk.bytes.is_empty();
        let filler: &[u8] = if is_frames { &1_u128.to_le_bytes() } else { &[] };
        // It has exited, but perf finds a thread's code only if a record puts it in the process.
        if !self.named.contains(&thread) {
            self.thread(thread, "?");
        }
        let next = self.rings.len() as u32;
        let (ring, head) = self.rings.entry(thread).or_insert((next, 0));
        let (ring, offset, size) = (*ring, *head, (chunk.bytes.len() + filler.len()) as u64);
        let padded = size.next_multiple_of(8);
        *head += padded;
        let format = if chunk.framing == Framing::Frames { 0 } else { abi::PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW };
        if chunk.loss.is_some_and(|loss| loss != Loss::Wrapped) {
            self.event(
                abi::PERF_RECORD_AUX,
                0,
                thread,
                encode_words(&[offset, 0, (format | abi::PERF_AUX_FLAG_TRUNCATED).into()]),
            );
        }
        if size > 0 {
            self.event(abi::PERF_RECORD_AUX, 0, thread, encode_words(&[offset, size, format.into()]));
            self.index.push(self.position() as u64);
            let place = [padded, offset, 0, u64::from(thread.0) << 32 | u64::from(ring), u32::MAX.into()];
            self.record(abi::PERF_RECORD_AUXTRACE, 0, &encode_words(&place));
        }
        let start = self.position();
        self.pieces.extend([std::mem::take(&mut self.bytes).into(), chunk.bytes.clone()]);
        self.length = start + chunk.bytes.len();
        self.bytes.put_slice(filler);
        self.bytes.put_bytes(0, (padded - size) as usize);
        start..self.length
    }

    /// Returns the file, in pieces.
    pub fn finish(mut self) -> Vec<Bytes> {
        let end = self.position() as u64;
        // Without this index, perf ignores the AUX records.
        let index: Vec<u64> = self.index.iter().flat_map(|&place| [place, 48]).collect();
        self.bytes.extend(encode_words(&[end + 16, 8 + 8 * index.len() as u64, self.index.len() as u64]));
        self.bytes.extend(encode_words(&index));

        let attr_entry = u64::from(ATTR_SIZE) + 16;
        let sections = [104, attr_entry, 112, attr_entry, DATA as u64, end - DATA as u64, 0, 0];
        let sample_type = abi::PERF_SAMPLE_IP | abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_IDENTIFIER;
        let event = [u64::from(ATTR_SIZE) << 32 | u64::from(PMU), 0, 1, sample_type, 0];
        let mut head = Vec::new();
        head.put_slice(abi::PERF_MAGIC);
        head.put_slice(&encode_words(
            &[&sections[..], &[1 << abi::HEADER_AUXTRACE, 0, 0, 0, EVENT_ID], &event].concat(),
        ));
        head.put_u64_le(Flag::SampleIdAll.bit() | Flag::ExcludeKernel.bit());
        head.resize(DATA - 16, 0);
        head.put_slice(&encode_words(&[104, 8]));
        [head.into()].into_iter().chain(self.pieces).chain([self.bytes.into()]).collect()
    }

    /// Returns the offset in the file of the next record.
    fn position(&self) -> usize {
        self.length + self.bytes.len()
    }

    fn task(&self, thread: ThreadId) -> u64 {
        u64::from(thread.0) << 32 | u64::from(self.pid)
    }

    fn event(&mut self, kind: u32, misc: u16, thread: ThreadId, body: Vec<u8>) {
        self.record(kind, misc, &[body, encode_words(&[self.task(thread), EVENT_ID])].concat());
    }

    fn record(&mut self, kind: u32, misc: u16, body: &[u8]) {
        self.bytes.put_u32_le(kind);
        self.bytes.put_u16_le(misc);
        self.bytes.put_u16_le(8 + body.len() as u16);
        self.bytes.put_slice(body);
    }
}

fn encode_words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn encode_text(text: &str) -> Vec<u8> {
    text.bytes().chain(std::iter::repeat(0)).take((text.len() + 1).next_multiple_of(8)).collect()
}
