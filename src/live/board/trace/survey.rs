//! What this machine has for tracing, for `etmdb doctor`.

use std::collections::BTreeMap;

use gdbstub_target::Result;

use super::errors::{Need, explain};
use super::event::smallest_buffer;
use super::pmu::Pmu;
use super::routes::Routes;
use crate::decode::Protocol;
use crate::live::Cpus;

#[derive(Default)]
pub struct Survey {
    pub online: Cpus,
    pub tracers: BTreeMap<u32, Protocol>,
    /// The CPUs that reach each sink, if we were allowed to find out.
    pub sinks: BTreeMap<String, Option<Cpus>>,
    /// The kernel's choice for each CPU.
    pub default_sinks: BTreeMap<u32, String>,
}

impl Survey {
    /// Learns as much as it can before the first obstacle.
    pub fn fill(&mut self) -> Result<()> {
        let pmu = Pmu::discover()?;
        (self.online, self.tracers) = (pmu.online.clone(), pmu.tracers.clone());
        self.sinks = pmu.sinks.keys().map(|name| (name.clone(), None)).collect();
        let routes = |sink| Routes::find(&pmu, sink).map_err(|failure| explain(failure, smallest_buffer(), Need::USER));
        self.default_sinks = routes(None)?.sinks;
        for (name, cpus) in &mut self.sinks {
            *cpus = Some(routes(Some(name))?.cpus());
        }
        Ok(())
    }
}
