//! The side-band records that come with a `cs_etm` event's trace.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_capture::perf_event::{FileId, HardwareId, KernelRecord, RecordHeader, SampleId};
use etmdb_core::ThreadId;
use etmdb_decode::TraceId;

use super::event::{Ring, now};
use super::guests::is_virtual_cpu;
use crate::board::perf;
use crate::maps::{Backing, Region};

/// What one of the kernel's records means to the recorder. "The thread" is the one in its [`Stamp`].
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
    /// A virtual CPU of KVM was mapped.
    VirtualCpu,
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

/// Returns a CPU's trace ID on kernels that send no [`Record::HardwareId`].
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

/// The fields of the `sample_id` that ends each record, as our events ask for them.
const SAMPLE_TYPE: u64 = perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_TIME | perf::PERF_SAMPLE_CPU;

/// Takes the records so far of one ring.
pub fn take(ring: &mut Ring) -> Vec<(Stamp, Record)> {
    let (bytes, was_full) = ring.take_records();
    let mut records = parse(&bytes);
    if was_full {
        records.push(lost());
    }
    records
}

/// Takes the records so far of each CPU's ring, with that CPU.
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
        let Some((header, stamp, cpu, body)) = split_record(&mut bytes) else {
            records.push(lost());
            break;
        };
        match KernelRecord::parse(header.kind, header.misc, body) {
            Ok(Some(record)) if is_understood(&record) => {
                records.extend(convert(record, cpu).map(|record| (stamp, record)))
            }
            Ok(None) => {}
            Ok(Some(_)) | Err(_) => records.push(lost()),
        }
    }
    records
}

/// Takes one record off the start of `bytes`. Returns its header, its stamp, its CPU and the rest of its body.
fn split_record<'a>(bytes: &mut &'a [u8]) -> Option<(RecordHeader, Stamp, u32, &'a [u8])> {
    let header = RecordHeader::parse(bytes)?;
    let mut body = bytes.split_off(..header.size.into())?.get(RecordHeader::SIZE..)?;
    let SampleId { task, time, cpu, .. } = SampleId::split_off(&mut body, SAMPLE_TYPE).ok()?;
    Some((header, Stamp { process: ThreadId(task?.pid), thread: task?.tid, time: time? }, cpu?, body))
}

fn is_understood(record: &KernelRecord<'_>) -> bool {
    match record {
        KernelRecord::HardwareId(id) => id.major_version == 0,
        KernelRecord::Aux { range, size, .. } => range.end - range.start == *size,
        _ => true,
    }
}

/// Returns what a record that was written on `cpu` means to the recorder, if anything.
fn convert(record: KernelRecord<'_>, cpu: u32) -> Option<Record> {
    Some(match record {
        KernelRecord::ItraceStart(_) => Record::ItraceStart { cpu },
        KernelRecord::HardwareId(HardwareId { id, sink, .. }) => Record::HardwareId { cpu, id: TraceId(id), sink },
        KernelRecord::Aux { range, flags, .. } => Record::Aux { cpu, positions: range, flags },
        KernelRecord::Mmap(mmap) => {
            // Our events ask for MMAP2 records without build IDs.
            let FileId::Inode { number, .. } = mmap.file? else { return None };
            let region = Region {
                range: mmap.range,
                writable: mmap.protection? & libc::PROT_WRITE != 0,
                executable: mmap.protection? & libc::PROT_EXEC != 0,
                shared: mmap.flags? & libc::MAP_SHARED != 0,
                backing: Backing::new(mmap.name, number, mmap.offset),
            };
            if is_virtual_cpu(&region) {
                Record::VirtualCpu
            } else if region.executable {
                Record::Mmap(region)
            } else {
                return None;
            }
        }
        KernelRecord::Comm { is_exec: true, .. } => Record::Exec,
        KernelRecord::Lost => Record::Lost,
        KernelRecord::Switch { is_cpu_wide: true, .. } => Record::Switch,
        KernelRecord::Switch { is_out: true, .. } => Record::Left,
        KernelRecord::Switch { is_out: false, .. } => Record::Arrived,
        KernelRecord::Exit(_) => Record::Exit,
        KernelRecord::Fork { task, .. } => Record::Fork { child: ThreadId(task.pid), thread: task.tid },
        KernelRecord::Comm { is_exec: false, .. } | KernelRecord::TextPoke { .. } => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a record that was written on CPU 3.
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
    fn a_mapping_has_its_file_and_its_rights() {
        let rights = (libc::MAP_SHARED as u64) << 32 | libc::PROT_EXEC as u64;
        let body = [7 << 32, 0x1000, 0x2000, 0x3000, 8, 42, 0, rights, u64::from_le_bytes(*b"/bin/a\0\0")];
        let range = etmdb_core::Address(0x1000)..etmdb_core::Address(0x3000);
        let backing = Backing::new(b"/bin/a", 42, 0x3000);
        let region = Region { range, writable: false, executable: true, shared: true, backing };
        assert_eq!(parse(&record(10, &body)), [Record::Mmap(region)]);
    }

    #[test]
    fn of_the_mappings_of_data_only_a_virtual_cpus_counts() {
        let mapping = |name: &[u8; 24]| {
            let rights = (libc::MAP_SHARED as u64) << 32 | libc::PROT_WRITE as u64;
            let name = name.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
            record(10, &Vec::from_iter([7 << 32, 0x1000, 0x2000, 0, 8, 42, 0, rights].into_iter().chain(name)))
        };
        let bytes = [mapping(b"anon_inode:[io_uring]\0\0\0"), mapping(b"anon_inode:kvm-vcpu:0\0\0\0")].concat();
        assert_eq!(parse(&bytes), [Record::VirtualCpu]);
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
