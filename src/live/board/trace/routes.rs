//! Finds out by trying which sink each CPU's trace goes to. The kernel drops a CPU that has none without a word.

use std::collections::BTreeMap;

use gdbstub_target::ThreadId;
use nix::errno::Errno;

use super::event::{Config, Event, Failure, Ring, smallest_buffer};
use super::pins::set_affinity;
use super::pmu::{ConfigWords, Pmu};
use super::records::{self, Record};
use crate::live::Cpus;

/// The sink of each CPU that has one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routes {
    pub sinks: BTreeMap<u32, String>,
    /// The CPUs whose tracer would not start.
    pub busy: Cpus,
}

impl Routes {
    /// To the named sink, or to each CPU's default.
    pub fn find(pmu: &Pmu, sink: Option<&str>) -> Result<Self, Failure> {
        // On a thread of its own, which can move freely. Besides, an ETR's buffer goes with the thread that asked for
        // it and is freed late, so the real events would inherit the small one of these.
        let search = std::thread::scope(|scope| scope.spawn(|| Self::search(pmu, sink)).join());
        search.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn search(pmu: &Pmu, sink: Option<&str>) -> Result<Self, Failure> {
        let mut routes = Self::default();
        for &cpu in pmu.tracers.keys() {
            let Some(mut ring) = connect(pmu, sink, cpu)? else { continue };
            // A cpuset may keep us off it. Then the sink is worked out as on kernels that do not report it.
            if set_affinity(ThreadId(0), &Cpus([cpu].into())).is_ok() {
                let _ = ring.event.enable().and_then(|()| ring.event.disable());
            }
            let mut name = sink;
            for (_, record) in records::take(&mut ring) {
                match record {
                    Record::HardwareId { sink: Some(hash), .. } => name = pmu.sink_named(hash).or(name),
                    record if record.is_failed_start() => routes.busy.0.extend([cpu]),
                    _ => {}
                }
            }
            drop(ring);
            routes.sinks.extend(name.or_else(|| best_sink(pmu, cpu)).map(|name| (cpu, name.to_owned())));
        }
        Ok(routes)
    }

    pub fn cpus(&self) -> Cpus {
        self.sinks.keys().copied().collect()
    }

    /// Each sink, with the CPUs that use it.
    pub fn by_sink(&self) -> BTreeMap<&str, Cpus> {
        let mut sinks = BTreeMap::<_, Cpus>::new();
        for (&cpu, sink) in &self.sinks {
            sinks.entry(sink.as_str()).or_default().0.insert(cpu);
        }
        sinks
    }

    /// The sinks that serve more than one CPU.
    pub fn shared(&self) -> Vec<&str> {
        self.by_sink().into_iter().filter(|(_, cpus)| cpus.0.len() > 1).map(|(sink, _)| sink).collect()
    }

    /// Whether CPUs share an ETB. Its driver copies trace to the wrong place if the last to leave did not come first.
    pub fn shares_etb(&self) -> bool {
        self.shared().into_iter().any(|sink| kind(sink) == "etb")
    }

    /// Whether the sinks are all of one kind. An event that follows a thread drops the CPUs with any other.
    pub fn is_uniform(&self) -> bool {
        self.sinks.values().is_sorted_by(|a, b| kind(a) == kind(b))
    }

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

/// `None` if there is no path.
fn connect(pmu: &Pmu, sink: Option<&str>, cpu: u32) -> Result<Option<Ring>, Failure> {
    let mut words = ConfigWords::default();
    if sink.is_some_and(|name| pmu.select_sink(&mut words, name).is_err()) {
        return Ok(None);
    }
    let config = Config { type_number: pmu.type_number, words, kernel: false };
    match Ring::map(Event::open(config, ThreadId(0), Some(cpu))?, Some(smallest_buffer())) {
        Err(Failure::MapAux(Errno::ENOMEM)) => Ok(None),
        result => result.map(Some),
    }
}

/// The first sink that the CPU reaches, in the kernel's order of preference.
fn best_sink(pmu: &Pmu, cpu: u32) -> Option<&str> {
    let mut names: Vec<_> = pmu.sinks.keys().map(String::as_str).collect();
    names.sort_by_key(|name| (*name != format!("trbe{cpu}"), !name.starts_with("trbe"), !name.contains("etr")));
    names.into_iter().find(|name| matches!(connect(pmu, Some(name), cpu), Ok(Some(_))))
}

fn kind(sink: &str) -> &str {
    sink.trim_end_matches(|character: char| character.is_ascii_digit())
}
