//! The records of a perf.data file that bear on trace, in the order in which they happened.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytes::{Buf, Bytes, TryGetError};
use etmdb_core::{Address, ThreadId};

use super::abi::{attr, aux, misc, record, sample};
use super::file::{PerfFile, RawRecord};
use crate::clues::Inode;
use crate::fields::{mapped_path, text};

/// A record's place in [`Records::timeline`].
pub type Moment = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    pub pid: u32,
    pub tid: ThreadId,
}

/// Code that was mapped. No record says when it goes away.
#[derive(Clone, Debug)]
pub struct Mmap {
    pub range: Range<Address>,
    pub offset: u64,
    pub path: PathBuf,
    pub writable: bool,
    pub build_id: Option<Vec<u8>>,
    /// A record has this or a build ID, or else neither.
    pub inode: Option<Inode>,
}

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
        flags: u64,
    },
    HardwareId(u64),
    Lost,
    TextPoke {
        address: Address,
        old: Bytes,
        new: Bytes,
    },
}

/// What a record's `sample_id` says.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origin {
    pub task: Option<Task>,
    pub cpu: Option<u32>,
    time: Option<u64>,
}

/// An AUXTRACE record: bytes copied from a ring.
pub struct Payload {
    pub offset: u64,
    pub bytes: Bytes,
    pub thread: Option<ThreadId>,
    pub cpu: Option<u32>,
}

#[derive(Default)]
pub struct Records {
    pub timeline: Vec<(Origin, Event)>,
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
            records.malformed += usize::from(records.add(file, raw).is_err());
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
        let mut body = raw.body.clone();
        match raw.kind {
            record::AUXTRACE_INFO => self.auxtrace_info = Some(body),
            record::AUXTRACE => {
                let [_size, offset, _reference] = words(&mut body)?;
                let [_index, tid, cpu] = halves(&mut body)?;
                let thread = (tid as i32 > 0).then_some(ThreadId(tid));
                self.payloads.push(Payload { offset, bytes: raw.payload.clone(), thread, cpu: known(cpu) });
            }
            record::ID_INDEX => {
                for _ in 0..body.try_get_u64_le()? {
                    let [id, _index, cpu, _tid] = words(&mut body)?;
                    self.event_cpus.extend(known(cpu as u32).map(|cpu| (id, cpu)));
                }
            }
            record::BUILD_ID => {
                let id = take(&mut body, 28)?.slice(4..);
                let size = if raw.misc & misc::BUILD_ID_SIZE != 0 { id[20].min(20) } else { 20 };
                if id[..size.into()].iter().any(|&byte| byte != 0) {
                    self.build_ids.insert(OsStr::from_bytes(text(&body)).into(), id[..size.into()].to_vec());
                }
            }
            ..record::ATTR => {
                if let Some(event) = event(raw, body)? {
                    self.timeline.push((self.origin(file, &raw.body)?, event));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn origin(&self, file: &PerfFile, body: &[u8]) -> Result<Origin, TryGetError> {
        let mut words = body.as_rchunks().1.iter().rev().map(|&word| u64::from_le_bytes(word));
        let Some(first) = file.attrs.first() else { return Ok(Origin::default()) };
        // Where events differ in layout, the last word names the event. Records that perf made up name none.
        let named = words.clone().next().filter(|_| first.sample_type & sample::IDENTIFIER != 0);
        let attr = named.and_then(|id| file.event_ids.get(&id)).map_or(first, |&index| &file.attrs[index]);
        let mut field = |bit: u64| {
            let present = attr.has(attr::SAMPLE_ID_ALL) && attr.sample_type & bit != 0;
            present.then(|| words.next().ok_or(TryGetError { requested: 8, available: 0 })).transpose()
        };
        let (identifier, cpu, _) = (field(sample::IDENTIFIER)?, field(sample::CPU)?, field(sample::STREAM_ID)?);
        let (id, time, task) = (field(sample::ID)?, field(sample::TIME)?, field(sample::TID)?);
        let by_event = || self.event_cpus.get(&identifier.or(id)?).copied();
        Ok(Origin {
            task: task.map(|word| Task { pid: word as u32, tid: ThreadId((word >> 32) as u32) }),
            cpu: cpu.and_then(|cpu| known(cpu as u32)).or_else(by_event),
            time,
        })
    }
}

fn event(raw: &RawRecord, mut body: Bytes) -> Result<Option<Event>, TryGetError> {
    const PROT_WRITE: u32 = 2;
    let body = &mut body;
    let task = |body: &mut Bytes| halves(body).map(|[pid, tid]| Task { pid, tid: ThreadId(tid) });
    Ok(Some(match raw.kind {
        record::MMAP | record::MMAP2 => {
            let task = task(body)?;
            let [start, length, offset] = words(body)?;
            let (mut build_id, mut inode, mut writable) = (None, None, false);
            let mut executable = raw.misc & misc::MMAP_DATA == 0;
            if raw.kind == record::MMAP2 {
                const PROT_EXEC: u32 = 4;
                let id = take(body, 24)?;
                let [protection, _flags] = halves(body)?;
                let has_id = raw.misc & misc::MMAP_BUILD_ID != 0 && id[0] > 0;
                build_id = has_id.then(|| id[4..][..id[0].min(20).into()].to_vec());
                if raw.misc & misc::MMAP_BUILD_ID == 0 {
                    let mut fields = id.clone();
                    let ([major, minor], [number]) = (halves(&mut fields)?, words(&mut fields)?);
                    inode = (number != 0).then(|| Inode { device: libc::makedev(major, minor), number });
                }
                writable = protection & PROT_WRITE != 0;
                // simpleperf lists a process's data without marking it as such.
                executable &= protection & PROT_EXEC != 0 || raw.misc & misc::CPUMODE == misc::KERNEL;
            }
            let path = mapped_path(text(body));
            let range = Address(start)..Address(start.saturating_add(length));
            let mmap = Mmap { range, offset, path, writable, build_id, inode };
            match raw.misc & misc::CPUMODE {
                misc::KERNEL if executable => Event::KernelMmap(mmap),
                misc::USER if executable => Event::Mmap(task, mmap),
                _ => return Ok(None),
            }
        }
        record::COMM => Event::Comm {
            task: task(body)?,
            name: String::from_utf8_lossy(text(body)).into_owned(),
            is_exec: raw.misc & misc::COMM_EXEC != 0,
        },
        record::FORK | record::EXIT => {
            let [pid, ppid, tid, ptid] = halves(body)?;
            let (task, parent) = (Task { pid, tid: ThreadId(tid) }, Task { pid: ppid, tid: ThreadId(ptid) });
            match raw.kind {
                record::FORK => Event::Fork { task, parent, inherits: raw.misc & misc::FORK_EXEC == 0 },
                _ => Event::Exit(task),
            }
        }
        record::ITRACE_START => Event::TraceStart(task(body)?),
        record::SWITCH | record::SWITCH_CPU_WIDE if raw.misc & misc::SWITCH_OUT == 0 => Event::SwitchIn,
        record::AUX => {
            let [offset, size, flags] = words(body)?;
            // In snapshot mode the offset is that of the end.
            let range = match flags & aux::OVERWRITE {
                0 => offset..offset.saturating_add(size),
                _ => offset.saturating_sub(size)..offset,
            };
            Event::Aux { range, flags }
        }
        record::AUX_OUTPUT_HW_ID => Event::HardwareId(body.try_get_u64_le()?),
        record::LOST => Event::Lost,
        record::TEXT_POKE => {
            let (address, old, new) = (body.try_get_u64_le()?, body.try_get_u16_le()?, body.try_get_u16_le()?);
            Event::TextPoke { address: Address(address), old: take(body, old.into())?, new: take(body, new.into())? }
        }
        _ => return Ok(None),
    }))
}

/// perf writes -1 for "any".
fn known(number: u32) -> Option<u32> {
    (number != u32::MAX).then_some(number)
}

pub fn words<const N: usize>(bytes: &mut Bytes) -> Result<[u64; N], TryGetError> {
    let mut bytes = take(bytes, 8 * N)?;
    Ok(std::array::from_fn(|_| bytes.get_u64_le()))
}

fn halves<const N: usize>(bytes: &mut Bytes) -> Result<[u32; N], TryGetError> {
    let mut bytes = take(bytes, 4 * N)?;
    Ok(std::array::from_fn(|_| bytes.get_u32_le()))
}

fn take(bytes: &mut Bytes, requested: usize) -> Result<Bytes, TryGetError> {
    let available = bytes.len();
    (requested <= available).then(|| bytes.split_to(requested)).ok_or(TryGetError { requested, available })
}
