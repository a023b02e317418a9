//! Turns the user's options into a way of tracing that is sound on this machine, or into the reason why there is none.

use std::collections::BTreeMap;

use gdbstub_target::{Error, Result, ThreadId};
use nix::errno::Errno;

use super::errors::{BUSY_ADVICE, LOCKED_MEMORY_ADVICE, Need, explain};
use super::event::{Config, Event, Failure, smallest_buffer};
use super::features;
use super::filter::Filter;
use super::pmu::{ConfigWords, Pmu};
use super::roster::Roster;
use super::routes::Routes;
use super::sharing::{Sharing, Subject, choose_cpus, choose_sharing};
use super::trial;
use crate::decode::Protocol;
use crate::live::{Cpus, TraceOptions};

/// Options that have been checked against what the machine has.
pub struct Request {
    pub pmu: Pmu,
    pub process: ThreadId,
    pub options: TraceOptions,
    pub filter: Filter,
    /// For one thread, and for several.
    pub words: ConfigWords,
    team_words: ConfigWords,
    /// Those of the CPUs that are traced.
    pub routes: Routes,
    /// The sinks among those that other CPUs use too, traced or not.
    pub shared_sinks: Vec<String>,
    pub sharing: Sharing,
    /// The CPUs to which the threads are kept, if they are.
    pub pinned: Option<Cpus>,
    pub size: u64,
}

impl Request {
    pub fn new(mut pmu: Pmu, options: &TraceOptions, subject: &Subject) -> Result<Self> {
        features::check_together(options)?;
        let sink = options.sink.as_deref();
        sink.map_or(Ok(()), |name| pmu.select_sink(&mut ConfigWords::default(), name))?;
        let routes = Routes::find(&pmu, sink, Need::of(options))?;
        pmu.has_false_context_ids = trial::finds_false_context_ids(&pmu, &routes);
        Self::with_routes(pmu, routes, options, subject)
    }

    fn with_routes(pmu: Pmu, mut routes: Routes, options: &TraceOptions, subject: &Subject) -> Result<Self> {
        let wanted = options.buffer_size.unwrap_or(TraceOptions::DEFAULT_BUFFER_SIZE);
        let size = wanted.max(smallest_buffer()).checked_next_power_of_two();
        let size = size.ok_or_else(|| Error::Failed(format!("no machine has room for a buffer of {wanted} bytes")))?;
        let mut words = ConfigWords::default();
        options.sink.iter().try_for_each(|name| pmu.select_sink(&mut words, name))?;

        let pinned = choose_cpus(&pmu, &routes, options, subject)?;
        let mut shared_sinks: Vec<_> = routes.shared().into_iter().map(str::to_owned).collect();
        routes.sinks.retain(|&cpu, _| pinned.as_ref().is_none_or(|cpus| cpus.contains(cpu)));
        shared_sinks.retain(|sink| routes.sinks.values().any(|used| used == sink));
        routes.sink_to_name().map_or(Ok(()), |name| pmu.select_sink(&mut words, name))?;
        let busy = routes.busy.and(&routes.cpus());
        if !busy.is_empty() {
            return Err(Error::Failed(format!(
                "the tracer of {} will not start: it or its sink is in use. {BUSY_ADVICE}",
                busy.named()
            )));
        }

        let filter = Filter::resolve(&options.filter, subject.threads.first().copied().unwrap_or(subject.process))?;
        features::turn_on(&pmu, &mut words, &routes.cpus(), options, &filter)?;
        if options.timestamps == Some(true) {
            let refusal = |reason| Error::Failed(format!("{reason}. Record without timestamps=on"));
            pmu.keep_time(&mut words, &routes.cpus()).map_err(refusal)?;
        }
        let mut team_words = words;
        let sharing = choose_sharing(&pmu, &mut team_words, &routes, options, subject)?;
        Ok(Self {
            pmu,
            process: subject.process,
            options: options.clone(),
            filter,
            words,
            team_words,
            routes,
            shared_sinks,
            sharing,
            pinned,
            size,
        })
    }

    /// What is left when the rings for several threads cannot be had.
    pub fn keep_to_one_thread(&mut self) {
        self.sharing = Sharing::Lacking;
    }

    pub fn lone_config(&self) -> Config {
        Config { type_number: self.pmu.type_number, words: self.words, kernel: self.options.kernel }
    }

    pub fn team_config(&self) -> Config {
        Config { words: self.team_words, ..self.lone_config() }
    }

    /// Returns the configuration of the event that owns a CPU's ring. It names the CPU's sink, so that the kernel
    /// cannot choose another.
    pub fn ring_config(&self, cpu: u32) -> Config {
        let mut config = self.team_config();
        if let Some(sink) = self.routes.sinks.get(&cpu) {
            // The routes hold only sinks that the PMU has.
            let _ = self.pmu.select_sink(&mut config.words, sink);
        }
        config
    }

    /// An event for a thread, with the filter.
    pub fn open(&self, config: Config, thread: ThreadId, cpu: Option<u32>) -> std::result::Result<Event, Failure> {
        let event = Event::open(config, thread, cpu)?;
        if self.filter.range_count() > 0 {
            event.set_filter(&self.filter.text())?;
        }
        Ok(event)
    }

    pub fn roster(&self) -> Roster {
        let (sinks, tracers) = (self.routes.by_sink().into_values().collect(), self.tracers(&self.team_words));
        Roster::new(sinks, tracers, self.size, matches!(self.sharing, Sharing::Parallel | Sharing::Wide))
    }

    pub fn explain(&self, failure: Failure) -> Error {
        explain(failure, self.size, Need::of(&self.options))
    }

    /// How the tracers will be configured.
    pub fn tracers(&self, words: &ConfigWords) -> BTreeMap<u32, Protocol> {
        self.pmu.tracers.iter().map(|(&cpu, &tracer)| (cpu, self.pmu.configure(tracer, words))).collect()
    }

    /// Calls `map` with smaller and smaller buffers until one fits the limit on locked memory. That allowance is shared
    /// with the user's other processes, so only trying shows what fits.
    pub fn fit<T>(
        &mut self,
        warnings: &mut Vec<String>,
        map: impl Fn(&Self) -> std::result::Result<T, Failure>,
    ) -> Result<T> {
        let wanted = self.size;
        let mapped = loop {
            match map(self) {
                Ok(mapped) => break mapped,
                Err(Failure::MapAux(Errno::EPERM) | Failure::MapRecords(Errno::EPERM))
                    if self.options.buffer_size.is_none() && self.size > smallest_buffer() =>
                {
                    self.size /= 2;
                }
                Err(failure) => {
                    let error = self.explain(failure);
                    self.size = wanted;
                    return Err(error);
                }
            }
        };
        if self.size < wanted {
            warnings.push(format!(
                "The trace buffer is {} KiB instead of {} KiB, to fit the limit on locked memory. For a longer history, \
                 {LOCKED_MEMORY_ADVICE}.",
                self.size >> 10,
                wanted >> 10
            ));
        }
        Ok(mapped)
    }

    /// The mode and what it costs.
    pub fn describe_mode(&self) -> String {
        let mode = match self.sharing {
            Sharing::Private => "parallel. Each CPU has its own sink, so threads run freely.".into(),
            Sharing::Exact => "exact. Threads take turns, which slows a busy process and can hide races.".into(),
            Sharing::Parallel => "parallel. Threads share the sink, so their trace carries context IDs and timestamps \
                                  and a buffer holds less. Trace that the kernel loses between them is a gap."
                .into(),
            Sharing::Wide => "whole CPUs. Every process that runs there takes room in the buffer.".into(),
            Sharing::Impossible(reason) => format!("one thread. Others are not recorded, because {reason}."),
            Sharing::Lacking => "one thread.".into(),
        };
        mode + &self.pinned.as_ref().map(|cpus| format!(" Pinned to {}.", cpus.named())).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::super::pmu::tests::sysfs;
    use super::super::sharing::needs_exact;
    use super::*;
    use crate::live::Mode;

    /// On a machine whose CPUs 0 and 2 share a sink, and have tracers without context IDs.
    fn request(options: TraceOptions, threads: usize, cpus: &str) -> std::result::Result<Request, String> {
        let routes = Routes { sinks: [0, 2].map(|cpu| (cpu, "tmc_etr0".into())).into(), ..Routes::default() };
        let subject = Subject {
            process: ThreadId(1),
            threads: vec![ThreadId(1); threads],
            cpus: cpus.parse().unwrap(),
            in_container: false,
        };
        Request::with_routes(Pmu::read(sysfs().path()).unwrap(), routes, &options, &subject).map_err(|e| e.to_string())
    }

    #[test]
    fn an_unknown_sink_is_an_error_that_lists_the_sinks() {
        let message = request(TraceOptions { sink: Some("etr".into()), ..Default::default() }, 1, "0").err().unwrap();
        assert_eq!(message, "there is no sink named etr. The sinks are: tmc_etf0, tmc_etr0");
    }

    #[test]
    fn sizes_are_rounded_up_to_a_power_of_two() {
        let options = |wanted| TraceOptions { buffer_size: Some(wanted), ..Default::default() };
        let size = |wanted| request(options(wanted), 1, "0").ok().map(|request| request.size);
        assert_eq!(
            [0, 1 << 20, (1 << 20) + 1, u64::MAX].map(size),
            [Some(smallest_buffer()), Some(1 << 20), Some(2 << 20), None]
        );
    }

    #[test]
    fn without_context_ids_threads_need_one_cpu() {
        let plan = |mode, cpus: Option<&str>, threads| {
            let options = TraceOptions { mode, cpus: cpus.map(|cpus| cpus.parse().unwrap()), ..Default::default() };
            request(options, threads, "0,2").map(|request| (request.sharing, request.routes.cpus().to_string()))
        };
        assert!(matches!(plan(None, None, 1), Ok((Sharing::Impossible(_), _))));
        assert!(plan(None, None, 2).unwrap_err().contains("mode=exact"));
        assert!(plan(Some(Mode::Parallel), None, 1).unwrap_err().contains("mode=exact"));
        assert_eq!(plan(Some(Mode::Exact), None, 2), Ok((Sharing::Exact, "2".into())));
        assert_eq!(plan(None, Some("0"), 2), Ok((Sharing::Private, "0".into())));
    }

    #[test]
    fn timestamps_cannot_be_had_without_the_hardware_nor_spared_in_parallel() {
        let refusal =
            |on| request(TraceOptions { timestamps: Some(on), ..Default::default() }, 2, "0,2").err().unwrap();
        assert_eq!(refusal(true), "a tracer has no timestamps. Record without timestamps=on");
        assert_eq!(refusal(false), needs_exact("timestamps are off"));
    }

    #[test]
    fn cpus_that_cannot_be_traced_are_named_with_the_cause() {
        let options = TraceOptions { cpus: "0-3".parse().ok(), ..Default::default() };
        assert_eq!(
            request(options, 1, "0").err().unwrap(),
            "nothing can be traced on CPU 1 (offline or absent) or CPU 3 (no tracer). You can keep the process to the \
             others with cpus=0,2 (--cpus 0,2)"
        );
    }
}
