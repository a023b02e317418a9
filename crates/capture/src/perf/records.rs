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
use crate::perf_event::{FileId, HardwareId, KernelRecord, MmapRecord, SampleId, Task, halves, take, words};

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

/// One step of the timeline: a [`KernelRecord`] that owns its data.
#[derive(Debug)]
pub enum Event {
    Mmap(Task, Mmap),
    KernelMmap(Mmap),
    Comm {
        task: Task,
        name: String,
        is_exec: bool,
    },
    /// `inherits` is false where perf describes a process that was already there.
    Fork {
        task: Task,
        parent: Task,
        inherits: bool,
    },
    Exit(Task),
    TraceStart(Task),
    SwitchIn,
    /// A chunk, by its place in the running count of its ring.
    Aux {
        range: Range<u64>,
        flags: u32,
    },
    HardwareId(HardwareId),
    Lost,
    TextPoke {
        address: Address,
        old: Bytes,
        new: Bytes,
    },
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
pub struct Records {
    pub timeline: Vec<(SampleId, Event)>,
    /// Whether the timeline is by time. Otherwise it is in file order, which holds only within one ring.
    pub is_timed: bool,
    pub payloads: Vec<Payload>,
    pub auxtrace_info: Option<Bytes>,
    pub build_ids: HashMap<PathBuf, Vec<u8>>,
    pub malformed: usize,
    /// The CPU of each event, which its records may leave out.
    event_cpus: HashMap<u64, u32>,
}

impl Records {
    pub fn parse(file: &PerfFile) -> Self {
        let mut records = Self::default();
        for raw in &file.records {
            if records.add(file, raw).is_err() {
                records.malformed += 1;
            }
        }
        // With `--kcore --per-thread`, text pokes alone have times.
        let mut needed = records.timeline.iter().filter(|(_, event)| !matches!(event, Event::TextPoke { .. }));
        records.is_timed = needed.all(|(origin, _)| origin.time.is_some());
        if records.is_timed {
            records.timeline.sort_by_key(|(origin, _)| origin.time);
        }
        records
    }

    fn add(&mut self, file: &PerfFile, raw: &RawRecord) -> Result<(), TryGetError> {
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
                if let Some(event) = event(raw)? {
                    self.timeline.push((self.origin(file, &raw.body)?, event));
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

/// Returns what one of the kernel's records adds to the timeline, if anything.
fn event(raw: &RawRecord) -> Result<Option<Event>, TryGetError> {
    let Some(record) = KernelRecord::parse(raw.kind, raw.misc, &raw.body)? else { return Ok(None) };
    Ok(Some(match record {
        KernelRecord::Mmap(mmap) => return Ok(code_mapping(mmap, raw.misc)),
        KernelRecord::Comm { task, name, is_exec } => {
            Event::Comm { task, name: String::from_utf8_lossy(name).into_owned(), is_exec }
        }
        KernelRecord::Fork { task, parent, inherits } => Event::Fork { task, parent, inherits },
        KernelRecord::Exit(task) => Event::Exit(task),
        KernelRecord::ItraceStart(task) => Event::TraceStart(task),
        KernelRecord::Switch { is_out: false, .. } => Event::SwitchIn,
        KernelRecord::Switch { is_out: true, .. } => return Ok(None),
        KernelRecord::Aux { range, flags, .. } => Event::Aux { range, flags },
        KernelRecord::HardwareId(id) => Event::HardwareId(id),
        KernelRecord::Lost => Event::Lost,
        KernelRecord::TextPoke { address, old, new } => {
            Event::TextPoke { address, old: raw.body.slice_ref(old), new: raw.body.slice_ref(new) }
        }
    }))
}

/// Returns the event for a mapping, if it is of the host's code.
fn code_mapping(record: MmapRecord<'_>, misc: u16) -> Option<Event> {
    let (build_id, inode) = match record.file {
        Some(FileId::BuildId(id)) if !id.is_empty() => (Some(id.to_vec()), None),
        Some(FileId::Inode { device, number }) if number != 0 => (None, Some(Inode { device, number })),
        _ => (None, None),
    };
    let writable = record.protection.is_some_and(|bits| bits & libc::PROT_WRITE != 0);
    // simpleperf lists a process's data without marking it as such.
    let executable = record.protection.is_none_or(|bits| bits & libc::PROT_EXEC != 0);
    let mmap =
        Mmap { range: record.range, offset: record.offset, path: mapped_path(record.name), writable, build_id, inode };
    match misc & abi::PERF_RECORD_MISC_CPUMODE_MASK {
        _ if misc & abi::PERF_RECORD_MISC_MMAP_DATA != 0 => None,
        abi::PERF_RECORD_MISC_KERNEL => Some(Event::KernelMmap(mmap)),
        abi::PERF_RECORD_MISC_USER if executable => Some(Event::Mmap(record.task, mmap)),
        _ => None,
    }
}

/// Returns a CPU's number, unless it is the -1 that perf writes for "any".
fn known(number: u32) -> Option<u32> {
    (number != u32::MAX).then_some(number)
}
