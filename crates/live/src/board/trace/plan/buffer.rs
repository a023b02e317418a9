//! Finds the largest buffer that the driver and the limit on locked memory allow, and says how to keep more history.

use std::thread;
use std::time::Duration;

use etmdb_core::ThreadId;
use nix::errno::Errno;

use super::request::TracePlan;
use super::sharing::Sharing;
use crate::TraceOptions;
use crate::board::trace::discovery::probe::on_cpu;
use crate::board::trace::discovery::{SinkKind, sinks};
use crate::board::trace::error::{LOCKED_MEMORY_ADVICE, TraceError};
use crate::board::trace::event::{OpenFailure, PerfEvent, Ring, smallest_buffer};

const DEFAULT: u64 = TraceOptions::DEFAULT_BUFFER_SIZE;
const CONTIGUOUS_MEMORY_ADVICE: &str = "give the kernel more contiguous memory, with the boot option cma=";

/// Gives the kernel time to free the buffers of closed events. Until then an ETR's buffer takes up contiguous memory,
/// and the next events of the same thread would get it in place of their own.
pub fn wait_for_buffer_release() {
    thread::sleep(Duration::from_millis(20));
}

/// Calls `map` with smaller and smaller buffers until one fits. The allowance of locked memory is shared with the
/// user's other processes, so only trying shows what does.
pub fn fit<T>(
    request: &mut TracePlan,
    warnings: &mut Vec<String>,
    map: impl Fn(&TracePlan) -> Result<T, OpenFailure>,
) -> Result<T, TraceError> {
    // The user hears only of getting less than they named, or than one thread would have had.
    let asked = request.size;
    let promised = if request.options.buffer_size.is_some() { asked } else { DEFAULT };
    fit_etr(request);
    let offered = request.size;
    let mapped = loop {
        match map(request) {
            Ok(mapped) => break mapped,
            Err(OpenFailure::MapAux(Errno::EPERM) | OpenFailure::MapRecords(Errno::EPERM))
                if request.options.buffer_size.is_none() && request.size > smallest_buffer() =>
            {
                request.size /= 2;
            }
            Err(failure) => {
                let error = request.explain(failure);
                request.size = asked;
                return Err(error);
            }
        }
    };
    if request.size < offered.min(promised) {
        warnings.push(format!(
            "The trace buffer is {} KiB instead of {} KiB, to fit the limit on locked memory. For a longer history, \
             {LOCKED_MEMORY_ADVICE}.",
            request.size >> 10,
            offered.min(promised) >> 10
        ));
    } else if request.effective_size() < promised {
        warnings.push(shortfall(request.effective_size(), promised));
    }
    Ok(mapped)
}

/// Returns the warning that an ETR has a smaller buffer than was wanted.
pub fn shortfall(given: u64, wanted: u64) -> String {
    format!(
        "The trace buffer is {} KiB instead of {} KiB, which the ETR's driver could not allocate. For a longer \
         history, {CONTIGUOUS_MEMORY_ADVICE}.",
        given >> 10,
        wanted >> 10
    )
}

/// Halves the request's size until the ETRs get all of it, or it is down to the default. A driver that cannot allocate
/// the size asked for takes 1 MiB without a word, so half may well get more.
fn fit_etr(request: &mut TracePlan) {
    request.etr_limit = None;
    while let Some(given) = try_etrs(request) {
        let is_large = request.size > DEFAULT;
        if is_large {
            wait_for_buffer_release();
        }
        if given >= request.size {
            return;
        } else if !is_large {
            request.etr_limit = Some(given);
            return;
        }
        request.size /= 2;
        request.etr_limit = Some(request.size);
    }
}

/// Starts each ETR with a buffer of the request's size. Returns the least that one got, if there is any to ask.
fn try_etrs(request: &TracePlan) -> Option<u64> {
    let mut etrs = request.routes.by_sink();
    etrs.retain(|sink, _| SinkKind::of(sink) == SinkKind::Etr);
    // They are all held at once, as the real events will hold them.
    let mut rings = Vec::new();
    for (sink, cpus) in etrs {
        let start = |cpu| {
            let event = PerfEvent::open(request.ring_config(cpu), ThreadId(0), Some(cpu)).ok()?;
            let ring = Ring::map(event, request.area(cpu)).ok()?;
            ring.event.enable().and_then(|()| ring.event.disable()).ok()?;
            Some((ring, sinks::capacity(sink)?))
        };
        let first_usable = cpus.iter().find_map(|cpu| on_cpu(cpu, || start(cpu)));
        rings.push(first_usable??);
    }
    rings.iter().map(|&(_, given)| given).min()
}

/// Says what a sink with a memory of its own holds, where that is less than the buffer.
pub fn describe_sink(request: &TracePlan) -> Option<String> {
    let (sink, size) = smallest_own_memory(request).filter(|&(_, size)| size < request.size)?;
    Some(format!("{sink} itself holds {}kB, which is all that is kept of one time slice.", size >> 10))
}

/// Returns the sink that has the smallest memory of its own, and its size. An ETR and a TRBE have none.
fn smallest_own_memory(request: &TracePlan) -> Option<(&str, u64)> {
    let has_memory = |sink: &&str| !matches!(SinkKind::of(sink), SinkKind::Etr | SinkKind::Trbe);
    let sinks = request.routes.by_sink().into_keys().filter(has_memory);
    sinks.filter_map(|sink| Some((sink, sinks::capacity(sink)?))).min_by_key(|&(_, size)| size)
}

/// Says how to keep more history. `longest_chunk` is the most bytes that a sink has delivered at once.
pub fn wrap_advice(request: &TracePlan, longest_chunk: u64) -> String {
    let kib = request.effective_size() >> 10;
    let filled = smallest_own_memory(request).filter(|&(_, size)| size <= longest_chunk);
    let advice = if let Some((sink, size)) = filled {
        let cure = match request.pmu.sinks.keys().find(|sink| SinkKind::of(sink) == SinkKind::Etr) {
            Some(etr) => format!("use an ETR: record btrace etm sink={etr}"),
            None => "trace less, with filter= or retstack=on, or stop more often".into(),
        };
        format!("{sink} holds only {}kB at a time, whatever the buffer's size. To keep more, {cure}.", size >> 10)
    } else if request.etr_limit.is_some() {
        format!("The ETR's driver gives no more than {kib}kB. To keep more, {CONTIGUOUS_MEMORY_ADVICE}.")
    } else {
        format!("To keep more, raise buffer-size (now {kib}kB): record btrace etm buffer-size=N.")
    };
    match request.sharing {
        Sharing::PerCpuExcerpt if request.has_threads => {
            advice + " Other processes take room in the buffer too, which they do not with mode=exact."
        }
        _ => advice,
    }
}
