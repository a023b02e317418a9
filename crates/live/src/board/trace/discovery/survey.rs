//! What this machine has for tracing, for `etmdb doctor`.

use std::collections::BTreeMap;

use etmdb_core::ThreadId;
use etmdb_decode::Protocol;

use super::pmu::Pmu;
use super::routes::Routes;
use crate::board::trace::affinity::affinity;
use crate::board::trace::event::{ConfigWords, Privilege};
use crate::{Cpus, Result};

/// What this machine has for tracing, as far as it could be found out.
#[derive(Default)]
pub struct Survey {
    /// The CPUs that are online.
    pub online: Cpus,
    /// The ID registers of each online CPU's tracer.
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
    /// The other CPUs that a process here may use, with the reasons why they cannot be traced, if there are any.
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

        let mut chosen = Routes::find(&pmu, None, Privilege::USER)?;
        self.default_sinks = chosen.sinks.clone();
        for (name, cpus) in &mut self.sinks {
            let routes = Routes::find(&pmu, Some(name), Privilege::USER)?;
            *cpus = Some(routes.cpus());
            if sink == Some(name) {
                chosen = routes;
            }
        }
        if let Some(name) = sink {
            pmu.select_sink(&mut ConfigWords::default(), name)?;
        }

        let allowed = affinity(ThreadId(0)).unwrap_or_default();
        self.traceable = chosen.traceable(&allowed);
        if self.traceable.is_empty() {
            return Err(chosen.refusal(&pmu, &allowed, sink).into());
        }
        self.obstacles = (self.traceable != allowed).then(|| chosen.obstacles(&pmu, &allowed, sink));
        Ok(())
    }
}
