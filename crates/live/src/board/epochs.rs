//! What a board records for past values: the log of the kernel's work, and where each epoch ends.

use std::time::Instant;

use etmdb_capture::system_calls::flags::{MADV_DONTDUMP, MAP_ANONYMOUS, PROT_EXEC};
use etmdb_capture::system_calls::{is_error, number};
use etmdb_capture::{DontDumpMarks, Entry, Period};
use etmdb_decode::{Chunk, Loss};

use super::drain::DrainSchedule;
use super::observer::TraceeEvent;
use crate::code::Code;
use crate::kernel_log::KernelLog;
use crate::maps::page_size;
use crate::{EpochLength, Scope, TraceOptions};

/// About how many instructions a byte of trace stands for.
const INSTRUCTIONS_PER_BYTE: u64 = 4;
/// How many times shorter an epoch is while threads run in parallel. Each snapshot tells apart the orders of the threads
/// that the trace has left open, before those grow too many to follow.
const PARALLEL_DIVISOR: u64 = 64;
/// The most bytes of system calls that wait to be taken.
const CALL_BYTES: u64 = 8 << 20;

/// What past values cost the process, in words for the start of a recording.
pub const COST: &str = "For past values, each system call stops its thread twice, and the process pauses for snapshots. values=off spares it both.";

/// Returns the option that keeps a board from replaying, if there is one, in a sentence.
pub fn obstacle(options: &TraceOptions) -> Option<String> {
    let (option, reason) = if options.kernel {
        ("kernel=on", "the kernel's own state cannot be copied")
    } else if !options.filter.is_empty() {
        ("filter=", "the code outside it is not traced")
    } else if options.scope == Scope::Cpu {
        ("scope=cpu", "other processes would be traced through each pause")
    } else {
        return None;
    };
    Some(format!("With {option}, past values are known only near stops, since {reason}."))
}

/// The epoch under way.
struct Epoch {
    length: EpochLength,
    start: Instant,
    /// The bytes of its trace that have been collected.
    trace_bytes: u64,
    /// Whether it should end as soon as that can be afforded, since it has lost trace or memory.
    is_spoilt: bool,
}

/// The state of a recording with values.
pub struct Epochs {
    pub log: KernelLog,
    pub drains: DrainSchedule,
    current: Option<Epoch>,
}

impl Epochs {
    pub fn new(log: KernelLog) -> Self {
        Self { log, drains: DrainSchedule::default(), current: None }
    }

    /// Logs an event of a system call or a handler. The memory that a call keeps from cores is added to `marks`.
    pub fn note(&mut self, event: TraceeEvent, code: &mut Code, marks: &mut DontDumpMarks) {
        match event {
            TraceeEvent::CallEntered { thread, is_alone, entry } => {
                self.log.note_caller(thread, is_alone);
                self.log.enter(thread, &entry, &code.now());
            }
            TraceeEvent::CallReturned(thread, call) => {
                let [address, length, third, flags, descriptor, _] = call.arguments;
                let maps_code = call.number == number::MMAP && third & PROT_EXEC != 0 && flags & MAP_ANONYMOUS == 0;
                if maps_code
                    && !is_error(call.result)
                    && let Some(image) = code.open_descriptor(thread, descriptor as u32)
                {
                    self.log.note_image(image.bytes.clone());
                } else if call.number == number::MADVISE && third == MADV_DONTDUMP {
                    let end = address.saturating_add(length).checked_next_multiple_of(page_size());
                    marks.add(end.map(|end| address..end).filter(|range| !range.is_empty()));
                }
                self.log.leave(thread, &call, &code.now());
            }
            TraceeEvent::HandlerEntered { thread, signal, info, registers } => {
                self.log.deliver(thread, signal, info, registers)
            }
            _ => {}
        }
    }

    /// Notes that a snapshot has been taken.
    pub fn begin(&mut self, length: EpochLength) {
        self.log.take_wants_snapshot();
        self.current = Some(Epoch { length, start: Instant::now(), trace_bytes: 0, is_spoilt: false });
    }

    /// Counts the trace of a run, and returns it in a form in which a wrap is only a gap.
    pub fn admit(&mut self, traced: Vec<Entry>) -> Vec<Entry> {
        if let Some(epoch) = &mut self.current {
            for chunk in traced.iter().flat_map(Entry::chunks) {
                epoch.trace_bytes += chunk.bytes.len() as u64;
                epoch.is_spoilt |= chunk.loss == Some(Loss::Wrapped);
            }
        }
        let mut entries = Vec::new();
        for entry in traced {
            match entry {
                Entry::Trace(chunk) if chunk.loss == Some(Loss::Wrapped) => {
                    let period = Period { stream: 0, span: 0..1, shared_clock: true };
                    entries.push(Entry::Together(
                        vec![Chunk { bytes: Default::default(), ..chunk.clone() }],
                        vec![period],
                    ));
                    entries.push(Entry::Trace(Chunk { loss: None, ..chunk }));
                }
                Entry::Together(chunks, _) if chunks.is_empty() => {}
                other => entries.push(other),
            }
        }
        entries
    }

    /// Whether the log has grown so large that it must be taken.
    pub fn is_log_full(&self) -> bool {
        self.current.as_ref().is_some_and(|epoch| self.log.bytes() >= CALL_BYTES.min(epoch.length.bytes))
    }

    /// Whether a pause is to end the epoch. One that `is_final` comes just before the program ends.
    pub fn ends_here(&mut self, is_final: bool, is_parallel: bool) -> bool {
        let (is_log_full, wants_snapshot) = (self.is_log_full(), self.log.take_wants_snapshot());
        let Some(epoch) = &mut self.current else { return true };
        epoch.is_spoilt |= wants_snapshot;
        let EpochLength { instructions, duration, bytes } = epoch.length;
        let instructions = if is_parallel { instructions / PARALLEL_DIVISOR } else { instructions };
        let is_due = epoch.is_spoilt || epoch.trace_bytes * INSTRUCTIONS_PER_BYTE >= instructions;
        let is_large = is_log_full || epoch.trace_bytes + self.log.bytes() >= bytes;
        is_large || is_due && epoch.start.elapsed() >= duration || is_final && epoch.trace_bytes > 0
    }
}
