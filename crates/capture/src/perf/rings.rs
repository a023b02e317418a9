//! Pairs the kernel's AUX records with the bytes that perf copied, and works out when and by whom each chunk was made.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::ThreadId;
use etmdb_decode::{BARRIER, Chunk, CodeMap, Framing, Loss, Tracer};
use etmdb_image::AddressSpace;

use super::error::PerfError;
use super::file::PerfFile;
use super::records::{Payload, RecordIndex, Records};
use super::tracers::Tracers;
use crate::limits;
use crate::perf_event::abi::{self, Flag};
use crate::perf_event::{KernelRecord, SampleId};
use crate::period::Period;

const FRAME: u64 = BARRIER.len() as u64;

/// One of perf's AUX buffers. It has a ring for each CPU, or with `--per-thread` for each thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Ring {
    Cpu(u32),
    Thread(ThreadId),
}

/// What a CPU or a thread has traced that no chunk has delivered yet.
#[derive(Default)]
struct PendingTrace {
    since: RecordIndex,
    threads: BTreeSet<ThreadId>,
    /// Whether a record said that tracing began then. Otherwise it may just have gone on after the last chunk.
    announced: bool,
}

/// Follows the timeline, and makes a chunk of each delivery of trace.
pub struct ChunkBuilder<'a> {
    tracers: &'a Tracers,
    is_timed: bool,
    is_cut: bool,
    per_cpu: bool,
    /// Whether every thread that runs on a CPU shows in the records.
    sees_switches: bool,
    /// Each ring's payloads, sorted by offset, each with whether an AUX record has claimed a part of it.
    payloads: BTreeMap<Ring, Vec<(&'a Payload, bool)>>,
    pending: HashMap<Ring, PendingTrace>,
    /// The chunk that stands for the loss, for each ring that has stopped delivering.
    stalled: HashMap<Ring, usize>,
    /// The chunks so far. Their code is still to be filled in.
    chunks: Vec<(Chunk, Period)>,
    no_code: Arc<dyn CodeMap>,
    claimed_bytes: u64,
    absent_bytes: u64,
    unknown_cpus: bool,
}

impl<'a> ChunkBuilder<'a> {
    pub fn chunks(
        file: &PerfFile,
        records: &'a Records<'_>,
        tracers: &'a Tracers,
        notes: &mut Vec<String>,
    ) -> Result<Vec<(Chunk, Period)>, PerfError> {
        let cpus = records.timeline.iter().map(|(origin, _)| origin.cpu).chain(records.payloads.iter().map(|p| p.cpu));
        limits::CPUS.check("it", cpus.flatten().collect::<HashSet<_>>().len())?;
        let held = records.payloads.iter().map(|payload| payload.bytes.len() as u64).sum();
        let mut payloads: BTreeMap<Ring, Vec<_>> = BTreeMap::new();
        for payload in &records.payloads {
            let ring = payload.cpu.map_or(Ring::Thread(payload.thread.unwrap_or(ThreadId(0))), Ring::Cpu);
            payloads.entry(ring).or_default().push((payload, false));
        }
        for list in payloads.values_mut() {
            list.sort_by_key(|(payload, _)| payload.offset);
        }
        let has_switch_records = file.attrs.iter().any(|event| event.has(Flag::ContextSwitch));
        let mut rings = Self {
            tracers,
            is_timed: records.is_timed,
            is_cut: file.is_cut,
            per_cpu: records.payloads.iter().any(|payload| payload.cpu.is_some()),
            // An event that follows tasks starts anew for each.
            sees_switches: has_switch_records || records.payloads.iter().any(|payload| payload.thread.is_some()),
            payloads,
            pending: HashMap::new(),
            stalled: HashMap::new(),
            chunks: Vec::new(),
            no_code: Arc::new(AddressSpace::new([])),
            claimed_bytes: 0,
            absent_bytes: 0,
            unknown_cpus: false,
        };
        for (now, (origin, record)) in records.timeline.iter().enumerate() {
            rings.follow(now, origin, record);
            limits::check_repeats(rings.claimed_bytes, held)?;
        }
        rings.add_unclaimed();

        let is_snapshot = |record: &KernelRecord<'_>| match record {
            KernelRecord::Aux { flags, .. } => flags & abi::PERF_AUX_FLAG_OVERWRITE != 0,
            _ => false,
        };
        match (rings.absent_bytes, records.timeline.iter().any(|(_, record)| is_snapshot(record))) {
            (0, _) => {}
            (_, true) if !records.payloads.is_empty() => {}
            (_, true) => notes.push("No snapshot was taken. Send perf SIGUSR2, or record with --snapshot=e.".into()),
            (bytes, false) => notes.push(format!("The kernel delivered {bytes} bytes of trace that the file lacks.")),
        }
        if rings.unknown_cpus {
            notes.push("Some trace is from a CPU whose tracer is not known. Record with --sample-cpu.".into());
        }
        if rings.chunks.is_empty() {
            rings.push(rings.empty_chunk(Ring::Cpu(0), None), Ring::Cpu(0), None, 0..0);
        }
        if file.is_cut
            && let Some((last, period)) = rings.chunks.last()
        {
            let rest = Chunk { bytes: Bytes::new(), loss: Some(Loss::FileCut), thread: None, ..last.clone() };
            rings.chunks.push((rest, Period { span: records.timeline.len()..RecordIndex::MAX, ..period.clone() }));
        }
        Ok(rings.chunks)
    }

    fn follow(&mut self, now: RecordIndex, origin: &SampleId, record: &KernelRecord<'_>) {
        let thread = origin.task.map(|task| task.tid);
        let ring = if self.per_cpu { origin.cpu.map(Ring::Cpu) } else { thread.map(Ring::Thread) };
        match (record, ring) {
            (KernelRecord::ItraceStart(task), Some(ring)) => {
                let pending = self.pending.entry(ring).or_default();
                if !pending.announced {
                    *pending = PendingTrace { since: now, threads: BTreeSet::new(), announced: true };
                }
                pending.threads.insert(task.tid);
            }
            (KernelRecord::Switch { is_out: false, .. }, Some(ring)) => {
                self.pending.entry(ring).or_default().threads.extend(thread)
            }
            (KernelRecord::Aux { range, flags, .. }, Some(ring)) => {
                self.deliver(now, ring, origin, range.clone(), *flags)
            }
            (KernelRecord::Lost, ring) => {
                let ring = ring.unwrap_or(Ring::Cpu(u32::MAX));
                let since = self.pending.get(&ring).map_or(0, |pending| pending.since);
                let lost = Chunk { loss: Some(Loss::RecordsLost), ..self.empty_chunk(ring, origin.cpu) };
                self.push(lost, ring, origin.cpu, since..now);
            }
            _ => {}
        }
    }

    /// Returns a chunk with no bytes.
    fn empty_chunk(&self, ring: Ring, cpu: Option<u32>) -> Chunk {
        Chunk {
            bytes: Bytes::new(),
            framing: Framing::Frames,
            tracers: self.tracers.of_sink(self.tracers.sink(cpu)),
            code: self.no_code.clone(),
            thread: if let Ring::Thread(thread @ ThreadId(1..)) = ring { Some(thread) } else { None },
            loss: None,
        }
    }

    fn push(&mut self, chunk: Chunk, ring: Ring, cpu: Option<u32>, span: Range<RecordIndex>) {
        let stream = match ring {
            Ring::Thread(thread) => thread.0,
            Ring::Cpu(_) if self.is_timed && chunk.framing == Framing::Frames => self.tracers.sink(cpu),
            Ring::Cpu(cpu) => cpu,
        };
        self.chunks.push((chunk, Period { stream, span, shared_clock: self.is_timed }));
    }

    /// Adds the chunks for one AUX record, and one for any loss after them.
    fn deliver(&mut self, now: RecordIndex, ring: Ring, origin: &SampleId, range: Range<u64>, flags: u32) {
        let (cpu, is_raw) = (origin.cpu, flags & abi::PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW != 0);
        let stops_short =
            flags & (abi::PERF_AUX_FLAG_TRUNCATED | abi::PERF_AUX_FLAG_PARTIAL | abi::PERF_AUX_FLAG_COLLISION) != 0;
        // On a shared sink, the trace waits for the last CPU to leave.
        if range.is_empty() && !stops_short && !is_raw {
            return;
        }
        let mut chunk = self.empty_chunk(ring, cpu);
        let (bytes, lacks_head, mut lacks_tail) = self.claim(ring, range.clone(), if is_raw { 1 } else { FRAME });
        if !is_raw {
            chunk.bytes = bytes;
        } else if let Some(tracer) = self.tracers.unframed(cpu) {
            chunk.bytes = bytes;
            chunk.framing = Framing::Raw(tracer.id);
            chunk.tracers = [tracer].into();
        } else if !bytes.is_empty() {
            self.unknown_cpus = true;
            lacks_tail = true;
        }
        // A framed sink that overflows keeps its newest trace, and old kernels do not mark the place.
        let overflowed = !is_raw && flags & abi::PERF_AUX_FLAG_TRUNCATED != 0 && !range.is_empty();
        if lacks_head || overflowed || !is_raw && chunk.bytes.starts_with(&BARRIER) {
            chunk.loss = Some(Loss::Wrapped);
        }

        let shares = self.take_pending(now, ring, origin, &chunk);
        let since = shares.iter().map(|(_, pending)| pending.since).min().unwrap_or(0);
        if let Some(index) = self.stalled.remove(&ring) {
            let span = &mut self.chunks[index].1.span;
            span.end = since.max(span.start);
        }
        let loss = if lacks_tail && self.is_cut { Loss::FileCut } else { Loss::Truncated };
        let after = Chunk { bytes: Bytes::new(), loss: Some(loss), ..chunk.clone() };
        let after_start = if chunk.bytes.is_empty() { since } else { now };
        if !chunk.bytes.is_empty() || chunk.loss.is_some() {
            for part in self.attribute(chunk, ring, &shares) {
                self.push(part, ring, cpu, since..now);
            }
        }
        if stops_short || lacks_tail {
            self.stalled.insert(ring, self.chunks.len());
            self.push(after, ring, cpu, after_start..RecordIndex::MAX);
        }
    }

    /// Returns the bytes of a range that the file has, and whether any are missing before them and after them.
    fn claim(&mut self, ring: Ring, range: Range<u64>, unit: u64) -> (Bytes, bool, bool) {
        if range.is_empty() {
            return (Bytes::new(), false, false);
        }
        let payloads = self.payloads.get_mut(&ring).map_or(&mut [][..], Vec::as_mut_slice);
        // Padding makes a payload seem to overlap the next one, so the later one wins.
        let next = payloads.partition_point(|(payload, _)| payload.offset < range.end);
        let end_of = |payload: &Payload| payload.offset.saturating_add(payload.bytes.len() as u64);
        let has_later = next < payloads.len();
        let Some((payload, claimed)) = payloads[..next].last_mut().filter(|(payload, _)| end_of(payload) > range.start)
        else {
            self.absent_bytes = self.absent_bytes.saturating_add(range.end - range.start);
            return (Bytes::new(), has_later, !has_later);
        };
        *claimed = true;
        let end = range.end.min(end_of(payload));
        let skipped = payload.offset.saturating_sub(range.start).checked_next_multiple_of(unit).unwrap_or(u64::MAX);
        let start = range.start.saturating_add(skipped).min(end);
        self.absent_bytes = self.absent_bytes.saturating_add((range.end - range.start) - (end - start));
        let bytes = payload.bytes.slice((start - payload.offset) as usize..(end - payload.offset) as usize);
        self.claimed_bytes += end - start;
        (bytes, start > range.start, end < range.end)
    }

    /// Takes what was pending for each of the chunk's sources. The result has at least one item.
    fn take_pending(
        &mut self,
        now: RecordIndex,
        ring: Ring,
        origin: &SampleId,
        chunk: &Chunk,
    ) -> Vec<(Option<Tracer>, PendingTrace)> {
        let present = etmdb_decode::sources_in(chunk);
        let sink = self.tracers.sink(origin.cpu);
        let ring_of = |tracer: &Tracer| match self.per_cpu && chunk.framing == Framing::Frames {
            true => self.tracers.cpu_of(sink, tracer.id).map_or(ring, Ring::Cpu),
            false => ring,
        };
        let sources = chunk.tracers.iter().filter(|tracer| present.contains_key(&tracer.id));
        let mut sources: Vec<_> = sources.map(|tracer| (Some(*tracer), ring_of(tracer))).collect();
        if sources.is_empty() {
            sources.push((None, ring));
        }
        let shares = sources.iter().map(|(tracer, ring)| (*tracer, self.pending.remove(ring).unwrap_or_default()));
        let mut shares: Vec<_> = shares.collect();
        for ((_, source_ring), (_, pending)) in sources.iter().zip(&mut shares) {
            let leaver = if *source_ring == ring { origin.task.map(|task| task.tid) } else { None };
            pending.threads.extend(leaver);
            let next = PendingTrace { since: now, threads: leaver.into_iter().collect(), announced: false };
            self.pending.insert(*source_ring, next);
        }
        shares
    }

    /// Names the thread where the records show that only one can have run. Context IDs still come first.
    fn attribute(&self, chunk: Chunk, ring: Ring, shares: &[(Option<Tracer>, PendingTrace)]) -> Vec<Chunk> {
        let sole = |pending: &PendingTrace| {
            let mut threads = pending.threads.iter().copied().filter(|thread| thread.0 != 0);
            match (threads.next(), threads.next()) {
                (Some(thread), None) if self.sees_switches => Some(thread),
                _ => None,
            }
        };
        match (ring, shares) {
            (Ring::Thread(_), [_]) => vec![chunk],
            // A thread's slice is on one CPU, so the sink has delivered other threads' trace too.
            (Ring::Thread(_), _) => vec![Chunk { thread: None, ..chunk }],
            // What was lost may be from another CPU.
            (Ring::Cpu(_), _) if self.tracers.name_threads() && (shares.len() > 1 || chunk.loss.is_some()) => {
                vec![chunk]
            }
            (Ring::Cpu(_), _) => {
                let loss = chunk.loss.map(|_| Chunk { bytes: Bytes::new(), ..chunk.clone() });
                let parts = shares.iter().map(|(tracer, pending)| Chunk {
                    tracers: tracer.map_or(chunk.tracers.clone(), |tracer| [tracer].into()),
                    thread: sole(pending),
                    loss: None,
                    ..chunk.clone()
                });
                loss.into_iter().chain(parts).collect()
            }
        }
    }

    /// Adds the payloads that no AUX record describes, as in files from old kernels.
    ///
    /// They are framed, and their time is unknown.
    fn add_unclaimed(&mut self) {
        for (ring, payloads) in std::mem::take(&mut self.payloads) {
            // Beside chunks whose place is known, these have been counted as lost.
            if payloads.iter().any(|(_, claimed)| *claimed) {
                continue;
            }
            let mut expected = 0;
            for (payload, _) in payloads {
                let wrapped = payload.offset > expected || payload.bytes.starts_with(&BARRIER);
                expected = payload.offset.saturating_add(payload.bytes.len() as u64);
                let (bytes, loss) = (payload.bytes.clone(), wrapped.then_some(Loss::Wrapped));
                self.push(
                    Chunk { bytes, loss, ..self.empty_chunk(ring, payload.cpu) },
                    ring,
                    payload.cpu,
                    0..RecordIndex::MAX,
                );
            }
        }
    }
}
