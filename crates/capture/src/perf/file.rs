//! The perf.data container, as a file or as a pipe: attributes, records and build IDs.
//!
//! Every size is checked against the bytes that are there, and payloads are slices of the input.

use std::collections::HashMap;
use std::io::{self, Write};

use bytes::{Buf, BufMut, Bytes};

use super::error::PerfError;
use crate::fields::section;
use crate::perf_event::RecordHeader;
use crate::perf_event::abi::{self, Flag};
use crate::unpack::{ZSTD_MAGIC, unpack_zstd};

/// How many times their size compressed records or trace may unpack to.
const BEST_RATIO: usize = 1024;

/// The fields of a `perf_event_attr` that matter here.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attr {
    pub pmu: u32,
    pub sample_type: u64,
    pub flags: u64,
}

impl Attr {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let word = |at: usize| bytes.get(at..)?.try_get_u64_le().ok();
        Some(Self { pmu: word(0)? as u32, sample_type: word(24)?, flags: word(40)? })
    }

    pub fn has(&self, flag: Flag) -> bool {
        self.flags & flag.bit() != 0
    }
}

/// A record whose body has not been parsed.
pub struct RawRecord {
    pub kind: u32,
    pub misc: u16,
    pub body: Bytes,
    /// The bytes that follow an AUXTRACE record. Fewer than it says, if the file is cut.
    pub payload: Bytes,
}

/// The parts of a perf.data.
#[derive(Default)]
pub struct PerfFile {
    pub attrs: Vec<Attr>,
    /// The index of each event's attribute.
    pub event_ids: HashMap<u64, usize>,
    /// The records in file order, without samples.
    pub records: Vec<RawRecord>,
    pub is_simpleperf: bool,
    /// Whether records may be missing from the end.
    pub is_cut: bool,
    /// Whether `perf inject --strip` wrote it, which leaves out the trace.
    pub is_stripped: bool,
}

impl PerfFile {
    pub fn recognises(bytes: &[u8]) -> bool {
        [&abi::PERF_MAGIC[..], b"2ELIFREP", b"PERFFILE"].iter().any(|magic| bytes.starts_with(magic))
    }

    pub fn parse(bytes: &Bytes, notes: &mut Vec<String>) -> Result<Self, PerfError> {
        const PIPE_HEADER: u64 = 16;
        if !bytes.starts_with(abi::PERF_MAGIC) {
            return Err(PerfError::UnsupportedMagic);
        }
        let word = |index: usize| {
            bytes.get(8 * index..).and_then(|mut rest| rest.try_get_u64_le().ok()).ok_or(PerfError::CutHeader)
        };
        let mut file = Self::default();
        if word(1)? == PIPE_HEADER {
            file.read_data(section(bytes, PIPE_HEADER, u64::MAX), notes);
            return Ok(file);
        }
        let (attr_size, attrs) = (word(2)?, section(bytes, word(3)?, word(4)?));
        let (data_offset, data_size) = (word(5)?, word(6)?);
        let features = [word(9)?, word(10)?, word(11)?, word(12)?];
        if attr_size < 64 || attr_size > attrs.len() as u64 {
            return Err(PerfError::DamagedEvents);
        }
        // Each attribute is followed by the place of its event IDs. The lists cannot overlap.
        let mut budget = bytes.len() as u64;
        for entry in attrs.chunks_exact(attr_size as usize) {
            let (attr, mut ids) = entry.split_at(entry.len() - 16);
            let ids = section(bytes, ids.get_u64_le(), ids.get_u64_le().min(budget));
            budget -= ids.len() as u64;
            file.add_attr(attr, &ids);
        }

        // perf fills in the size last, so a recorder that was killed leaves zero.
        if data_size == 0 {
            notes.push("perf did not finish this file. Reading the records that it wrote.".into());
            file.read_data(section(bytes, data_offset, u64::MAX), notes);
            file.is_cut = true;
            return Ok(file);
        }
        let data = section(bytes, data_offset, data_size);
        file.read_data(data.clone(), notes);
        let mut table = section(bytes, data_offset.saturating_add(data_size), u64::MAX);
        let mut lacks_features = false;
        for id in (0..256).filter(|id| features[id / 64] >> (id % 64) & 1 != 0) {
            let (offset, size) = (table.try_get_u64_le().unwrap_or(0), table.try_get_u64_le().unwrap_or(u64::MAX));
            let content = section(bytes, offset, size);
            lacks_features |= (content.len() as u64) < size;
            if size != u64::MAX {
                file.add_feature(id as u64, content, notes);
            }
        }
        if file.is_simpleperf {
            file.unpack_payloads();
        }
        if (data.len() as u64) < data_size {
            file.is_cut = true;
            notes.push(format!("The file is cut short: it has {} of {data_size} bytes of records.", data.len()));
        } else if lacks_features && !file.is_cut {
            notes.push("The file is cut short after its records, so build IDs may be missing.".into());
        }
        Ok(file)
    }

    fn add_attr(&mut self, attr: &[u8], ids: &[u8]) {
        let Some(attr) = Attr::parse(attr) else { return };
        self.event_ids.extend(ids.as_chunks().0.iter().map(|&id| (u64::from_le_bytes(id), self.attrs.len())));
        self.attrs.push(attr);
    }

    fn add_feature(&mut self, id: u64, mut content: Bytes, notes: &mut Vec<String>) {
        match id {
            abi::SIMPLEPERF_FEAT_META_INFO => self.is_simpleperf = true,
            abi::HEADER_CMDLINE => {
                let has = |word: &[u8]| content.split(|&byte| byte == 0).any(|argument| argument == word);
                self.is_stripped = has(b"inject") && has(b"--strip");
            }
            abi::HEADER_BUILD_ID => {
                while let Some(entry) = next_record(&mut content, false) {
                    self.records.push(RawRecord { kind: abi::PERF_RECORD_HEADER_BUILD_ID, ..entry });
                }
            }
            // `simpleperf record -a` keeps here what the processes had mapped before it began.
            abi::SIMPLEPERF_FEAT_INIT_MAP => {
                let later = std::mem::take(&mut self.records);
                self.read_data(content, notes);
                self.records.extend(later);
            }
            _ => {}
        }
    }

    /// Unpacks the trace of `simpleperf record -z`, in which each payload is a zstd frame of its own.
    fn unpack_payloads(&mut self) {
        for record in self.records.iter_mut().filter(|record| record.payload.starts_with(&ZSTD_MAGIC)) {
            let mut out = Vec::new().limit(record.payload.len().saturating_mul(BEST_RATIO)).writer();
            // Padding may follow the frame. What does not unpack counts as trace that the file lacks.
            let is_damaged =
                unpack_zstd(&record.payload, &mut out).is_err_and(|error| error.kind() == io::ErrorKind::InvalidData);
            record.payload = if is_damaged { Bytes::new() } else { out.into_inner().into_inner().into() };
        }
    }

    fn read_data(&mut self, mut data: Bytes, notes: &mut Vec<String>) {
        let (mut compressed, mut place, mut lacking) = (Vec::new(), None, 0);
        while let Some(mut raw) = next_record(&mut data, true) {
            lacking = payload_size(raw.kind, &raw.body) - raw.payload.len() as u64;
            match raw.kind {
                abi::PERF_RECORD_SAMPLE => {}
                abi::PERF_RECORD_HEADER_ATTR => {
                    let size = raw.body.get(4..).and_then(|mut rest| rest.try_get_u32_le().ok()).unwrap_or(0);
                    let (attr, ids) = raw.body.split_at(raw.body.len().min(size as usize));
                    self.add_attr(attr, ids);
                }
                abi::PERF_RECORD_HEADER_FEATURE => {
                    let id = raw.body.try_get_u64_le().unwrap_or(0);
                    // simpleperf never writes a pipe, and this feature could hold itself.
                    if id != abi::SIMPLEPERF_FEAT_INIT_MAP {
                        self.add_feature(id, raw.body, notes);
                    }
                }
                abi::PERF_RECORD_COMPRESSED | abi::PERF_RECORD_COMPRESSED2 => {
                    let size =
                        if raw.kind == abi::PERF_RECORD_COMPRESSED2 { raw.body.try_get_u64_le().ok() } else { None };
                    compressed.extend_from_slice(&section(&raw.body, 0, size.unwrap_or(u64::MAX)));
                    place.get_or_insert(self.records.len());
                }
                _ => self.records.push(raw),
            }
        }
        let mut unread = data.len();
        if let Some(place) = place {
            let mut out = UnpackedRecords::new(compressed.len());
            let result = unpack_zstd(&compressed, &mut out);
            self.records.splice(place..place, out.records);
            unread += out.rest.len();
            if let Some(error) = result.err().filter(|error| error.kind() != io::ErrorKind::UnexpectedEof) {
                notes.push(format!("Some compressed records cannot be read: {error}."));
                self.is_cut = true;
            }
        }
        if unread > 0 {
            notes.push(format!("The file is cut short or damaged: its last {unread} bytes of records cannot be read."));
            self.is_cut = true;
        } else if lacking > 0 {
            notes.push(format!("The file is cut short: its last record lacks {lacking} bytes."));
            self.is_cut = true;
        }
    }
}

/// Takes one record from `data`, or leaves it alone if no whole record is next.
fn next_record(data: &mut Bytes, has_payloads: bool) -> Option<RawRecord> {
    let RecordHeader { kind, misc, size } = RecordHeader::parse(data)?;
    let size = usize::from(size);
    let size = if kind >= abi::SIMPLE_PERF_RECORD_TYPE_START { usize::from(misc) << 16 | size } else { size };
    data.get(RecordHeader::SIZE..size)?;
    let body = data.split_to(size).slice(RecordHeader::SIZE..);
    let following = if has_payloads { payload_size(kind, &body) } else { 0 };
    Some(RawRecord { kind, misc, body, payload: data.split_to(following.min(data.len() as u64) as usize) })
}

fn payload_size(kind: u32, mut body: &[u8]) -> u64 {
    match kind {
        abi::PERF_RECORD_AUXTRACE => body.try_get_u64_le().unwrap_or(0),
        abi::PERF_RECORD_HEADER_TRACING_DATA => body.try_get_u32_le().map_or(0, u64::from),
        _ => 0,
    }
}

/// Takes records as they are unpacked, and stops where they are out of all proportion to the file.
struct UnpackedRecords {
    records: Vec<RawRecord>,
    /// The start of the next record.
    rest: Vec<u8>,
    /// How many more bytes may be unpacked, and kept. Samples, which are dropped, may be stacks that hardly change.
    may_unpack: usize,
    may_keep: usize,
}

impl UnpackedRecords {
    fn new(compressed: usize) -> Self {
        let [may_unpack, may_keep] =
            [BEST_RATIO, 128].map(|ratio| compressed.saturating_mul(ratio).saturating_add(1 << 20));
        Self { records: Vec::new(), rest: Vec::new(), may_unpack, may_keep }
    }
}

impl Write for UnpackedRecords {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let spend = |budget: &mut usize, size| {
            *budget = budget.checked_sub(size).ok_or_else(|| io::Error::other("they unpack to an absurd size"))?;
            io::Result::Ok(())
        };
        let bytes = &bytes[..bytes.len().min(64 << 10)];
        spend(&mut self.may_unpack, bytes.len())?;
        let mut data = Bytes::from([&std::mem::take(&mut self.rest), bytes].concat());
        for raw in
            std::iter::from_fn(|| next_record(&mut data, false)).filter(|raw| raw.kind != abi::PERF_RECORD_SAMPLE)
        {
            spend(&mut self.may_keep, size_of::<RawRecord>() + raw.body.len())?;
            self.records.push(RawRecord { body: Bytes::copy_from_slice(&raw.body), payload: Bytes::new(), ..raw });
        }
        if data.len() > u16::MAX.into() {
            return Err(io::Error::other("one of them is damaged"));
        }
        self.rest = data.into();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
