//! The two rings of a perf event: records in one, and trace in the other, the AUX area.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use etmdb_core::ThreadId;
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;

use super::failure::OpenFailure;
use super::handle::{PerfEvent, RECORDS_SIZE};
use super::tail_buffer::TailBuffer;
use crate::Cpus;
use crate::board::perf::{self, MmapPage, widen};
use crate::board::trace::affinity::{affinity, set_affinity};
use crate::maps::page_size;

/// A drained AUX area has at least this many pages. A TRBE with errata takes two to start, and wakes us halfway.
const FEWEST_DRAINED_PAGES: u64 = 16;
/// The size of a PERF_RECORD_MMAP2 with the longest path.
const LARGEST_RECORD: u64 = libc::PATH_MAX as u64 + 128;

/// Returns the size of the smallest AUX area. A TRBE needs two pages.
pub fn smallest_buffer() -> u64 {
    2 * page_size()
}

/// How a ring keeps trace.
#[derive(Clone, Copy)]
pub struct AuxConfig {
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
    pub event: PerfEvent,
    /// The position in the last AUX record, or up to which the area has been drained.
    aux_position: u64,
    /// What has been moved out of an AUX area that is drained. The records then give positions in this.
    drained: Option<TailBuffer>,
}

/// Returns a field of the control page, as an atomic.
macro_rules! control {
    ($records:expr, $field:ident) => {{
        let page = $records.as_mut_ptr().cast::<MmapPage>();
        // SAFETY: the mapping starts with this structure and outlives the use. The field is aligned, and the kernel
        // too accesses it as a whole.
        unsafe { AtomicU64::from_ptr(&raw mut (*page).$field) }
    }};
}

impl Ring {
    /// Maps an event's rings. With no AUX area, the tracer never starts, but the records still come.
    pub fn map(event: PerfEvent, area: Option<AuxConfig>) -> Result<Self, OpenFailure> {
        let errno = |error: io::Error| error.raw_os_error().map_or(Errno::ENOMEM, Errno::from_raw);
        let aux_offset = page_size() + RECORDS_SIZE;
        let records = MmapOptions::new().len(aux_offset as usize).map_raw(&event.file);
        let records = records.map_err(errno).map_err(OpenFailure::MapRecords)?;
        let mut aux = None;
        let mut drained = None;
        if let Some(AuxConfig { size, is_drained }) = area {
            let mapped_size = if is_drained { size.max(FEWEST_DRAINED_PAGES * page_size()) } else { size };
            control!(records, aux_offset).store(aux_offset, Ordering::Relaxed);
            control!(records, aux_size).store(mapped_size, Ordering::Relaxed);
            let mut options = MmapOptions::new();
            options.offset(aux_offset).len(mapped_size as usize);
            // A read-only AUX area is how one asks for new trace to overwrite old.
            let mapping =
                if is_drained { options.map_raw(&event.file) } else { options.map_raw_read_only(&event.file) };
            aux = Some(mapping.map_err(errno).map_err(OpenFailure::MapAux)?);
            drained = is_drained.then(|| TailBuffer::new(size));
        }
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

    /// Returns the positions in the stream of trace that the AUX area still holds.
    pub fn aux_window(&self) -> Range<u64> {
        if let Some(drained) = &self.drained {
            return drained.window();
        }
        let head = widen(self.aux_position, control!(self.records, aux_head).load(Ordering::Acquire));
        head.saturating_sub(self.aux.as_ref().map_or(0, |aux| aux.len() as u64))..head
    }

    /// Returns the trace at these positions. The event must be disabled, or the sink may be writing there.
    pub fn read_aux(&self, positions: Range<u64>) -> Vec<u8> {
        match (&self.drained, &self.aux) {
            (Some(drained), _) => drained.read(positions),
            (None, Some(aux)) => copy_from_ring(aux, 0, positions),
            (None, None) => Vec::new(),
        }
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
