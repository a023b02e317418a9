//! Turns the user's options into a way of tracing that is sound on this machine, or into the reason why there is none.

use std::collections::BTreeMap;

use etmdb_core::ThreadId;
use etmdb_decode::Protocol;

use super::features;
use super::filter::Filter;
use super::sharing::{ProcessFacts, Sharing, choose_cpus, choose_sharing, one_of};
use crate::board::trace::discovery::{Pmu, Routes, probe};
use crate::board::trace::error::TraceError;
use crate::board::trace::event::{
    AuxConfig, ConfigWords, EventConfig, OpenFailure, PerfEvent, Privilege, explain, smallest_buffer,
};
use crate::board::trace::tracker::{AuxTracker, ByTime};
use crate::{Cpus, TraceOptions};

/// Threads that share one buffer get the default size for each CPU, up to this much.
const LARGEST_DEFAULT: u64 = 32 << 20;

/// Options that have been checked against what the machine has.
pub struct TracePlan {
    pub pmu: Pmu,
    pub process: ThreadId,
    pub options: TraceOptions,
    pub filter: Filter,
    /// The PMU's options for a process with one thread.
    pub words: ConfigWords,
    /// The PMU's options for a process with several threads.
    threads_words: ConfigWords,
    /// The routes of the CPUs that are traced.
    pub routes: Routes,
    /// The sinks of those routes that other CPUs use too, traced or not.
    pub shared_sinks: Vec<String>,
    pub sharing: Sharing,
    /// The CPUs to which the threads are kept, if they are.
    pub pinned: Option<Cpus>,
    /// The size of each ring's trace buffer.
    pub size: u64,
    /// The largest buffer that an ETR's driver gives, if it has refused a larger one.
    pub etr_limit: Option<u64>,
    /// Whether the process had several threads when the events were opened.
    pub has_threads: bool,
    for_one_thread: Placement,
}

/// Where a thread is traced while it is the only one, and with how large a buffer.
#[derive(Clone)]
struct Placement {
    routes: Routes,
    pinned: Option<Cpus>,
    /// The traced CPUs that the process may use.
    usable: Cpus,
    size: u64,
}

impl TracePlan {
    /// Checks the options against the machine and the process, with probes that take a moment.
    pub fn new(mut pmu: Pmu, options: &TraceOptions, subject: &ProcessFacts) -> crate::Result<Self> {
        features::check_together(options)?;
        let sink = options.sink.as_deref();
        if let Some(name) = sink {
            pmu.select_sink(&mut ConfigWords::default(), name)?;
        }
        let routes = Routes::find(&pmu, sink, Privilege::of(options))?;
        pmu.has_false_context_ids = probe::finds_false_context_ids(&pmu, &routes.sinks);
        Ok(Self::with_routes(pmu, routes, options, subject)?)
    }

    fn with_routes(
        pmu: Pmu,
        mut routes: Routes,
        options: &TraceOptions,
        subject: &ProcessFacts,
    ) -> Result<Self, TraceError> {
        let wanted = options.buffer_size.unwrap_or(TraceOptions::DEFAULT_BUFFER_SIZE);
        let size = wanted.max(smallest_buffer()).checked_next_power_of_two();
        let size = size.ok_or(TraceError::BufferTooLarge(wanted))?;
        let mut words = ConfigWords::default();
        if let Some(name) = &options.sink {
            pmu.select_sink(&mut words, name)?;
        }

        let pinned = choose_cpus(&pmu, &routes, options, subject)?;
        let mut shared_sinks: Vec<_> = routes.shared().into_iter().map(str::to_owned).collect();
        routes.sinks.retain(|&cpu, _| pinned.as_ref().is_none_or(|cpus| cpus.contains(cpu)));
        shared_sinks.retain(|sink| routes.sinks.values().any(|used| used == sink));
        if let Some(name) = routes.sink_to_name() {
            pmu.select_sink(&mut words, name)?;
        }
        let busy = routes.busy.and(&routes.cpus());
        if !busy.is_empty() {
            return Err(TraceError::TracerBusy(busy));
        }

        let filter = Filter::resolve(&options.filter, subject.threads.first().copied().unwrap_or(subject.process))?;
        features::turn_on(&pmu, &mut words, &routes.cpus(), options, &filter)?;
        if options.timestamps == Some(true) {
            pmu.enable_timestamps(&mut words, &routes.cpus()).map_err(TraceError::NoTimestamps)?;
        }
        let mut threads_words = words;
        let sharing = choose_sharing(&pmu, &mut threads_words, &routes, options, subject)?;
        let usable = pinned.as_ref().unwrap_or(&subject.cpus).and(&routes.cpus());
        Ok(Self {
            for_one_thread: Placement { routes: routes.clone(), pinned: pinned.clone(), usable, size },
            etr_limit: None,
            has_threads: false,
            pmu,
            process: subject.process,
            options: options.clone(),
            filter,
            words,
            threads_words,
            routes,
            shared_sinks,
            sharing,
            pinned,
            size,
        })
    }

    /// Chooses the CPUs and the buffer's size for a process with this many threads.
    pub fn prepare(&mut self, threads: usize) {
        let Placement { routes, pinned, usable, size } = self.for_one_thread.clone();
        self.routes = routes;
        self.pinned = pinned;
        self.size = size;
        self.has_threads = threads > 1;
        if !self.has_threads || !self.sharing.waits_for_threads() {
            return;
        }
        if self.options.buffer_size.is_none() {
            let sharers = self.routes.by_sink().into_values().map(|cpus| cpus.0.len()).max().unwrap_or(1);
            self.size = (size * sharers.next_power_of_two() as u64).min(LARGEST_DEFAULT);
        }
        if let Sharing::ExactBecause(_) = self.sharing {
            let cpus = one_of(&usable.and(&Pmu::online_now().unwrap_or(usable.clone())));
            self.routes.sinks.retain(|&cpu, _| cpus.contains(cpu));
            self.pinned = Some(cpus);
        }
    }

    /// Returns the size of the buffer that the sinks really fill.
    pub fn effective_size(&self) -> u64 {
        self.size.min(self.etr_limit.unwrap_or(u64::MAX))
    }

    /// Returns how the ring of a CPU keeps its trace, if that CPU is traced.
    pub fn area(&self, cpu: u32) -> Option<AuxConfig> {
        let sink = self.routes.sinks.get(&cpu)?;
        Some(AuxConfig { size: self.size, is_drained: self.pmu.needs_draining(sink) })
    }

    /// Returns whether we must empty any AUX area ourselves.
    pub fn is_drained(&self) -> bool {
        self.routes.sinks.values().any(|sink| self.pmu.needs_draining(sink))
    }

    /// Falls back to tracing the first thread alone, for when the rings for several cannot be had.
    pub fn keep_to_one_thread(&mut self) {
        self.sharing = Sharing::OneThread;
    }

    pub fn one_thread_config(&self) -> EventConfig {
        EventConfig { type_number: self.pmu.type_number, words: self.words, kernel: self.options.kernel }
    }

    pub fn threads_config(&self) -> EventConfig {
        EventConfig { words: self.threads_words, ..self.one_thread_config() }
    }

    /// Returns the configuration of the event that owns a CPU's ring. It names the CPU's sink, so that the kernel
    /// cannot choose another.
    pub fn ring_config(&self, cpu: u32) -> EventConfig {
        let mut config = self.threads_config();
        if let Some(sink) = self.routes.sinks.get(&cpu) {
            // The routes hold only sinks that the PMU has.
            let _ = self.pmu.select_sink(&mut config.words, sink);
        }
        config
    }

    /// Opens an event for a thread, with the filter.
    pub fn open(&self, config: EventConfig, thread: ThreadId, cpu: Option<u32>) -> Result<PerfEvent, OpenFailure> {
        let event = PerfEvent::open(config, thread, cpu)?;
        if self.filter.range_count() > 0 {
            event.set_filter(&self.filter.text())?;
        }
        Ok(event)
    }

    /// Returns a tracker for a ring on each CPU.
    pub fn per_cpu_tracker(&self) -> AuxTracker<ByTime> {
        let sinks = self.routes.by_sink().into_values().collect();
        let has_context_ids = matches!(self.sharing, Sharing::Parallel | Sharing::PerCpu);
        let policy = ByTime::new(sinks, self.size, has_context_ids);
        AuxTracker::new(policy, self.tracers(&self.threads_words), self.size)
    }

    /// Returns the cause of a failure to open one of this request's events.
    pub fn explain(&self, failure: OpenFailure) -> TraceError {
        explain(failure, self.size, Privilege::of(&self.options))
    }

    /// Returns how each CPU's tracer will be configured.
    pub fn tracers(&self, words: &ConfigWords) -> BTreeMap<u32, Protocol> {
        self.pmu.tracers.iter().map(|(&cpu, &tracer)| (cpu, self.pmu.configure(tracer, words))).collect()
    }

    /// Describes the mode, and what it costs, for the user.
    pub fn describe_mode(&self) -> String {
        let turns = "take turns, which slows a busy process and can hide races.";
        let mode = match self.sharing {
            Sharing::PrivateSinks => "parallel. Each CPU has its own sink, so threads run freely.".into(),
            Sharing::Exact => format!("exact. Threads {turns}"),
            Sharing::ExactBecause(reason) => {
                let threads = if self.has_threads { "Threads" } else { "Once there are threads, they" };
                format!("exact. {threads} {turns} In parallel they could lose trace, because {reason}.")
            }
            Sharing::Parallel => "parallel. Threads share the sink, so their trace carries context IDs and timestamps \
                                  and a buffer holds less. Trace that the kernel loses between them is a gap."
                .into(),
            Sharing::PerCpuExcerpt => "parallel. Threads share the sink, and whole CPUs are traced so that it loses \
                                    nothing between them. Other processes' trace takes room, but is not kept."
                .into(),
            Sharing::PerCpu => "whole CPUs. Every process that runs there takes room in the buffer.".into(),
            Sharing::OneThread => "one thread.".into(),
        };
        mode + &self.pinned.as_ref().map(|cpus| format!(" Pinned to {}.", cpus.named())).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mode;
    use crate::board::trace::discovery::sysfs;
    use crate::board::trace::error::Limitation;

    /// On a machine whose CPUs 0 and 2 share a sink, and have tracers without context IDs.
    fn request(options: TraceOptions, threads: usize, cpus: &str) -> Result<TracePlan, String> {
        let routes = Routes { sinks: [0, 2].map(|cpu| (cpu, "tmc_etr0".into())).into(), ..Routes::default() };
        let subject = ProcessFacts {
            process: ThreadId(1),
            threads: vec![ThreadId(1); threads],
            cpus: cpus.parse().unwrap(),
            in_container: false,
            may_trace_cpus: true,
        };
        TracePlan::with_routes(Pmu::read(sysfs().path()).unwrap(), routes, &options, &subject)
            .map_err(|e| e.to_string())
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
            request(options, threads, "0,2").map(|mut request| {
                request.prepare(threads);
                (request.sharing, request.routes.cpus().to_string())
            })
        };
        let unasked = Sharing::ExactBecause(Limitation::KernelLacksContextIds);
        assert_eq!(plan(None, None, 1), Ok((unasked, "0,2".into())));
        assert_eq!(plan(None, None, 2).map(|(sharing, cpus)| (sharing, cpus.len())), Ok((unasked, 1)));
        assert!(plan(Some(Mode::Parallel), None, 1).unwrap_err().contains("mode=exact"));
        assert_eq!(plan(Some(Mode::Exact), None, 2), Ok((Sharing::Exact, "2".into())));
        assert_eq!(plan(None, Some("0"), 2), Ok((Sharing::PrivateSinks, "0".into())));
    }

    #[test]
    fn timestamps_cannot_be_had_without_the_hardware_nor_spared_in_parallel() {
        let refusal = |on| {
            request(TraceOptions { timestamps: Some(on), mode: Some(Mode::Parallel), ..Default::default() }, 2, "0,2")
                .err()
                .unwrap()
        };
        assert_eq!(refusal(true), "a tracer has no timestamps. Record without timestamps=on");
        assert!(refusal(false).contains("because timestamps are off. With mode=exact"));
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
