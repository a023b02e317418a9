//! Chooses the CPUs on which a process's threads may run, and how their trace is told apart there.

use std::fs;

use etmdb_core::ThreadId;
use etmdb_decode::Protocol;

use crate::board::trace::affinity::affinity;
use crate::board::trace::discovery::{Pmu, Routes, SinkKind};
use crate::board::trace::error::{Limitation, TraceError};
use crate::board::trace::event::{ConfigWords, PerfEvent};
use crate::{Cpus, Mode, Scope, TraceOptions};

/// What `/proc/PID/ns/pid` leads to outside any container.
const INITIAL_PID_NAMESPACE: &str = "pid:[4026531836]";

/// How several threads share the sinks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// No two CPUs have the same sink.
    PrivateSinks,
    /// The threads take turns on one CPU.
    Exact,
    /// The threads take turns unasked, once there are several, because they cannot run in parallel without loss.
    ExactBecause(Limitation),
    /// Context IDs tell the threads apart in a sink, and timestamps order a thread's moves between CPUs.
    Parallel,
    /// As `Parallel`, but the tracers stay on whatever their CPUs run. Only the process's own trace is kept.
    PerCpuExcerpt,
    /// The tracers stay on whatever their CPUs run, and every process's trace is kept.
    PerCpu,
    /// Only one thread is traced, because the kernel refused what more would take.
    OneThread,
}

impl Sharing {
    /// Returns whether this comes into force only with the second thread.
    pub fn waits_for_threads(self) -> bool {
        matches!(self, Self::ExactBecause(_) | Self::PerCpuExcerpt)
    }
}

/// The facts about a process that decide how it can be traced.
pub struct ProcessFacts {
    pub(super) process: ThreadId,
    pub(super) threads: Vec<ThreadId>,
    /// The CPUs that any of its threads may use.
    pub(super) cpus: Cpus,
    pub(super) in_container: bool,
    /// Whether we have the right to trace all that runs beside it.
    pub(super) may_trace_cpus: bool,
}

impl ProcessFacts {
    /// Looks at a process that has these threads.
    pub fn of(process: ThreadId, threads: &[ThreadId]) -> Self {
        let namespace = threads.iter().find_map(|thread| fs::read_link(format!("/proc/{thread}/ns/pid")).ok());
        let cpus: Cpus = threads.iter().filter_map(|&thread| affinity(thread)).flat_map(|cpus| cpus.0).collect();
        let may_trace_cpus = cpus.iter().next().is_some_and(|cpu| PerfEvent::sideband(cpu).is_ok());
        Self {
            process,
            threads: threads.to_vec(),
            cpus,
            may_trace_cpus,
            in_container: namespace.is_some_and(|name| name.as_os_str() != INITIAL_PID_NAMESPACE),
        }
    }
}

/// Chooses how several threads will share the sinks, and adds to `words` the options that they need.
pub fn choose_sharing(
    pmu: &Pmu,
    words: &mut ConfigWords,
    routes: &Routes,
    options: &TraceOptions,
    subject: &ProcessFacts,
) -> Result<Sharing, TraceError> {
    let plain_words = *words;
    let mut enable_thread_ids = || {
        if subject.in_container { Err(Limitation::PidNamespace) } else { pmu.enable_thread_ids(words, &routes.cpus()) }
    };
    if options.scope == Scope::Cpu {
        return enable_thread_ids().map(|()| Sharing::PerCpu).map_err(TraceError::NoCpuScope);
    }
    let mut tell_apart = || match options.timestamps {
        Some(false) => Err(Limitation::TimestampsOff),
        _ if routes.shares_etb() => Err(Limitation::SharedEtb),
        _ => enable_thread_ids(),
    };
    let sharing = match options.mode {
        Some(Mode::Exact) => Sharing::Exact,
        _ if routes.shared().is_empty() => Sharing::PrivateSinks,
        Some(Mode::Parallel) => {
            tell_apart().map_err(TraceError::NoParallelMode)?;
            Sharing::Parallel
        }
        None => match tell_apart().and_then(|()| allows_excerpt(pmu, routes, options, subject)) {
            Ok(()) => Sharing::PerCpuExcerpt,
            Err(reason) => Sharing::ExactBecause(reason),
        },
    };
    if matches!(sharing, Sharing::Exact | Sharing::ExactBecause(_) | Sharing::PrivateSinks) {
        // An attempt to name the threads may have got halfway.
        *words = plain_words;
        // Without timestamps, going back says that nothing orders the threads.
        if options.timestamps.is_none() {
            let _ = pmu.enable_timestamps(words, &routes.cpus());
        }
    }
    Ok(sharing)
}

/// Fails with the reason why tracing whole CPUs is not allowed, or would lose trace.
fn allows_excerpt(
    pmu: &Pmu,
    routes: &Routes,
    options: &TraceOptions,
    subject: &ProcessFacts,
) -> Result<(), Limitation> {
    let speculates = |tracer: &Protocol| matches!(tracer, Protocol::Etm4(config) if config.max_speculation() > 0);
    if routes.sinks.values().any(|sink| SinkKind::of(sink) != SinkKind::Etr) {
        Err(Limitation::NotAnEtr)
    } else if !subject.may_trace_cpus {
        Err(Limitation::Unprivileged)
    } else if !options.filter.is_empty() {
        Err(Limitation::Filtered)
    } else if options.kernel {
        Err(Limitation::KernelTraced)
    } else if pmu.tracers.values().any(speculates) {
        Err(Limitation::Speculation)
    } else {
        Ok(())
    }
}

/// Returns the CPU on which threads are to take turns. The first tends to take the interrupts.
pub fn one_of(cpus: &Cpus) -> Cpus {
    cpus.iter().last().into_iter().collect()
}

/// Returns the CPUs to keep the process to, or `None` if it can be traced wherever it may run.
pub fn choose_cpus(
    pmu: &Pmu,
    routes: &Routes,
    options: &TraceOptions,
    subject: &ProcessFacts,
) -> Result<Option<Cpus>, TraceError> {
    let (wanted, reachable) = (options.cpus.as_ref().unwrap_or(&subject.cpus), routes.cpus());
    let (usable, missed) = (wanted.and(&reachable), wanted.without(&reachable));
    if options.mode == Some(Mode::Exact) && !usable.is_empty() && (missed.is_empty() || options.cpus.is_none()) {
        return Ok(Some(one_of(&usable)));
    } else if routes.traceable(wanted) != *wanted {
        return Err(routes.refusal(pmu, wanted, options.sink.as_deref()));
    }
    // An event that follows a thread would spend the trace IDs on the first CPUs, wherever the thread may run.
    let has_ids_for_all = routes.traceable(&reachable) == reachable;
    Ok(if has_ids_for_all { options.cpus.clone() } else { Some(usable) })
}
