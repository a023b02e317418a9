//! What this machine has for tracing, for `etmdb doctor`.

use std::collections::BTreeMap;

use etmdb_core::ThreadId;
use etmdb_decode::Protocol;

use super::errors::Need;
use super::pins::affinity;
use super::pmu::{ConfigWords, Pmu};
use super::routes::Routes;
use crate::{Cpus, Result};

#[derive(Default)]
pub struct Survey {
    pub online: Cpus,
    pub tracers: BTreeMap<u32, Protocol>,
    /// The CPUs whose tracer says that the firmware forbids tracing.
    pub forbidden: Cpus,
    /// The CPUs that reach each sink, if we were allowed to find out.
    pub sinks: BTreeMap<String, Option<Cpus>>,
    /// The sink that each CPU gets if none is named.
    pub default_sinks: BTreeMap<u32, String>,
    /// Why there is no TRBE, on a machine whose tracers could have one.
    pub why_no_trbe: Option<String>,
    /// The CPUs that a process here may use, and that can be traced together.
    pub traceable: Cpus,
    /// The others that it may use, with their causes, if there are any.
    pub obstacles: Option<String>,
}

impl Survey {
    /// Learns as much as it can before the first obstacle. `sink` is the one to trace into, if not the default.
    pub fn fill(&mut self, sink: Option<&str>) -> Result<()> {
        let pmu = Pmu::discover()?;
        self.online = pmu.online.clone();
        self.tracers = pmu.tracers.clone();
        self.forbidden = pmu.tracers.keys().copied().filter(|&cpu| pmu.is_forbidden(cpu)).collect();
        self.why_no_trbe = pmu.why_no_trbe();
        self.sinks = pmu.sinks.keys().map(|name| (name.clone(), None)).collect();

        let mut chosen = Routes::find(&pmu, None, Need::USER)?;
        self.default_sinks = chosen.sinks.clone();
        for (name, cpus) in &mut self.sinks {
            let routes = Routes::find(&pmu, Some(name), Need::USER)?;
            *cpus = Some(routes.cpus());
            if sink == Some(name) {
                chosen = routes;
            }
        }
        sink.map_or(Ok(()), |name| pmu.select_sink(&mut ConfigWords::default(), name))?;

        let allowed = affinity(ThreadId(0)).unwrap_or_default();
        self.traceable = chosen.traceable(&allowed);
        if self.traceable.is_empty() {
            return Err(chosen.refusal(&pmu, &allowed, sink).into());
        }
        self.obstacles = (self.traceable != allowed).then(|| chosen.obstacles(&pmu, &allowed, sink));
        Ok(())
    }
}
