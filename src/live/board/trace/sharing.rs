//! Chooses the CPUs on which a process's threads may run, and how their trace is told apart there.

use std::fs;

use gdbstub_target::{Error, Result, ThreadId};

use super::pins::affinity;
use super::pmu::{ConfigWords, Pmu};
use super::routes::Routes;
use crate::live::{Cpus, Mode, Scope, TraceOptions};

/// What `/proc/PID/ns/pid` leads to outside any container.
const INITIAL_PID_NAMESPACE: &str = "pid:[4026531836]";

/// How several threads are traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// No two CPUs have the same sink.
    Private,
    /// The threads take turns on one CPU.
    Exact,
    /// Context IDs tell the threads apart in a sink, and timestamps order a thread's moves between CPUs.
    Parallel,
    /// The same, but the tracers stay on whatever their CPUs run.
    Wide,
    /// Only one thread can be traced, for this reason.
    Impossible(&'static str),
    /// Only one thread is traced, because the kernel refused what more would take.
    Lacking,
}

impl Sharing {
    pub fn is_for_one(self) -> bool {
        matches!(self, Self::Impossible(_) | Self::Lacking)
    }
}

/// What matters of the process.
pub struct Subject {
    pub(super) process: ThreadId,
    pub(super) threads: Vec<ThreadId>,
    /// The CPUs that any of its threads may use.
    pub(super) cpus: Cpus,
    pub(super) in_container: bool,
}

impl Subject {
    pub fn of(process: ThreadId, threads: &[ThreadId]) -> Self {
        let namespace = threads.iter().find_map(|thread| fs::read_link(format!("/proc/{thread}/ns/pid")).ok());
        Self {
            process,
            threads: threads.to_vec(),
            cpus: threads.iter().filter_map(|&thread| affinity(thread)).flat_map(|cpus| cpus.0).collect(),
            in_container: namespace.is_some_and(|name| name.as_os_str() != INITIAL_PID_NAMESPACE),
        }
    }
}

pub fn needs_exact(reason: &str) -> String {
    format!(
        "threads that share a sink cannot be told apart, because {reason}. With mode=exact (--mode exact) they take \
         turns on one CPU instead"
    )
}

/// Also adds to `words` what several threads need.
pub fn choose_sharing(
    pmu: &Pmu,
    words: &mut ConfigWords,
    routes: &Routes,
    options: &TraceOptions,
    subject: &Subject,
) -> Result<Sharing> {
    let mut name_threads = || match subject.in_container {
        true => Err("the kernel gives no context IDs inside a PID namespace"),
        false => pmu.name_threads(words, &routes.cpus()),
    };
    if options.scope == Scope::Cpu {
        let refusal = |reason| format!("scope=cpu cannot tell threads apart, because {reason}. Use scope=thread");
        return name_threads().map(|()| Sharing::Wide).map_err(|reason| Error::Failed(refusal(reason)));
    }
    let sharing = match options.mode {
        Some(Mode::Exact) => Sharing::Exact,
        _ if routes.shared().is_empty() => Sharing::Private,
        _ if options.timestamps == Some(false) => Sharing::Impossible("timestamps are off"),
        _ if routes.shares_etb() => Sharing::Impossible("an ETB's driver can misplace the trace of several CPUs"),
        _ => name_threads().map_or_else(Sharing::Impossible, |()| Sharing::Parallel),
    };
    match sharing {
        Sharing::Impossible(reason) if subject.threads.len() > 1 || options.mode.is_some() => {
            return Err(Error::Failed(needs_exact(reason)));
        }
        // Without them, going back says that nothing orders the threads.
        Sharing::Exact | Sharing::Private if options.timestamps.is_none() => {
            let _ = pmu.keep_time(words, &routes.cpus());
        }
        _ => {}
    }
    Ok(sharing)
}

/// The CPUs to keep the process to, or `None` if it can be traced wherever it may run.
pub fn choose_cpus(pmu: &Pmu, routes: &Routes, options: &TraceOptions, subject: &Subject) -> Result<Option<Cpus>> {
    let (wanted, reachable) = (options.cpus.as_ref().unwrap_or(&subject.cpus), routes.cpus());
    let (usable, missed) = (wanted.and(&reachable), wanted.without(&reachable));
    if options.mode == Some(Mode::Exact) && !usable.is_empty() && (missed.is_empty() || options.cpus.is_none()) {
        // The first CPU tends to take the interrupts.
        return Ok(Some(usable.iter().last().into_iter().collect()));
    } else if routes.traceable(wanted) != *wanted {
        return Err(routes.refusal(pmu, wanted, options.sink.as_deref()));
    }
    // An event that follows a thread would spend the trace IDs on the first CPUs, wherever the thread may run.
    let has_ids_for_all = routes.traceable(&reachable) == reachable;
    Ok(if has_ids_for_all { options.cpus.clone() } else { Some(usable) })
}
