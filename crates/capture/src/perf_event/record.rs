//! Parses the kernel's perf records.

use std::ops::Range;

use bytes::{Buf, TryGetError};
use etmdb_core::{Address, ThreadId};

use super::abi;
use crate::fields::until_nul;

/// The `perf_event_header` that starts every record.
#[derive(Clone, Copy, Debug)]
pub struct RecordHeader {
    /// One of `PERF_RECORD_*`.
    pub kind: u32,
    /// Bits of `PERF_RECORD_MISC_*`.
    pub misc: u16,
    /// The size of the record, with this header.
    pub size: u16,
}

impl RecordHeader {
    /// The size of a header.
    pub const SIZE: usize = 8;

    /// Returns the header at the start of `bytes`, if all of it is there.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut bytes = bytes.get(..Self::SIZE)?;
        Some(Self { kind: bytes.get_u32_le(), misc: bytes.get_u16_le(), size: bytes.get_u16_le() })
    }
}

/// A thread and its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: ThreadId,
}

/// The `sample_id` that ends a record: who was running when it was written, where, and when.
#[derive(Clone, Copy, Debug, Default)]
pub struct SampleId {
    /// The thread that was running.
    pub task: Option<Task>,
    /// The time, in nanoseconds of the event's clock.
    pub time: Option<u64>,
    /// The CPU. perf writes -1 for "any".
    pub cpu: Option<u32>,
    /// The ID of the event that wrote the record.
    pub event: Option<u64>,
}

impl SampleId {
    /// Takes the fields that the `PERF_SAMPLE_*` bits of `sample_type` name off the end of a record's body.
    pub fn split_off(body: &mut &[u8], sample_type: u64) -> Result<Self, TryGetError> {
        let mut field = |bit: u64| {
            if sample_type & bit == 0 {
                return Ok(None);
            }
            let (rest, last) = body.split_last_chunk().ok_or(TryGetError { requested: 8, available: body.len() })?;
            *body = rest;
            Ok(Some(u64::from_le_bytes(*last)))
        };
        let identifier = field(abi::PERF_SAMPLE_IDENTIFIER)?;
        let cpu = field(abi::PERF_SAMPLE_CPU)?.map(|word| word as u32);
        field(abi::PERF_SAMPLE_STREAM_ID)?;
        let id = field(abi::PERF_SAMPLE_ID)?;
        let time = field(abi::PERF_SAMPLE_TIME)?;
        let task =
            field(abi::PERF_SAMPLE_TID)?.map(|word| Task { pid: word as u32, tid: ThreadId((word >> 32) as u32) });
        Ok(Self { task, time, cpu, event: identifier.or(id) })
    }
}

/// A record that bears on trace.
#[derive(Debug)]
pub enum KernelRecord<'a> {
    /// Memory was mapped.
    Mmap(MmapRecord<'a>),
    /// A thread got a name.
    Comm {
        /// The thread.
        task: Task,
        /// Its new name.
        name: &'a [u8],
        /// Whether it got the name by starting another program.
        is_exec: bool,
    },
    /// A thread or a process was started.
    Fork {
        /// The new thread.
        task: Task,
        /// The thread that started it.
        parent: Task,
        /// Whether it has its parent's mappings. That is false where perf describes a process that was already there.
        inherits: bool,
    },
    /// A thread is exiting.
    Exit(Task),
    /// A thread was scheduled in, and the kernel tried to start the tracer.
    ItraceStart(Task),
    /// A thread is arriving on a CPU, or leaving it.
    Switch {
        /// Whether it is leaving.
        is_out: bool,
        /// Whether the event watches the whole CPU rather than the thread.
        is_cpu_wide: bool,
    },
    /// A sink delivered trace.
    Aux {
        /// The place of the trace in the running count of its ring, cut off at zero and at the largest count.
        range: Range<u64>,
        /// The size that the record gives. It is that of `range`, unless the record is damaged.
        size: u64,
        /// Bits of `PERF_AUX_FLAG_*`.
        flags: u32,
    },
    /// A CPU's tracer got its trace ID.
    HardwareId(HardwareId),
    /// The kernel dropped records.
    Lost,
    /// The kernel patched its own code.
    TextPoke {
        /// The place of the patch.
        address: Address,
        /// The code that was there.
        old: &'a [u8],
        /// The code that is there now.
        new: &'a [u8],
    },
}

/// An MMAP or MMAP2 record.
#[derive(Debug)]
pub struct MmapRecord<'a> {
    /// The thread that made the mapping.
    pub task: Task,
    /// The addresses.
    pub range: Range<Address>,
    /// The offset in the file.
    pub offset: u64,
    /// The file's path, or a name such as `[vdso]`.
    pub name: &'a [u8],
    /// What else identifies the file. Only MMAP2 has this.
    pub file: Option<FileId<'a>>,
    /// Bits of `PROT_*`. Only MMAP2 has these.
    pub protection: Option<i32>,
    /// Bits of `MAP_*`. Only MMAP2 has these.
    pub flags: Option<i32>,
    /// Whose memory it is: the `PERF_RECORD_MISC_CPUMODE_MASK` bits of the header.
    pub cpu_mode: u16,
    /// Whether the header marks it as data.
    pub is_data: bool,
}

/// How an MMAP2 record identifies a file.
#[derive(Clone, Copy, Debug)]
pub enum FileId<'a> {
    /// The file's build ID, which may be empty.
    BuildId(&'a [u8]),
    /// The file's numbers on the traced machine.
    Inode {
        /// The device, as `stat` gives it.
        device: u64,
        /// The inode, or zero for anonymous memory.
        number: u64,
    },
}

/// An AUX_OUTPUT_HW_ID record of CoreSight.
#[derive(Clone, Copy, Debug)]
pub struct HardwareId {
    /// The major version of the format. The other fields mean something only if it is zero.
    pub major_version: u8,
    /// The trace ID.
    pub id: u8,
    /// The hash of the sink's name, on newer kernels.
    pub sink: Option<u32>,
}

impl<'a> KernelRecord<'a> {
    /// Parses what follows a header. Returns `None` for other kinds of record, and fails if the body is too short.
    pub fn parse(kind: u32, misc: u16, mut body: &'a [u8]) -> Result<Option<Self>, TryGetError> {
        let body = &mut body;
        Ok(Some(match kind {
            abi::PERF_RECORD_MMAP | abi::PERF_RECORD_MMAP2 => Self::Mmap(mmap(kind, misc, body)?),
            abi::PERF_RECORD_COMM => Self::Comm {
                task: task(body)?,
                name: until_nul(body),
                is_exec: misc & abi::PERF_RECORD_MISC_COMM_EXEC != 0,
            },
            abi::PERF_RECORD_FORK | abi::PERF_RECORD_EXIT => {
                let [pid, ppid, tid, ptid] = halves(body)?;
                let (task, parent) = (Task { pid, tid: ThreadId(tid) }, Task { pid: ppid, tid: ThreadId(ptid) });
                let inherits = misc & abi::PERF_RECORD_MISC_FORK_EXEC == 0;
                if kind == abi::PERF_RECORD_FORK { Self::Fork { task, parent, inherits } } else { Self::Exit(task) }
            }
            abi::PERF_RECORD_ITRACE_START => Self::ItraceStart(task(body)?),
            abi::PERF_RECORD_SWITCH | abi::PERF_RECORD_SWITCH_CPU_WIDE => Self::Switch {
                is_out: misc & abi::PERF_RECORD_MISC_SWITCH_OUT != 0,
                is_cpu_wide: kind == abi::PERF_RECORD_SWITCH_CPU_WIDE,
            },
            abi::PERF_RECORD_AUX => {
                let [offset, size, flags] = words(body)?;
                let flags = flags as u32;
                // In overwrite mode, the sinks have moved the offset past their data before perf reports it.
                let range = match flags & abi::PERF_AUX_FLAG_OVERWRITE {
                    0 => offset..offset.saturating_add(size),
                    _ => offset.saturating_sub(size)..offset,
                };
                Self::Aux { range, size, flags }
            }
            abi::PERF_RECORD_AUX_OUTPUT_HW_ID => {
                let value = body.try_get_u64_le()?;
                let minor_version = value >> 56 & 0xf;
                let sink = (minor_version > 0).then_some((value >> 8) as u32);
                Self::HardwareId(HardwareId { major_version: (value >> 60) as u8, id: value as u8, sink })
            }
            abi::PERF_RECORD_LOST => Self::Lost,
            abi::PERF_RECORD_TEXT_POKE => {
                let (address, old, new) = (body.try_get_u64_le()?, body.try_get_u16_le()?, body.try_get_u16_le()?);
                Self::TextPoke { address: Address(address), old: take(body, old.into())?, new: take(body, new.into())? }
            }
            _ => return Ok(None),
        }))
    }
}

fn mmap<'a>(kind: u32, misc: u16, body: &mut &'a [u8]) -> Result<MmapRecord<'a>, TryGetError> {
    let task = task(body)?;
    let [start, length, offset] = words(body)?;
    let (mut file, mut protection, mut flags) = (None, None, None);
    if kind == abi::PERF_RECORD_MMAP2 {
        let mut id = take(body, 24)?;
        file = Some(if misc & abi::PERF_RECORD_MISC_MMAP_BUILD_ID != 0 {
            FileId::BuildId(&id[4..][..id[0].min(20).into()])
        } else {
            let [major, minor] = halves(&mut id)?;
            FileId::Inode { device: libc::makedev(major, minor), number: id.try_get_u64_le()? }
        });
        protection = Some(body.try_get_i32_le()?);
        flags = Some(body.try_get_i32_le()?);
    }
    let range = Address(start)..Address(start.saturating_add(length));
    let cpu_mode = misc & abi::PERF_RECORD_MISC_CPUMODE_MASK;
    let is_data = misc & abi::PERF_RECORD_MISC_MMAP_DATA != 0;
    Ok(MmapRecord { task, range, offset, name: until_nul(body), file, protection, flags, cpu_mode, is_data })
}

fn task(bytes: &mut &[u8]) -> Result<Task, TryGetError> {
    halves(bytes).map(|[pid, tid]| Task { pid, tid: ThreadId(tid) })
}

/// Takes `N` 64-bit numbers off the start of `bytes`.
pub fn words<const N: usize>(bytes: &mut &[u8]) -> Result<[u64; N], TryGetError> {
    let mut bytes = take(bytes, 8 * N)?;
    Ok(std::array::from_fn(|_| bytes.get_u64_le()))
}

/// Takes `N` 32-bit numbers off the start of `bytes`.
pub fn halves<const N: usize>(bytes: &mut &[u8]) -> Result<[u32; N], TryGetError> {
    let mut bytes = take(bytes, 4 * N)?;
    Ok(std::array::from_fn(|_| bytes.get_u32_le()))
}

/// Takes `requested` bytes off the start of `bytes`.
pub fn take<'a>(bytes: &mut &'a [u8], requested: usize) -> Result<&'a [u8], TryGetError> {
    bytes.split_off(..requested).ok_or(TryGetError { requested, available: bytes.len() })
}
