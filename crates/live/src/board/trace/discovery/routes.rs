//! Finds out by trying which sink each CPU's trace goes to. The kernel drops a CPU that has none without a word.

use std::collections::BTreeMap;
use std::time::Duration;

use super::pmu::Pmu;
use super::probe;
use super::sink_kind::SinkKind;
use crate::Cpus;
use crate::board::trace::error::TraceError;
use crate::board::trace::event::{Privilege, explain, smallest_buffer};
use crate::board::trace::records::{Record, legacy_id};

/// The number of trace IDs that CoreSight has.
const TRACE_IDS: usize = 0x6f;
/// The time in which the kernel is taken to free the trace ID of a probe. It does so in the background.
const RELEASE_TIME: Duration = Duration::from_millis(3);

/// A probe from a CPU to a sink, as [`probe::records`] makes.
type Probe<'a> = &'a dyn Fn(Option<&str>, u32) -> Result<Option<Vec<Record>>, TraceError>;

/// How the kernel gives out trace IDs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TraceIds {
    /// Each CPU's is its [`legacy_id`], as in Linux 6.1.
    Fixed,
    /// All CPUs draw on one pool, as in Linux 6.8.
    OnePool,
    /// Each sink has a pool, as in Linux 6.12.
    #[default]
    PoolPerSink,
}

/// The sink of each CPU that has one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routes {
    pub sinks: BTreeMap<u32, String>,
    /// The CPUs whose tracer would not start.
    pub busy: Cpus,
    /// The CPUs that reach a sink, but whose trace could not be told from others' there.
    pub without_id: Cpus,
    /// The CPUs that the kernel refused, though sysfs shows a path.
    pub refused: Cpus,
    pub trace_ids: TraceIds,
    /// Whether etmdb chose the sinks, because this kernel does not.
    pub is_own_choice: bool,
}

impl Routes {
    /// Finds the routes to the named sink, or to the best one of each CPU.
    pub fn find(pmu: &Pmu, sink: Option<&str>, privilege: Privilege) -> Result<Self, TraceError> {
        let try_path = |sink: Option<&str>, cpu| {
            let records =
                probe::records(pmu, sink, cpu).map_err(|failure| explain(failure, smallest_buffer(), privilege))?;
            if records.is_some() && pmu.tracers.len() > TRACE_IDS {
                std::thread::sleep(RELEASE_TIME);
            }
            Ok(records)
        };
        probe::on_own_thread(|| Self::search(pmu, sink, &try_path))
    }

    fn search(pmu: &Pmu, sink: Option<&str>, try_path: Probe<'_>) -> Result<Self, TraceError> {
        let mut routes = Self { is_own_choice: sink.is_none() && !pmu.chooses_sinks(), ..Self::default() };
        for &cpu in pmu.tracers.keys() {
            let found = match sink {
                Some(name) => first_reached(&[name], cpu, try_path)?,
                None if routes.is_own_choice => first_reached(&by_preference(pmu), cpu, try_path)?,
                None => kernels_choice(pmu, cpu, try_path)?,
            };
            if let Some((name, records)) = found {
                routes.sinks.insert(cpu, name.to_owned());
                routes.learn(pmu, cpu, &records)?;
            } else {
                let is_wanted = |name| sink.is_none_or(|sink| sink == name) && SinkKind::of(name) != SinkKind::Port;
                if pmu.linked_sinks(cpu).into_iter().any(is_wanted) {
                    routes.refused.0.insert(cpu);
                }
            }
        }
        if routes.trace_ids == TraceIds::Fixed {
            // A TRBE's trace has no frames, and so needs no ID.
            let lacks_id = |cpu, sink| legacy_id(cpu).is_none() && SinkKind::of(sink) != SinkKind::Trbe;
            routes.without_id =
                routes.sinks.iter().filter(|&(&cpu, sink)| lacks_id(cpu, sink)).map(|(&cpu, _)| cpu).collect();
            routes.sinks.retain(|&cpu, _| !routes.without_id.contains(cpu));
        }
        Ok(routes)
    }

    /// Takes note of what a probe shows of the CPU and of the kernel.
    fn learn(&mut self, pmu: &Pmu, cpu: u32, records: &[Record]) -> Result<(), TraceError> {
        // Linux 5.2 reports the whole AUX area at each stop, at an offset that cannot be its end.
        if records.contains(&Record::Lost) && !pmu.chooses_sinks() {
            return Err(TraceError::NoAuxPositions);
        }
        let trace_ids = records.iter().find_map(|record| match record {
            Record::HardwareId { sink: Some(_), .. } => Some(TraceIds::PoolPerSink),
            Record::HardwareId { sink: None, .. } => Some(TraceIds::OnePool),
            // A kernel that reports IDs does so before it delivers any trace.
            Record::Aux { positions, .. } if !positions.is_empty() => Some(TraceIds::Fixed),
            _ => None,
        });
        self.trace_ids = trace_ids.unwrap_or(self.trace_ids);
        if records.iter().any(Record::is_failed_start) {
            self.busy.0.insert(cpu);
        }
        Ok(())
    }

    /// Returns the CPUs that have a sink.
    pub fn cpus(&self) -> Cpus {
        self.sinks.keys().copied().collect()
    }

    /// Returns each sink, with the CPUs that use it.
    pub fn by_sink(&self) -> BTreeMap<&str, Cpus> {
        let mut sinks = BTreeMap::<_, Cpus>::new();
        for (&cpu, sink) in &self.sinks {
            sinks.entry(sink.as_str()).or_default().0.insert(cpu);
        }
        sinks
    }

    /// Returns the sinks that serve more than one CPU.
    pub fn shared(&self) -> Vec<&str> {
        self.by_sink().into_iter().filter(|(_, cpus)| cpus.0.len() > 1).map(|(sink, _)| sink).collect()
    }

    /// Returns whether CPUs share an ETB. Its driver copies trace to the wrong place if the last to leave did not
    /// come first.
    pub fn shares_etb(&self) -> bool {
        self.shared().into_iter().any(|sink| SinkKind::of(sink) == SinkKind::Etb)
    }

    /// Returns whether one event can follow a thread to all these sinks. Such an event drops the CPUs whose sink is of
    /// another kind than the first, or is not the one that it names.
    pub fn is_uniform(&self) -> bool {
        self.sinks.values().is_sorted_by(|a, b| a == b || !self.is_own_choice && SinkKind::of(a) == SinkKind::of(b))
    }

    /// Returns the sink that an event which follows a thread has to name, on a kernel that would not find it.
    pub fn sink_to_name(&self) -> Option<&str> {
        if self.is_own_choice { self.sinks.values().next().map(String::as_str) } else { None }
    }

    /// Returns those of the `wanted` CPUs that can be traced together: each has a route, and a trace ID is left for it.
    pub fn traceable(&self, wanted: &Cpus) -> Cpus {
        let pools = match self.trace_ids {
            TraceIds::Fixed => return wanted.and(&self.cpus()),
            TraceIds::OnePool => vec![self.cpus()],
            TraceIds::PoolPerSink => self.by_sink().into_values().collect(),
        };
        pools.iter().flat_map(|pool| pool.and(wanted).0.into_iter().take(TRACE_IDS)).collect()
    }

    /// Lists the `wanted` CPUs that cannot be traced, with their causes. `sink` is the one that the user named.
    pub fn obstacles(&self, pmu: &Pmu, wanted: &Cpus, sink: Option<&str>) -> String {
        let sink = sink.unwrap_or("a sink");
        let causes = [
            (wanted.without(&pmu.online), "offline or absent".to_owned()),
            (wanted.without(&pmu.tracers.keys().copied().collect()), "no tracer".to_owned()),
            (self.without_id.clone(), "this kernel has no trace ID for a CPU above 47".to_owned()),
            (self.cpus(), format!("this kernel has trace IDs for only {TRACE_IDS} CPUs at a time")),
            (
                self.refused.clone(),
                format!(
                    "the kernel refuses the path to {sink}: another tool holds it or the trace IDs, or memory is short"
                ),
            ),
            (wanted.clone(), format!("no path to {sink}")),
        ];
        let (mut missed, mut listed) = (wanted.without(&self.traceable(wanted)), Vec::new());
        for (cpus, cause) in causes {
            let affected = missed.and(&cpus);
            if !affected.is_empty() {
                listed.push(format!("{} ({cause})", affected.named()));
                missed = missed.without(&affected);
            }
        }
        listed.join(" or ")
    }

    /// Returns why the `wanted` CPUs cannot all be traced, and what would do. `sink` is the one that the user named.
    pub fn refusal(&self, pmu: &Pmu, wanted: &Cpus, sink: Option<&str>) -> TraceError {
        let usable = self.traceable(wanted);
        let offer = if usable.is_empty() { self.traceable(&self.cpus()) } else { usable };
        let is_refused = !wanted.and(&self.refused).is_empty();
        let cures = [
            is_refused.then(|| "stop any other tool that traces".to_owned()),
            (!offer.is_empty()).then(|| format!("keep the process to the others with cpus={offer} (--cpus {offer})")),
            sink.map(|_| "use sink=default".to_owned()),
            (offer.is_empty() && !is_refused).then(|| "load the funnel and replicator modules".to_owned()),
        ];
        TraceError::UntraceableCpus {
            obstacles: self.obstacles(pmu, wanted, sink),
            cures: cures.into_iter().flatten().collect(),
        }
    }

    /// Names the sinks for the user, with their CPUs if there are several.
    pub fn describe(&self) -> String {
        let sinks = self.by_sink();
        if let [sink] = *Vec::from_iter(sinks.keys()) {
            return (*sink).to_owned();
        }
        let mut sinks = Vec::from_iter(sinks);
        sinks.sort_by_key(|(_, cpus)| cpus.iter().next());
        let mut names: Vec<_> = sinks.iter().map(|(sink, cpus)| format!("{sink} for {}", cpus.named())).collect();
        if names.len() > 4 {
            names.splice(2..names.len() - 1, ["...".to_owned()]);
        }
        names.join(", ")
    }
}

/// A sink that a CPU reaches, and the records of the probe.
type Reached<'a> = Option<(&'a str, Vec<Record>)>;

/// Returns the first of these sinks that the CPU reaches.
fn first_reached<'a>(sinks: &[&'a str], cpu: u32, try_path: Probe<'_>) -> Result<Reached<'a>, TraceError> {
    let own_trbe = format!("trbe{cpu}");
    for &sink in sinks.iter().filter(|&&sink| SinkKind::of(sink) != SinkKind::Trbe || sink == own_trbe) {
        if let Some(records) = try_path(Some(sink), cpu)? {
            return Ok(Some((sink, records)));
        }
    }
    Ok(None)
}

/// Returns the sink that the kernel gives a CPU, or the likeliest one if the kernel does not report it.
fn kernels_choice<'a>(pmu: &'a Pmu, cpu: u32, try_path: Probe<'_>) -> Result<Reached<'a>, TraceError> {
    let Some(records) = try_path(None, cpu)? else { return Ok(None) };
    let reported = records.iter().find_map(|record| match record {
        Record::HardwareId { sink: Some(hash), .. } => pmu.sink_named(*hash),
        _ => None,
    });
    match reported {
        Some(sink) => Ok(Some((sink, records))),
        None => first_reached(&by_preference(pmu), cpu, try_path),
    }
}

/// Returns the sinks in the kernel's order of preference.
fn by_preference(pmu: &Pmu) -> Vec<&str> {
    let mut names: Vec<_> = pmu.sinks.keys().map(String::as_str).collect();
    names.sort_by_key(|name| SinkKind::of(name));
    names
}

#[cfg(test)]
mod tests;
