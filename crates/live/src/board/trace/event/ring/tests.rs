//! A ring against a model of the two drivers that fail in overwrite mode. An ordinary file stands in for the event.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use etmdb_decode::etm4::{self, ASYNC};
use etmdb_decode::{Loss, Protocol};
use etmdb_image::AddressSpace;

use super::*;
use crate::board::trace::records;
use crate::board::trace::tracker::{AuxTracker, InOrder, ONLY_RING};

const SIZE: u64 = 1 << 20;

/// The offsets of the control page's fields.
const DATA_HEAD: u64 = 1024;
const AUX_HEAD: u64 = 1056;
const AUX_TAIL: u64 = 1064;

#[derive(Clone, Copy)]
enum Driver {
    /// It copies only what the AUX area has room for, and in overwrite mode perf tells it of no room.
    UltraSoc,
    /// It starts only on a page boundary, to which it moves unless it is in overwrite mode.
    TrbeWithErrata,
}

struct Kernel {
    driver: Driver,
    file: File,
    ring: Ring,
    tracker: AuxTracker<InOrder>,
}

impl Kernel {
    fn new(driver: Driver, is_drained: bool) -> Self {
        let file = tempfile::tempfile().unwrap();
        file.set_len(page_size() + RECORDS_SIZE + SIZE).unwrap();
        let ring = Ring::map(PerfEvent { file: file.try_clone().unwrap() }, Some(AuxConfig { size: SIZE, is_drained }))
            .unwrap();
        Self {
            driver,
            file,
            ring,
            tracker: AuxTracker::new(
                InOrder::new(ThreadId(7)),
                [(0, Protocol::Etm4(etm4::Config::default()))].into(),
                SIZE,
            ),
        }
    }

    /// Tells the mode as perf does, by whether the AUX area was mapped without the right to write.
    fn overwrites(&self) -> bool {
        let inode = self.file.metadata().unwrap().ino().to_string();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        maps.lines().any(|line| line.contains(" r--s ") && line.split_whitespace().nth(4) == Some(&inode))
    }

    fn field(&self, offset: u64) -> u64 {
        let mut bytes = [0; 8];
        self.file.read_exact_at(&mut bytes, offset).unwrap();
        u64::from_ne_bytes(bytes)
    }

    fn set(&self, offset: u64, value: u64) {
        self.file.write_all_at(&value.to_ne_bytes(), offset).unwrap();
    }

    fn record(&self, kind: u32, body: &[u64]) {
        let header = u64::from(kind) | (body.len() as u64 * 8 + 32) << 48;
        for word in [&[header], body, &[7 << 32, 1, 0]].concat() {
            let head = self.field(DATA_HEAD);
            self.set(page_size() + head % RECORDS_SIZE, word);
            self.set(DATA_HEAD, head + 8);
        }
    }

    /// Runs one time slice that leaves this trace, and lets etmdb read the records.
    fn slice(&mut self, trace: &[u8]) {
        self.record(perf::PERF_RECORD_ITRACE_START, &[7 << 32]);
        let (overwrites, mut head) = (self.overwrites(), self.field(AUX_HEAD));
        let (mut flags, mut room) = (0, if overwrites { 0 } else { SIZE - (head - self.field(AUX_TAIL)) });
        if let Driver::TrbeWithErrata = self.driver {
            flags = perf::PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW;
            let padding = head.next_multiple_of(page_size()) - head;
            if overwrites {
                room = if padding == 0 { SIZE } else { 0 };
            } else {
                head += padding;
                room = room.saturating_sub(padding);
            }
        }
        let size = if trace.len() as u64 <= room { trace.len() as u64 } else { 0 };
        for (position, byte) in (head..head + size).zip(trace) {
            self.file.write_all_at(&[*byte], page_size() + RECORDS_SIZE + position % SIZE).unwrap();
        }
        flags |= if size == 0 { perf::PERF_AUX_FLAG_TRUNCATED } else { 0 };
        flags |= if overwrites { perf::PERF_AUX_FLAG_OVERWRITE } else { 0 };
        self.record(perf::PERF_RECORD_AUX, &[if overwrites { head + size } else { head }, size, flags.into()]);
        self.set(AUX_HEAD, head + size);
        for (stamp, record) in records::take(&mut self.ring) {
            self.tracker.add(ONLY_RING, stamp, &record);
        }
    }

    /// Returns the trace of each slice that is left, and what was lost before it.
    fn stop(&mut self) -> Vec<(Vec<u8>, Option<Loss>)> {
        let chunks = self.tracker.take(Arc::new(AddressSpace::new([])), &self.ring);
        chunks.into_iter().map(|chunk| (chunk.bytes.to_vec(), chunk.loss)).collect()
    }
}

/// One frame of CPU 0, with an A-sync and a number.
fn trace_of(number: u8) -> Vec<u8> {
    [&[0x21][..], &ASYNC, &[number, 0x70, 0]].concat()
}

#[test]
fn these_drivers_lose_trace_in_overwrite_mode() {
    for (driver, kept) in [(Driver::UltraSoc, 0), (Driver::TrbeWithErrata, 1)] {
        let mut kernel = Kernel::new(driver, false);
        for number in 0..3 {
            kernel.slice(&trace_of(number));
        }
        assert_eq!(kernel.stop().iter().filter(|(bytes, _)| !bytes.is_empty()).count(), kept);
    }
}

/// At a page each, the TRBE's slices go round the AUX area more than once.
#[test]
fn a_drained_ring_has_every_slice_of_theirs() {
    for driver in [Driver::UltraSoc, Driver::TrbeWithErrata] {
        let mut kernel = Kernel::new(driver, true);
        let slices: Vec<_> = (0..300).map(|number| trace_of(number as u8)).collect();
        for slice in &slices {
            kernel.slice(slice);
        }
        assert_eq!(kernel.stop(), Vec::from_iter(slices.into_iter().map(|bytes| (bytes, None))));
    }
}
