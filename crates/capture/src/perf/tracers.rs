//! Each CPU's tracer, from AUXTRACE_INFO and from the records that give trace IDs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use etmdb_decode::{Protocol, TraceId, Tracer, etm3, etm4};

use super::error::PerfError;
use super::records::Records;
use crate::perf_event::{HardwareId, KernelRecord, abi, words};

/// The settings and trace IDs of one CPU's tracer.
struct CpuTracer {
    protocol: Protocol,
    /// The ID that perf expected, which depends on the CPU alone.
    legacy_id: TraceId,
    /// The sink and the ID that the kernel reported. Sinks number their sources independently.
    reported: Option<(u32, TraceId)>,
}

/// The tracers that write to a sink, with their CPUs where those are known.
type SinkSources = (Arc<[Tracer]>, BTreeMap<TraceId, u32>);

/// The tracers of a perf.data, by CPU and by sink.
pub struct Tracers {
    pub pmu: u32,
    cpus: BTreeMap<u32, CpuTracer>,
    /// The sources of each sink. Sink 0 is any that was not named.
    sinks: BTreeMap<u32, SinkSources>,
}

impl Tracers {
    pub fn parse(records: &Records<'_>, notes: &mut Vec<String>) -> Result<Self, PerfError> {
        let mut info = records.auxtrace_info.as_deref().ok_or(PerfError::NoTrace)?;
        let [kind] = words(&mut info).map_err(|cause| PerfError::DamagedTracers(Some(cause)))?;
        if kind as u32 != abi::PERF_AUXTRACE_CS_ETM {
            return Err(PerfError::OtherTrace { kind: kind as u32 });
        }
        let [version, pmu_and_count, _snapshot] = words(&mut info).map_err(|_| PerfError::DamagedTracers(None))?;
        if version > 2 {
            return Err(PerfError::NewerHeader(version));
        }
        let mut tracers = Self { pmu: (pmu_and_count >> 32) as u32, cpus: BTreeMap::new(), sinks: BTreeMap::new() };
        let mut skipped = BTreeSet::new();
        for _ in 0..pmu_and_count as u32 {
            match read_cpu(&mut info, version).ok_or(PerfError::DamagedTracers(None))? {
                (number, Ok(cpu)) => {
                    tracers.cpus.insert(number, cpu);
                }
                (_, Err(what)) => {
                    skipped.insert(what);
                }
            }
        }
        notes.extend(skipped.iter().map(|what| format!("Some CPUs are skipped: {what} cannot be decoded.")));
        tracers.assign_ids(records)?;
        let used: BTreeSet<_> = records.payloads.iter().filter_map(|payload| payload.cpu).collect();
        if let Some(cpu) = used.into_iter().find(|&cpu| tracers.has_bad_id(cpu)) {
            notes.push(format!(
                "Linux before 6.3 gives CPU {cpu} no trace ID of its own, so in a shared sink its trace is lost or mixed \
                 with another's. Record on CPUs 0 to 55, with taskset."
            ));
        }
        Ok(tracers)
    }

    fn assign_ids(&mut self, records: &Records<'_>) -> Result<(), PerfError> {
        let mut unplaced = BTreeSet::new();
        for (origin, record) in &records.timeline {
            let &KernelRecord::HardwareId(HardwareId { major_version, id, sink }) = record else { continue };
            if major_version != 0 {
                return Err(PerfError::NewerTraceIds(major_version));
            }
            let (sink, id) = (sink.unwrap_or(0), TraceId(id & 0x7f));
            match origin.cpu.map(|cpu| self.cpus.get_mut(&cpu)) {
                Some(Some(cpu)) => cpu.reported = Some((sink, id)),
                Some(None) => {}
                None => {
                    unplaced.insert(id);
                }
            }
        }
        let any_reported = self.cpus.values().any(|cpu| cpu.reported.is_some());
        let mut sinks: BTreeMap<u32, BTreeMap<TraceId, (Protocol, Option<u32>)>> = BTreeMap::new();
        for (&number, cpu) in &self.cpus {
            if let Some((sink, id)) = cpu.reported.or((!any_reported).then_some((0, cpu.legacy_id))) {
                sinks.entry(sink).or_default().entry(id).or_insert((cpu.protocol, Some(number)));
            }
        }
        for (id, config) in unplaced.into_iter().zip(self.common().into_iter().cycle()) {
            sinks.entry(0).or_default().entry(id).or_insert((config, None));
        }
        for (sink, sources) in sinks {
            let tracers = sources.iter().map(|(&id, &(config, _))| Tracer { id, protocol: config });
            let cpus = sources.iter().filter_map(|(&id, &(_, cpu))| Some((id, cpu?)));
            self.sinks.insert(sink, (tracers.collect(), cpus.collect()));
        }
        Ok(())
    }

    /// Whether a CPU goes by a legacy ID that is the one for padding, or that a lower CPU has too.
    fn has_bad_id(&self, number: u32) -> bool {
        let is_legacy = self.cpus.values().all(|cpu| cpu.reported.is_none());
        let id = self.cpus.get(&number).filter(|_| is_legacy).map(|cpu| cpu.legacy_id);
        id.is_some_and(|id| number > 55 && (id.0 == 0 || self.cpus.range(..number).any(|(_, cpu)| cpu.legacy_id == id)))
    }

    /// Returns settings that decode any CPU's trace, if the CPUs are alike.
    fn common(&self) -> Option<Protocol> {
        let first = self.cpus.values().next()?.protocol;
        let alike = |cpu: &CpuTracer| match (first, cpu.protocol) {
            (Protocol::Etm4(first), Protocol::Etm4(other)) => first == etm4::Config { trcidr1: first.trcidr1, ..other },
            (first, other) => first == other,
        };
        self.cpus.values().all(alike).then_some(first)
    }

    /// Returns the sink that a CPU writes to.
    pub fn sink(&self, cpu: Option<u32>) -> u32 {
        let reported = cpu.and_then(|cpu| self.cpus.get(&cpu)?.reported);
        reported.map(|(sink, _)| sink).or(self.sinks.keys().next().copied()).unwrap_or(0)
    }

    pub fn of_sink(&self, sink: u32) -> Arc<[Tracer]> {
        self.sinks.get(&sink).map(|(tracers, _)| tracers.clone()).unwrap_or_default()
    }

    pub fn cpu_of(&self, sink: u32, id: TraceId) -> Option<u32> {
        self.sinks.get(&sink)?.1.get(&id).copied()
    }

    /// Returns the source of an unframed chunk. It goes by its legacy ID, since every TRBE may report the same one.
    pub fn unframed(&self, cpu: Option<u32>) -> Option<Tracer> {
        let cpu = match cpu {
            Some(cpu) => self.cpus.get(&cpu)?,
            None => self.common().and(self.cpus.values().next())?,
        };
        Some(Tracer { id: cpu.legacy_id, protocol: cpu.protocol })
    }

    /// Whether every tracer puts thread IDs in its trace.
    pub fn name_threads(&self) -> bool {
        self.cpus.values().all(|cpu| matches!(cpu.protocol, Protocol::Etm4(config) if config.names_threads()))
    }
}

/// Reads a CPU's number, with its tracer or else what it produces that we cannot decode.
fn read_cpu(info: &mut &[u8], version: u64) -> Option<(u32, Result<CpuTracer, &'static str>)> {
    let [magic, number] = words(info).ok()?;
    let count = match (version, magic) {
        (0, abi::CS_ETMV3_MAGIC) => 4,
        (0, _) => 7,
        _ => words::<1>(info).ok()?[0],
    };
    let parameters = (0..count).map(|_| words(info).ok().map(|[word]| word as u32)).collect::<Option<Vec<_>>>()?;
    let (config, id) = match (magic, &parameters[..]) {
        (abi::CS_ETMV3_MAGIC, &[etmcr, id, etmccer, etmidr, ..]) => {
            (Protocol::Etm3(etm3::Config { etmcr, etmidr, etmccer, m_profile: false }), id)
        }
        (
            abi::CS_ETMV4_MAGIC | abi::CS_ETE_MAGIC,
            &[trcconfigr, id, trcidr0, trcidr1, trcidr2, trcidr8, _, ref rest @ ..],
        ) => {
            // simpleperf uses the ETE block for ETMv4 too, so the register decides.
            let trcdevarch = if magic == abi::CS_ETE_MAGIC { *rest.first()? } else { 0 };
            (Protocol::Etm4(etm4::Config { trcconfigr, trcidr0, trcidr1, trcidr2, trcidr8, trcdevarch }), id)
        }
        _ => return None,
    };
    let cpu = CpuTracer { protocol: config, legacy_id: TraceId(id as u8 & 0x7f), reported: None };
    Some((number as u32, config.unsupported().map_or(Ok(cpu), Err)))
}
