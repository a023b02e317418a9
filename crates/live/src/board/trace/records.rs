//! The side-band records that come with a `cs_etm` event's trace.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_core::{Address, ThreadId};
use etmdb_decode::TraceId;

use super::event::{Ring, now};
use crate::board::perf;
use crate::maps::{Backing, Region};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// The thread was scheduled in, and the kernel tried to start the tracer.
    ItraceStart { cpu: u32 },
    /// A CPU's trace ID, and on newer kernels the hash of its sink's name. Sent once for each CPU.
    HardwareId { cpu: u32, id: TraceId, sink: Option<u32> },
    /// A sink delivered the trace at these positions.
    Aux { cpu: u32, positions: Range<u64>, flags: u32 },
    /// The thread is on the CPU, and its events have been started there.
    Arrived,
    /// The thread is about to leave the CPU.
    Left,
    /// The thread is arriving on a CPU that is watched as a whole, or leaving it.
    Switch,
    /// The thread has started `thread`, which belongs to the process `child`. That may be its own.
    Fork { child: ThreadId, thread: ThreadId },
    /// The thread is exiting.
    Exit,
    /// Executable memory was mapped.
    Mmap(Region),
    /// The thread has left its program for another.
    Exec,
    /// Records are missing here, or cannot be understood.
    Lost,
}

impl Record {
    /// Whether the tracer or its sink was busy, or refused an option.
    pub fn is_failed_start(&self) -> bool {
        let Self::Aux { positions, flags, .. } = self else { return false };
        positions.is_empty() && flags & perf::PERF_AUX_FLAG_TRUNCATED != 0
    }
}

/// Whether the trace of a [`Record::Aux`] with these flags has no frames, as a TRBE's has not.
pub fn is_raw(flags: u32) -> bool {
    flags & perf::PERF_AUX_FLAG_PMU_FORMAT_TYPE_MASK == perf::PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW
}

/// A CPU's trace ID on kernels that send no [`Record::HardwareId`].
pub fn legacy_id(cpu: u32) -> Option<TraceId> {
    (cpu < 48).then(|| TraceId(0x10 + 2 * cpu as u8))
}

/// Returns an ID under which to file a CPU's unframed trace, which has none of its own.
pub fn unframed_id(cpu: u32) -> TraceId {
    TraceId(1 + (cpu % 0x6f) as u8)
}

/// Who was running when a record was written, and when. All are zero for one that cannot be understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub process: ThreadId,
    pub thread: ThreadId,
    pub time: u64,
}

impl Default for Stamp {
    fn default() -> Self {
        Self { process: ThreadId(0), thread: ThreadId(0), time: 0 }
    }
}

/// The `sample_id` that ends each record: the process and thread, the time and the CPU.
const TRAILER: usize = 24;

/// The records so far of one ring.
pub fn take(ring: &mut Ring) -> Vec<(Stamp, Record)> {
    let (bytes, was_full) = ring.take_records();
    let mut records = parse(&bytes);
    records.extend(was_full.then(lost));
    records
}

/// The records so far of each CPU's ring, with that CPU.
pub fn take_all(rings: &mut BTreeMap<u32, Ring>) -> Vec<(u32, Stamp, Record)> {
    let mut batch = Vec::new();
    for (&cpu, ring) in rings {
        // Records that are missing or malformed have no time of their own.
        let (records, time) = (take(ring), now());
        batch.extend(records.into_iter().map(|(stamp, record)| match stamp.time {
            0 => (cpu, Stamp { time, ..stamp }, record),
            _ => (cpu, stamp, record),
        }));
    }
    batch
}

fn lost() -> (Stamp, Record) {
    (Stamp::default(), Record::Lost)
}

/// Parses whole records.
fn parse(mut bytes: &[u8]) -> Vec<(Stamp, Record)> {
    let mut records = Vec::new();
    while !bytes.is_empty() {
        let size = field(bytes, 6).map(u16::from_ne_bytes).map(usize::from).filter(|&size| size >= 8 + TRAILER);
        let Some((record, rest)) = size.and_then(|size| bytes.split_at_checked(size)) else {
            records.push(lost());
            break;
        };
        records.extend(parse_one(record).unwrap_or(Some(lost())));
        bytes = rest;
    }
    records
}

/// `None` if it is malformed, and `Some(None)` if it is of no interest.
fn parse_one(record: &[u8]) -> Option<Option<(Stamp, Record)>> {
    let (record, trailer) = record.split_at(record.len() - TRAILER);
    let id = |offset| field(trailer, offset).map(u32::from_ne_bytes).map(ThreadId);
    let stamp = Stamp { process: id(0)?, thread: id(4)?, time: u64::from_ne_bytes(field(trailer, 8)?) };
    let cpu = u32::from_ne_bytes(field(trailer, 16)?);
    let word = |offset| field(record, offset).map(u32::from_ne_bytes);
    let doubleword = |offset| field(record, offset).map(u64::from_ne_bytes);
    let misc = u32::from(u16::from_ne_bytes(field(record, 4)?));
    let parsed = match word(0)? {
        perf::PERF_RECORD_ITRACE_START => Record::ItraceStart { cpu },
        perf::PERF_RECORD_AUX_OUTPUT_HW_ID => {
            let value = doubleword(8).filter(|value| value >> 60 == 0)?;
            let minor_version = value >> 56;
            Record::HardwareId {
                cpu,
                id: TraceId(value as u8),
                sink: (minor_version > 0).then_some((value >> 8) as u32),
            }
        }
        perf::PERF_RECORD_AUX => {
            let (offset, size, flags) = (doubleword(8)?, doubleword(16)?, doubleword(24)? as u32);
            // In overwrite mode, the sinks have moved the offset past their data before perf reports it.
            let start = if flags & perf::PERF_AUX_FLAG_OVERWRITE != 0 { offset.checked_sub(size)? } else { offset };
            Record::Aux { cpu, positions: start..start.checked_add(size)?, flags }
        }
        perf::PERF_RECORD_MMAP2 => {
            let start = Address(doubleword(16)?);
            let (protection, flags) = (word(64)? as i32, word(68)? as i32);
            let name = record.get(72..)?.split(|&byte| byte == 0).next()?;
            Record::Mmap(Region {
                range: start..start + doubleword(24)?,
                writable: protection & libc::PROT_WRITE != 0,
                executable: protection & libc::PROT_EXEC != 0,
                shared: flags & libc::MAP_SHARED != 0,
                backing: Backing::new(name, doubleword(48)?, doubleword(32)?),
            })
        }
        perf::PERF_RECORD_COMM if misc & perf::PERF_RECORD_MISC_COMM_EXEC != 0 => Record::Exec,
        perf::PERF_RECORD_LOST => Record::Lost,
        perf::PERF_RECORD_SWITCH if misc & perf::PERF_RECORD_MISC_SWITCH_OUT != 0 => Record::Left,
        perf::PERF_RECORD_SWITCH => Record::Arrived,
        perf::PERF_RECORD_SWITCH_CPU_WIDE => Record::Switch,
        perf::PERF_RECORD_EXIT => Record::Exit,
        perf::PERF_RECORD_FORK => Record::Fork { child: ThreadId(word(8)?), thread: ThreadId(word(16)?) },
        _ => return Some(None),
    };
    Some(Some((stamp, parsed)))
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As written on CPU 3.
    fn record(kind: u32, body: &[u64]) -> Vec<u8> {
        let header = u64::from(kind) | (body.len() as u64 * 8 + 32) << 48;
        [&[header], body, &[7 << 32, 1000, 3]].concat().into_iter().flat_map(u64::to_ne_bytes).collect()
    }

    fn parse(bytes: &[u8]) -> Vec<Record> {
        super::parse(bytes).into_iter().map(|(_, record)| record).collect()
    }

    #[test]
    fn a_switch_in_is_told_from_a_switch_out() {
        let (switch_in, mut switch_out) = (record(14, &[]), record(14, &[]));
        switch_out[5] = 0x20;
        let stamp = Stamp { thread: ThreadId(7), time: 1000, ..Stamp::default() };
        assert_eq!(super::parse(&[switch_in, switch_out].concat()), [(stamp, Record::Arrived), (stamp, Record::Left)]);
    }

    #[test]
    fn an_overwrite_record_gives_the_end_of_its_trace() {
        let bytes = [record(11, &[0x130, 0x30, 2]), record(99, &[]), record(11, &[0x130, 0x30, 0])].concat();
        let aux = |positions, flags| Record::Aux { cpu: 3, positions, flags };
        assert_eq!(parse(&bytes), [aux(0x100..0x130, 2), aux(0x130..0x160, 0)]);
    }

    #[test]
    fn hardware_ids_by_version() {
        let id = |sink| Record::HardwareId { cpu: 3, id: TraceId(0x10), sink };
        assert_eq!(parse(&record(21, &[0x0100_00a6_509e_ae10])), [id(Some(0xa650_9eae))]);
        assert_eq!(parse(&record(21, &[0x10])), [id(None)]);
        assert_eq!(parse(&record(21, &[0x1000_0000_0000_0010])), [Record::Lost]);
    }

    #[test]
    fn a_record_that_is_cut_short_is_a_loss() {
        assert_eq!(parse(&record(11, &[0, 0, 0])[..24]), [Record::Lost]);
        assert_eq!(parse(&record(10, &[0, 0, 0])), [Record::Lost]);
    }
}
