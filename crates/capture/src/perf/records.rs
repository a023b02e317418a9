//! The records of a perf.data file that bear on trace, in the order in which they happened.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytes::{Buf, Bytes, TryGetError};
use etmdb_core::{Address, ThreadId};

use super::file::{PerfFile, RawRecord};
use crate::fields::{mapped_path, until_nul};
use crate::file_checks::Inode;
use crate::perf_event::abi::{self, Flag};
use crate::perf_event::{FileId, KernelRecord, MmapRecord, SampleId, halves, take, words};

/// A record's place in [`Records::timeline`].
pub type RecordIndex = usize;

/// Code that was mapped. No record says when it goes away.
#[derive(Clone, Debug)]
pub struct Mmap {
    pub range: Range<Address>,
    pub offset: u64,
    pub path: PathBuf,
    pub writable: bool,
    pub build_id: Option<Vec<u8>>,
    /// The file's inode. A record has this or a build ID, or else neither.
    pub inode: Option<Inode>,
}

impl Mmap {
    /// Copies what is needed of a record, for after the file has been read.
    pub fn of(record: &MmapRecord<'_>) -> Self {
        let (build_id, inode) = match record.file {
            Some(FileId::BuildId(id)) if !id.is_empty() => (Some(id.to_vec()), None),
            Some(FileId::Inode { device, number }) if number != 0 => (None, Some(Inode { device, number })),
            _ => (None, None),
        };
        let writable = record.protection.is_some_and(|bits| bits & libc::PROT_WRITE != 0);
        let path = mapped_path(record.name);
        Self { range: record.range.clone(), offset: record.offset, path, writable, build_id, inode }
    }
}

/// An AUXTRACE record: bytes copied from a ring.
pub struct Payload {
    pub offset: u64,
    pub bytes: Bytes,
    pub thread: Option<ThreadId>,
    pub cpu: Option<u32>,
}

/// What the records of a perf.data say.
#[derive(Default)]
pub struct Records<'a> {
    pub timeline: Vec<(SampleId, KernelRecord<'a>)>,
    /// Whether the timeline is by time. Otherwise it is in file order, which holds only within one ring.
    pub is_timed: bool,
    pub payloads: Vec<Payload>,
    pub auxtrace_info: Option<Bytes>,
    pub build_ids: HashMap<PathBuf, Vec<u8>>,
    pub malformed: usize,
    /// The CPU of each event, which its records may leave out.
    event_cpus: HashMap<u64, u32>,
}

impl<'a> Records<'a> {
    pub fn parse(file: &'a PerfFile) -> Self {
        let mut records = Self::default();
        for raw in &file.records {
            if records.add(file, raw).is_err() {
                records.malformed += 1;
            }
        }
        // With `--kcore --per-thread`, text pokes alone have times.
        let mut needed = records.timeline.iter().filter(|(_, record)| !matches!(record, KernelRecord::TextPoke { .. }));
        records.is_timed = needed.all(|(origin, _)| origin.time.is_some());
        if records.is_timed {
            records.timeline.sort_by_key(|(origin, _)| origin.time);
        }
        records
    }

    fn add(&mut self, file: &PerfFile, raw: &'a RawRecord) -> Result<(), TryGetError> {
        let mut body = &raw.body[..];
        match raw.kind {
            abi::PERF_RECORD_AUXTRACE_INFO => self.auxtrace_info = Some(raw.body.clone()),
            abi::PERF_RECORD_AUXTRACE => {
                let [_size, offset, _reference] = words(&mut body)?;
                let [_index, tid, cpu] = halves(&mut body)?;
                let thread = (tid as i32 > 0).then_some(ThreadId(tid));
                self.payloads.push(Payload { offset, bytes: raw.payload.clone(), thread, cpu: known(cpu) });
            }
            abi::PERF_RECORD_ID_INDEX => {
                for _ in 0..body.try_get_u64_le()? {
                    let [id, _index, cpu, _tid] = words(&mut body)?;
                    self.event_cpus.extend(known(cpu as u32).map(|cpu| (id, cpu)));
                }
            }
            abi::PERF_RECORD_HEADER_BUILD_ID => {
                let id = &take(&mut body, 28)?[4..];
                let size = if raw.misc & abi::PERF_RECORD_MISC_BUILD_ID_SIZE != 0 { id[20].min(20) } else { 20 };
                if id[..size.into()].iter().any(|&byte| byte != 0) {
                    self.build_ids.insert(OsStr::from_bytes(until_nul(body)).into(), id[..size.into()].to_vec());
                }
            }
            ..abi::PERF_RECORD_HEADER_ATTR => {
                if let Some(record) = KernelRecord::parse(raw.kind, raw.misc, &raw.body)?
                    && is_wanted(&record)
                {
                    self.timeline.push((self.origin(file, &raw.body)?, record));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn origin(&self, file: &PerfFile, mut body: &[u8]) -> Result<SampleId, TryGetError> {
        let Some(mut attr) = file.attrs.first() else { return Ok(SampleId::default()) };
        // Where events differ in layout, the last word names the event. Records that perf made up name none.
        if attr.sample_type & abi::PERF_SAMPLE_IDENTIFIER != 0
            && let Some(&id) = body.last_chunk()
            && let Some(&index) = file.event_ids.get(&u64::from_le_bytes(id))
        {
            attr = &file.attrs[index];
        }
        let sample_type = if attr.has(Flag::SampleIdAll) { attr.sample_type } else { 0 };
        let origin = SampleId::split_off(&mut body, sample_type)?;
        let cpu = origin.cpu.and_then(known).or_else(|| self.event_cpus.get(&origin.event?).copied());
        Ok(SampleId { cpu, ..origin })
    }
}

/// Whether a record belongs in the timeline. Only departures from a CPU, and mappings of other things, do not.
fn is_wanted(record: &KernelRecord<'_>) -> bool {
    match record {
        KernelRecord::Mmap(mmap) => is_user_code(mmap) || is_kernel_code(mmap),
        KernelRecord::Switch { is_out, .. } => !is_out,
        _ => true,
    }
}

/// Whether a mapping is of code in one of the host's processes.
pub fn is_user_code(record: &MmapRecord<'_>) -> bool {
    // simpleperf lists a process's data without marking it as such.
    let is_executable = record.protection.is_none_or(|bits| bits & libc::PROT_EXEC != 0);
    record.cpu_mode == abi::PERF_RECORD_MISC_USER && is_executable && !record.is_data
}

/// Whether a mapping is of the code of the host's kernel.
pub fn is_kernel_code(record: &MmapRecord<'_>) -> bool {
    record.cpu_mode == abi::PERF_RECORD_MISC_KERNEL && !record.is_data
}

/// Returns a CPU's number, unless it is the -1 that perf writes for "any".
fn known(number: u32) -> Option<u32> {
    (number != u32::MAX).then_some(number)
}
