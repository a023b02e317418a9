//! The events of all the CPUs that share one ETR.
//!
//! The driver sizes its buffer by the first ring to be mapped, and copies it to the ring of the last CPU to stop. We
//! make that the same CPU, so the others need no room.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_decode::etm4::Excerpt;
use etmdb_decode::{Chunk, Framing, Loss, Protocol, Tracer, split_chunk};
use etmdb_image::AddressSpace;

use super::clock::ClockReading;
use crate::Cpus;
use crate::board::perf;
use crate::board::trace::discovery::probe::{on_cpu, own_thread};
use crate::board::trace::error::Limitation;
use crate::board::trace::event::{AuxConfig, OpenFailure, PerfEvent, Ring, enable_on_cpus, now, smallest_buffer};
use crate::board::trace::plan::TracePlan;
use crate::board::trace::records;
use crate::board::trace::records::Record;
use crate::board::trace::tracker::{Tracers, opens_with_async};

/// The events of the CPUs that share one ETR.
pub struct Etr {
    /// Each CPU's ring. The first starts first and stops last.
    rings: BTreeMap<u32, Ring>,
    tracers: Tracers,
}

/// What the ETR held when it was stopped.
pub struct EtrContents {
    /// The trace of each CPU whose tracer started.
    pub streams: Vec<CpuStream>,
    /// What each stream lacks at its start. If it lacks anything else, it is left empty.
    pub loss: Option<Loss>,
    pub start_failed: bool,
}

/// The trace of all that ran on one CPU.
pub struct CpuStream {
    pub cpu: u32,
    pub tracer: Tracer,
    bytes: Vec<u8>,
}

impl EtrContents {
    pub fn length(&self) -> u64 {
        self.streams.iter().map(|stream| stream.bytes.len() as u64).sum()
    }
}

impl CpuStream {
    /// Returns whether the tracer wrote nothing, not even the A-sync with which it starts.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Returns the trace of the threads that `is_kept` accepts.
    pub fn excerpt(&self, is_kept: &dyn Fn(ThreadId) -> bool) -> Excerpt {
        match self.tracer.protocol {
            Protocol::Etm4(config) => Excerpt::of(&self.bytes, config, is_kept),
            Protocol::Etm3(_) => Excerpt::default(),
        }
    }
}

impl Etr {
    pub fn open(cpus: &Cpus, request: &TracePlan) -> Result<Self, OpenFailure> {
        let mut rings = BTreeMap::new();
        for cpu in cpus.iter() {
            let size = if rings.is_empty() { request.size } else { smallest_buffer() };
            let event = PerfEvent::on_cpu(request.ring_config(cpu), cpu)?;
            rings.insert(cpu, Ring::map(event, Some(AuxConfig { size, is_drained: false }))?);
        }
        Ok(Self { rings, tracers: Tracers::new(request.tracers(&request.threads_config().words)) })
    }

    pub fn start(&self) -> io::Result<()> {
        enable_on_cpus(&self.rings)
    }

    pub fn stop(&self) {
        for ring in self.rings.values().rev() {
            // After a failure nothing is delivered, which `take` reports.
            let _ = ring.event.disable();
        }
    }

    /// Returns the trace between the last start and stop.
    pub fn take(&mut self) -> EtrContents {
        let mut deliveries = Vec::new();
        let mut failed = Cpus::default();
        let mut is_complete = true;
        for (cpu, _, record) in records::take_all(&mut self.rings) {
            match record {
                Record::HardwareId { id, .. } => self.tracers.set_id(cpu, id),
                record if record.is_failed_start() => {
                    failed.0.insert(cpu);
                }
                Record::Aux { positions, flags, .. } => {
                    is_complete &= flags & (perf::PERF_AUX_FLAG_TRUNCATED | perf::PERF_AUX_FLAG_PARTIAL) == 0;
                    deliveries.push((cpu, positions));
                }
                Record::Lost => is_complete = false,
                _ => {}
            }
        }
        let started = self.rings.keys().copied().filter(|&cpu| !failed.contains(cpu));
        let mut streams: Vec<_> = started
            .filter_map(|cpu| Some(CpuStream { cpu, tracer: self.tracers.get(cpu, false)?, bytes: Vec::new() }))
            .collect();
        let loss = match &deliveries[..] {
            [(cpu, positions)] if is_complete => {
                let ring = &self.rings[cpu];
                let kept = positions.start.max(ring.aux_window().start)..positions.end;
                let is_whole = separate(ring.read_aux(kept.clone()), &mut streams) && kept == *positions;
                (!is_whole).then_some(Loss::Wrapped)
            }
            _ => Some(Loss::Truncated),
        };
        EtrContents { streams, loss, start_failed: !failed.is_empty() }
    }

    /// Traces a system call of our own for its timestamp. Fails if the trace lacks that, or does not name the caller.
    pub fn read_clock(&mut self) -> Result<(Tracer, ClockReading), Limitation> {
        let call = |ring: &Ring| {
            let start = now();
            ring.event.enable().and_then(|()| ring.event.disable()).ok()?;
            Some((own_thread(), start..now()))
        };
        let called = self.rings.iter().find_map(|(&cpu, ring)| on_cpu(cpu, || call(ring)));
        let run = self.take();
        let (caller, during) = called.flatten().ok_or(Limitation::CpusOffLimits)?;
        let mut excerpts = run.streams.iter().map(|stream| (stream.tracer, stream.excerpt(&|thread| thread == caller)));
        let found = excerpts.find(|(_, excerpt)| excerpt.has_thread);
        let (tracer, excerpt) = found.ok_or(Limitation::ProbeLacksThread)?;
        Ok((tracer, ClockReading { stamp: *excerpt.times.ok_or(Limitation::ProbeLacksTimestamp)?.start(), during }))
    }
}

/// Shares the frames out among the streams. Returns whether they still have their start.
fn separate(frames: Vec<u8>, streams: &mut [CpuStream]) -> bool {
    let chunk = Chunk {
        bytes: frames.into(),
        framing: Framing::Frames,
        tracers: Arc::new([]),
        code: Arc::new(AddressSpace::new([])),
        thread: None,
        loss: None,
    };
    let mut is_whole = true;
    for stream in streams {
        let _ = split_chunk(&chunk, stream.tracer.id, |bytes, has_barrier| {
            stream.bytes.extend_from_slice(bytes);
            if has_barrier {
                stream.bytes.clear();
                is_whole = false;
            }
            ControlFlow::Continue(())
        });
        is_whole &= opens_with_async(&stream.bytes, Framing::Raw(stream.tracer.id), stream.tracer);
    }
    is_whole
}
