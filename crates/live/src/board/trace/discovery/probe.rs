//! Traces a moment of etmdb itself, to learn what sysfs does not say.

use std::collections::BTreeMap;
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, Framing, Tracer, first_contexts};
use etmdb_image::AddressSpace;
use nix::errno::Errno;
use nix::unistd::gettid;

use super::pmu::Pmu;
use crate::Cpus;
use crate::board::trace::affinity::set_affinity;
use crate::board::trace::event::{AuxConfig, ConfigWords, EventConfig, OpenFailure, PerfEvent, Ring, smallest_buffer};
use crate::board::trace::records;
use crate::board::trace::records::{Record, legacy_id};

/// Runs probes on a thread of their own, which can move freely. Besides, an ETR's buffer goes with the thread that
/// asked for it and is freed late, so the real events would inherit the small one of these.
pub fn on_own_thread<T: Send>(probes: impl FnOnce() -> T + Send) -> T {
    let result = std::thread::scope(|scope| scope.spawn(probes).join());
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs a probe on one CPU. Returns `None` if a cpuset keeps us off it.
pub fn on_cpu<T: Send>(cpu: u32, probe: impl FnOnce() -> T + Send) -> Option<T> {
    on_own_thread(|| {
        set_affinity(ThreadId(0), &Cpus([cpu].into())).ok()?;
        Some(probe())
    })
}

/// Returns the records of a probe from a CPU to a sink or its default one, or `None` if the kernel refuses that path.
pub fn records(pmu: &Pmu, sink: Option<&str>, cpu: u32) -> Result<Option<Vec<Record>>, OpenFailure> {
    let ring = run(pmu, ConfigWords::default(), sink, cpu)?;
    Ok(ring.map(|mut ring| records::take(&mut ring).into_iter().map(|(_, record)| record).collect()))
}

/// Returns whether this is a kernel whose context IDs may not be thread IDs, and no probe shows that they are.
/// `sinks` has the sink of each CPU.
pub fn finds_false_context_ids(pmu: &Pmu, sinks: &BTreeMap<u32, String>) -> bool {
    let is_shown = || sinks.iter().any(|(&cpu, sink)| traced_thread(pmu, sink, cpu) == Some(own_thread()));
    pmu.has_one_context_id() && !on_own_thread(is_shown)
}

/// Returns the ID of the calling thread.
pub fn own_thread() -> ThreadId {
    ThreadId(gettid().as_raw() as u32)
}

/// Returns the thread that the trace of a probe names.
fn traced_thread(pmu: &Pmu, sink: &str, cpu: u32) -> Option<ThreadId> {
    let mut words = ConfigWords::default();
    pmu.enable_thread_ids(&mut words, &Cpus([cpu].into())).ok()?;
    let mut ring = run(pmu, words, Some(sink), cpu).ok()??;
    let mut id = legacy_id(cpu);
    for (_, record) in records::take(&mut ring) {
        match record {
            Record::HardwareId { id: given, .. } => id = Some(given),
            Record::Aux { positions, flags, .. } => {
                let tracer = Tracer { id: id?, protocol: pmu.configure(*pmu.tracers.get(&cpu)?, &words) };
                let chunk = Chunk {
                    bytes: ring.read_aux(positions).into(),
                    framing: if records::is_raw(flags) { Framing::Raw(tracer.id) } else { Framing::Frames },
                    tracers: Arc::new([tracer]),
                    code: Arc::new(AddressSpace::new([])),
                    thread: None,
                    loss: None,
                };
                return first_contexts(&chunk).last()?.thread;
            }
            _ => {}
        }
    }
    None
}

/// Returns the ring of an event that has been on for a moment, or `None` if the kernel refuses the path.
fn run(pmu: &Pmu, mut words: ConfigWords, sink: Option<&str>, cpu: u32) -> Result<Option<Ring>, OpenFailure> {
    if let Some(name) = sink
        && pmu.select_sink(&mut words, name).is_err()
    {
        return Ok(None);
    }
    let config = EventConfig { type_number: pmu.type_number, words, kernel: false };
    let may_be_used = |name: &&String| sink.is_none_or(|sink| sink == *name);
    let is_drained = pmu.sinks.keys().filter(may_be_used).any(|name| pmu.needs_draining(name));
    let area = AuxConfig { size: smallest_buffer(), is_drained };
    let ring = match Ring::map(PerfEvent::open(config, ThreadId(0), Some(cpu))?, Some(area)) {
        Err(OpenFailure::MapAux(Errno::ENOMEM)) => return Ok(None),
        result => result?,
    };
    // A cpuset may keep us off the CPU. Then there are no records, but the path is known.
    if set_affinity(ThreadId(0), &Cpus([cpu].into())).is_ok() {
        let _ = ring.event.enable().and_then(|()| ring.event.disable());
    }
    Ok(Some(ring))
}
