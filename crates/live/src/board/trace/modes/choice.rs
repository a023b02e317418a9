//! Chooses the mode that suits a request and a number of threads.

use etmdb_core::ThreadId;

use super::mode::TraceMode;
use super::per_cpu::PerCpu;
use super::per_cpu_excerpt::PerCpuExcerpt;
use super::per_thread::PerThread;
use super::per_thread_per_cpu::PerThreadPerCpu;
use crate::Result;
use crate::board::trace::plan::{Sharing, TracePlan, wait_for_buffer_release};

/// Opens the events of the mode that suits the request and the threads. Warns of a mode that the user did not ask for.
pub fn open(threads: &[ThreadId], request: &mut TracePlan, warnings: &mut Vec<String>) -> Result<Box<dyn TraceMode>> {
    request.prepare(threads.len());
    if request.has_threads && request.sharing == Sharing::PerCpuExcerpt {
        let mut own_warnings = Vec::new();
        match PerCpuExcerpt::open(threads, request, &mut own_warnings) {
            Ok(mode) => {
                warnings.extend(own_warnings);
                return Ok(Box::new(mode));
            }
            Err(reason) => request.sharing = Sharing::ExactBecause(reason),
        }
        wait_for_buffer_release();
        request.prepare(threads.len());
    }
    if request.has_threads
        && let Sharing::ExactBecause(reason) = request.sharing
        && let Some(cpus) = &request.pinned
    {
        warnings.push(format!(
            "The threads take turns on {} (mode=exact), which changes their timing. In parallel they could lose \
             trace, because {reason}. To run them in parallel all the same, use mode=parallel.",
            cpus.named()
        ));
    }
    let can_roam = !request.has_threads && request.pinned.is_none() && request.routes.is_uniform();
    Ok(match threads {
        _ if request.sharing == Sharing::PerCpu => Box::new(PerCpu::open(threads, request, warnings)?),
        [first, ..] if can_roam || request.sharing == Sharing::OneThread => {
            Box::new(PerThread::open(*first, request, warnings)?)
        }
        _ => Box::new(PerThreadPerCpu::open(threads, request, warnings)?),
    })
}
