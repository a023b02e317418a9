//! A `cs_etm` perf event and its two rings: records in one, and trace in the other, the AUX area.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::io::{
    Read, {self},
};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use etmdb_core::ThreadId;
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::time::ClockId;

use super::newest::Newest;
use super::pins::{affinity, set_affinity};
use super::pmu::ConfigWords;
use crate::Cpus;
use crate::board::perf::{
    Attr, Flag, MmapPage, Request, widen, {self},
};
use crate::maps::page_size;

/// Holds the records of about 800 time slices.
const RECORDS_SIZE: u64 = 128 << 10;
/// A drained AUX area has at least this many pages. A TRBE with errata takes two to start, and wakes us halfway.
const FEWEST_DRAINED_PAGES: u64 = 16;
/// A PERF_RECORD_MMAP2 with the longest path.
const LARGEST_RECORD: u64 = libc::PATH_MAX as u64 + 128;

/// The step at which opening an event failed. Each gives the same errno another meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Open(Errno),
    Filter(Errno),
    MapRecords(Errno),
    MapAux(Errno),
}

/// TRBE needs two pages.
pub fn smallest_buffer() -> u64 {
    2 * page_size()
}

/// The time by the clock of the records, in nanoseconds.
pub fn now() -> u64 {
    let time = ClockId::CLOCK_MONOTONIC.now();
    time.map_or(u64::MAX, |time| Duration::from(time).as_nanos() as u64)
}

pub struct Event {
    file: File,
}

/// How a ring keeps trace.
#[derive(Clone, Copy)]
pub struct Area {
    /// It keeps this many of the newest bytes.
    pub size: u64,
    /// Whether we move trace out of the AUX area as it comes. Otherwise the sink overwrites the oldest there.
    pub is_drained: bool,
}

/// An event with the memory that it writes to.
pub struct Ring {
    // In the order in which they must be dropped.
    aux: Option<MmapRaw>,
    /// A page of control fields, and then the ring of records.
    records: MmapRaw,
    pub event: Event,
    /// The position in the last AUX record, or up to which the area has been drained.
    aux_position: u64,
    /// What has been moved out of an AUX area that is drained. The records then give positions in this.
    drained: Option<Newest>,
}

macro_rules! control {
    ($records:expr, $field:ident) => {{
        let page = $records.as_mut_ptr().cast::<MmapPage>();
        // SAFETY: the mapping starts with this structure and outlives the use. The field is aligned, and the kernel
        // too accesses it as a whole.
        unsafe { AtomicU64::from_ptr(&raw mut (*page).$field) }
    }};
}

/// What an event traces, wherever it is opened.
#[derive(Clone, Copy)]
pub struct Config {
    pub type_number: u32,
    pub words: ConfigWords,
    pub kernel: bool,
}

impl Config {
    fn attr(self, reports_mappings: bool) -> Attr {
        let mut attr = Attr::default();
        attr.type_ = self.type_number;
        [attr.config, attr.config1, attr.config2] = self.words;
        attr.sample_period = 1;
        attr.sample_type = perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_TIME | perf::PERF_SAMPLE_CPU;
        attr.set(Flag::UseClockid, true);
        attr.clockid = libc::CLOCK_MONOTONIC;
        attr.set(Flag::SampleIdAll, true);
        attr.set(Flag::Disabled, true);
        attr.set(Flag::ExcludeKernel, !self.kernel);
        attr.set(Flag::ExcludeHv, !self.kernel);
        // A virtual CPU is a thread of the process, but its code is not the process's.
        attr.set(Flag::ExcludeGuest, true);
        [Flag::Comm, Flag::Mmap, Flag::Mmap2].into_iter().for_each(|flag| attr.set(flag, reports_mappings));
        // Waking at every record would preempt the thread, and so make more records.
        attr.set(Flag::Watermark, true);
        attr.wakeup_watermark = RECORDS_SIZE as u32 / 4;
        attr
    }
}

/// Each is opened disabled.
impl Event {
    /// Traces a thread, on one CPU or on any. Thread 0 is the caller.
    pub fn open(config: Config, thread: ThreadId, cpu: Option<u32>) -> Result<Self, Failure> {
        let mut attr = config.attr(true);
        attr.set(Flag::ContextSwitch, cpu.is_some());
        Self::new(attr, thread.0 as i32, cpu)
    }

    /// Traces all that a CPU runs.
    pub fn on_cpu(config: Config, cpu: u32) -> Result<Self, Failure> {
        let mut attr = config.attr(false);
        // Otherwise perf would stop and start it around each thread that has a hardware breakpoint.
        attr.set(Flag::Pinned, true);
        Self::new(attr, -1, Some(cpu))
    }

    /// Traces nothing, but reports each switch, fork and mapping on a CPU.
    pub fn watch(cpu: u32) -> Result<Self, Failure> {
        let words = [perf::PERF_COUNT_SW_DUMMY, 0, 0];
        let mut attr = Config { type_number: perf::PERF_TYPE_SOFTWARE, words, kernel: false }.attr(true);
        [Flag::ContextSwitch, Flag::Task].into_iter().for_each(|flag| attr.set(flag, true));
        attr.read_format = perf::PERF_FORMAT_TOTAL_TIME_ENABLED;
        Self::new(attr, -1, Some(cpu))
    }

    /// Whether an enabled event from [`Self::watch`] still is. A CPU that goes offline drops its events for good.
    pub fn is_alive(&self) -> bool {
        let time_enabled = || {
            let mut count_and_time = [0; 16];
            (&self.file).read_exact(&mut count_and_time).ok().map(|()| count_and_time)
        };
        time_enabled() != time_enabled()
    }

    fn new(attr: Attr, thread: i32, cpu: Option<u32>) -> Result<Self, Failure> {
        Ok(Self { file: attr.open(thread, cpu.map_or(-1, |cpu| cpu as i32)).map_err(Failure::Open)? })
    }

    pub fn set_filter(&self, text: &str) -> Result<(), Failure> {
        let text = CString::new(text).map_err(|_| Failure::Filter(Errno::EINVAL))?;
        perf::ioctl(&self.file, Request::SetFilter(&text)).map_err(Failure::Filter)
    }

    /// Shares the ring of another event on the same CPU.
    pub fn write_to(&self, ring: &Ring) -> Result<(), Failure> {
        perf::ioctl(&self.file, Request::SetOutput(&ring.event.file)).map_err(Failure::Open)
    }

    pub fn enable(&self) -> io::Result<()> {
        Ok(perf::ioctl(&self.file, Request::Enable)?)
    }

    /// When this returns, the sink has delivered all that it held.
    pub fn disable(&self) -> io::Result<()> {
        Ok(perf::ioctl(&self.file, Request::Disable)?)
    }
}

impl Ring {
    /// With no AUX area, the tracer never starts, but the records still come.
    pub fn map(event: Event, area: Option<Area>) -> Result<Self, Failure> {
        let errno = |error: io::Error| error.raw_os_error().map_or(Errno::ENOMEM, Errno::from_raw);
        let aux_offset = page_size() + RECORDS_SIZE;
        let records = MmapOptions::new().len(aux_offset as usize).map_raw(&event.file);
        let records = records.map_err(errno).map_err(Failure::MapRecords)?;
        let aux = area.map(|Area { size, is_drained }| {
            let size = if is_drained { size.max(FEWEST_DRAINED_PAGES * page_size()) } else { size };
            control!(records, aux_offset).store(aux_offset, Ordering::Relaxed);
            control!(records, aux_size).store(size, Ordering::Relaxed);
            let mut options = MmapOptions::new();
            options.offset(aux_offset).len(size as usize);
            // A read-only AUX area is how one asks for new trace to overwrite old.
            if is_drained { options.map_raw(&event.file) } else { options.map_raw_read_only(&event.file) }
        });
        let aux = aux.transpose().map_err(errno).map_err(Failure::MapAux)?;
        let drained = area.filter(|area| area.is_drained).map(|area| Newest::new(area.size));
        Ok(Self { aux, records, event, aux_position: 0, drained })
    }

    /// Takes the records written so far, and says whether the ring was too full to be sure of them all. The kernel
    /// owns up to a loss only when it next has a record to write.
    pub fn take_records(&mut self) -> (Vec<u8>, bool) {
        // The records of all the trace up to here have been written.
        let aux_head = control!(self.records, aux_head).load(Ordering::Acquire);
        let tail = control!(self.records, data_tail).load(Ordering::Relaxed);
        let head = widen(tail, control!(self.records, data_head).load(Ordering::Acquire));
        let mut bytes = copy_from_ring(&self.records, page_size() as usize, tail..head);
        if let (Some(aux), Some(drained)) = (&self.aux, &mut self.drained) {
            let mut consumed = widen(self.aux_position, aux_head);
            rewrite_aux_offsets(&mut bytes, |offset, size| {
                let start = widen(self.aux_position, offset);
                consumed = consumed.max(start + size);
                drained.add(&copy_from_ring(aux, 0, start..start + size))
            });
            self.aux_position = consumed;
            control!(self.records, aux_tail).store(consumed, Ordering::SeqCst);
        } else if cfg!(target_pointer_width = "32") {
            rewrite_aux_offsets(&mut bytes, |offset, _| {
                self.aux_position = widen(self.aux_position, offset);
                self.aux_position
            });
        }
        control!(self.records, data_tail).store(head, Ordering::SeqCst);
        let newest = widen(head, control!(self.records, data_head).load(Ordering::SeqCst));
        (bytes, newest - tail + LARGEST_RECORD > RECORDS_SIZE)
    }

    /// The positions in the stream of trace that the AUX area still holds.
    pub fn aux_window(&self) -> Range<u64> {
        if let Some(drained) = &self.drained {
            return drained.window();
        }
        let head = widen(self.aux_position, control!(self.records, aux_head).load(Ordering::Acquire));
        head.saturating_sub(self.aux.as_ref().map_or(0, |aux| aux.len() as u64))..head
    }

    /// The event must be disabled, or the sink may be writing there.
    pub fn read_aux(&self, positions: Range<u64>) -> Vec<u8> {
        match (&self.drained, &self.aux) {
            (Some(drained), _) => drained.read(positions),
            (None, Some(aux)) => copy_from_ring(aux, 0, positions),
            (None, None) => Vec::new(),
        }
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Enables events for whole CPUs, in order, each from its own CPU.
///
/// The driver turns context IDs on only if the task that is running there is in the first PID namespace. From another
/// CPU that would be left to chance: a container's task is not, and neither is one that is exiting.
pub fn enable_on_cpus(rings: &BTreeMap<u32, Ring>) -> io::Result<()> {
    const CALLER: ThreadId = ThreadId(0);
    let own = affinity(CALLER);
    let result = rings.iter().try_for_each(|(&cpu, ring)| {
        // If a cpuset keeps us off the CPU, trace that names no thread is a gap.
        let _ = set_affinity(CALLER, &Cpus([cpu].into()));
        ring.event.enable()
    });
    if let Some(own) = own {
        set_affinity(CALLER, &own)?;
    }
    result
}

/// Gives each AUX record the offset that `new_offset` makes of its own offset and size.
fn rewrite_aux_offsets(mut records: &mut [u8], mut new_offset: impl FnMut(u64, u64) -> u64) {
    while let Some(header) = records.first_chunk().copied().map(u64::from_ne_bytes)
        && let Some(record) = records.split_off_mut(..(header >> 48).max(8) as usize)
    {
        if let (perf::PERF_RECORD_AUX, ([_, offset, size, ..], _)) = (header as u32, record.as_chunks_mut::<8>()) {
            *offset = new_offset(u64::from_ne_bytes(*offset), u64::from_ne_bytes(*size)).to_ne_bytes();
        }
    }
}

/// Copies from the ring that fills `mapping` from `offset` on. Positions count all the bytes ever written to it.
fn copy_from_ring(mapping: &MmapRaw, offset: usize, positions: Range<u64>) -> Vec<u8> {
    let size = mapping.len() - offset;
    let length = (positions.end.saturating_sub(positions.start) as usize).min(size);
    let start = (positions.start % size as u64) as usize;
    let before_end = length.min(size - start);
    let mut bytes = Vec::with_capacity(length);
    for (start, length) in [(start, before_end), (0, length - before_end)] {
        // SAFETY: the part is within the mapping, and the kernel has finished with it and not yet been given it back.
        bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(mapping.as_ptr().add(offset + start), length) });
    }
    bytes
}

#[cfg(test)]
mod tests;
