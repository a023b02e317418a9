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
use etmdb_decode::{Chunk, Framing, Loss, Protocol, TraceId, Tracer, split_chunk};
use etmdb_image::AddressSpace;

use super::clock::Reading;
use crate::Cpus;
use crate::board::perf;
use crate::board::trace::error::Limitation;
use crate::board::trace::event::{Area, Event, Failure, Ring, enable_on_cpus, now, smallest_buffer};
use crate::board::trace::openings::opens_with_async;
use crate::board::trace::records::{
    Record, legacy_id, {self},
};
use crate::board::trace::request::Request;
use crate::board::trace::trial::{on_cpu, own_thread};

pub struct Etr {
    /// The first starts first and stops last.
    rings: BTreeMap<u32, Ring>,
    protocols: BTreeMap<u32, Protocol>,
    ids: BTreeMap<u32, TraceId>,
}

/// What the ETR held when it was stopped.
pub struct Run {
    /// There is one for each CPU whose tracer started.
    pub streams: Vec<Stream>,
    /// What each stream lacks at its start. If it lacks anything else, it is left empty.
    pub loss: Option<Loss>,
    pub start_failed: bool,
}

/// The trace of all that ran on one CPU.
pub struct Stream {
    pub cpu: u32,
    pub tracer: Tracer,
    bytes: Vec<u8>,
}

impl Run {
    pub fn length(&self) -> u64 {
        self.streams.iter().map(|stream| stream.bytes.len() as u64).sum()
    }
}

impl Stream {
    /// Returns whether the tracer wrote nothing, not even the A-sync with which it starts.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn excerpt(&self, is_kept: &dyn Fn(ThreadId) -> bool) -> Excerpt {
        match self.tracer.protocol {
            Protocol::Etm4(config) => Excerpt::of(&self.bytes, config, is_kept),
            Protocol::Etm3(_) => Excerpt::default(),
        }
    }
}

impl Etr {
    pub fn open(cpus: &Cpus, request: &Request) -> Result<Self, Failure> {
        let mut rings = BTreeMap::new();
        for cpu in cpus.iter() {
            let size = if rings.is_empty() { request.size } else { smallest_buffer() };
            let event = Event::on_cpu(request.ring_config(cpu), cpu)?;
            rings.insert(cpu, Ring::map(event, Some(Area { size, is_drained: false }))?);
        }
        Ok(Self { rings, protocols: request.tracers(&request.team_config().words), ids: BTreeMap::new() })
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
    pub fn take(&mut self) -> Run {
        let (mut deliveries, mut failed, mut is_complete) = (Vec::new(), Cpus::default(), true);
        for (cpu, _, record) in records::take_all(&mut self.rings) {
            match record {
                Record::HardwareId { id, .. } => {
                    self.ids.insert(cpu, id);
                }
                record if record.is_failed_start() => failed.0.extend([cpu]),
                Record::Aux { positions, flags, .. } => {
                    is_complete &= flags & (perf::PERF_AUX_FLAG_TRUNCATED | perf::PERF_AUX_FLAG_PARTIAL) == 0;
                    deliveries.push((cpu, positions));
                }
                Record::Lost => is_complete = false,
                _ => {}
            }
        }
        let started = self.rings.keys().copied().filter(|&cpu| !failed.contains(cpu));
        let mut streams: Vec<_> =
            started.filter_map(|cpu| Some(Stream { cpu, tracer: self.tracer(cpu)?, bytes: Vec::new() })).collect();
        let loss = match &deliveries[..] {
            [(cpu, positions)] if is_complete => {
                let ring = &self.rings[cpu];
                let kept = positions.start.max(ring.aux_window().start)..positions.end;
                let is_whole = separate(ring.read_aux(kept.clone()), &mut streams) && kept == *positions;
                (!is_whole).then_some(Loss::Wrapped)
            }
            _ => Some(Loss::Truncated),
        };
        Run { streams, loss, start_failed: !failed.is_empty() }
    }

    /// Traces a system call of our own for its timestamp. Fails if the trace lacks that, or does not name the caller.
    pub fn read_clock(&mut self) -> Result<(Tracer, Reading), Limitation> {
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
        Ok((tracer, Reading { stamp: *excerpt.times.ok_or(Limitation::ProbeLacksTimestamp)?.start(), during }))
    }

    fn tracer(&self, cpu: u32) -> Option<Tracer> {
        let legacy = || legacy_id(cpu).filter(|_| self.ids.is_empty());
        Some(Tracer { id: self.ids.get(&cpu).copied().or_else(legacy)?, protocol: *self.protocols.get(&cpu)? })
    }
}

/// Shares the frames out among the streams. Returns whether they still have their start.
fn separate(frames: Vec<u8>, streams: &mut [Stream]) -> bool {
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
