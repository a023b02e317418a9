//! The options that only some tracers have. The kernel would ignore them on the others, or fail at each time slice.

use etmdb_decode::Protocol;

use super::filter::Filter;
use crate::board::trace::discovery::Pmu;
use crate::board::trace::error::TraceError;
use crate::board::trace::event::ConfigWords;
use crate::{Cpus, Scope, TraceOptions};

/// The most address ranges that the kernel takes.
const MOST_RANGES: usize = 8;

/// Refuses options that no machine can meet together.
pub fn check_together(options: &TraceOptions) -> Result<(), TraceError> {
    let is_cpu_scope = options.scope == Scope::Cpu;
    if is_cpu_scope && !options.filter.is_empty() {
        Err(TraceError::FilterWithCpuScope)
    } else if options.kernel && !options.filter.is_empty() {
        Err(TraceError::FilterWithKernel)
    } else if is_cpu_scope && options.timestamps == Some(false) {
        Err(TraceError::CpuScopeWithoutTimestamps)
    } else {
        Ok(())
    }
}

/// Adds to `words` what `options` asks for, if the tracers of all of `cpus` can do it.
pub fn turn_on(
    pmu: &Pmu,
    words: &mut ConfigWords,
    cpus: &Cpus,
    options: &TraceOptions,
    filter: &Filter,
) -> Result<(), TraceError> {
    let require = |option: &'static str, feature: &str, has: &dyn Fn(u32, &Protocol) -> bool| {
        let able: Cpus = cpus.iter().filter(|cpu| pmu.tracers.get(cpu).is_some_and(|t| has(*cpu, t))).collect();
        let unable = cpus.without(&able);
        if unable.is_empty() {
            Ok(())
        } else {
            Err(TraceError::MissingFeature { option, feature: feature.into(), unable, able })
        }
    };
    for (cpu, tracer) in pmu.tracers.iter().filter(|&(&cpu, _)| cpus.contains(cpu)) {
        if let Some(setting) = tracer.unsupported() {
            return Err(TraceError::UnreadableSetting { cpu: *cpu, setting });
        }
    }
    if options.cycles {
        // TRCIDR0.TRCCCI
        require("cycles=on", "cycle counts", &|_, t| !matches!(t, Protocol::Etm4(c) if c.trcidr0 & 1 << 7 == 0))?;
        pmu.set(words, "cycacc", 1)?;
    }
    if options.return_stack {
        require("retstack=on", "a return stack", &|_, tracer| match tracer {
            // TRCIDR0.RETSTACK
            Protocol::Etm4(config) => config.trcidr0 & 1 << 9 != 0,
            Protocol::Etm3(config) => config.etmccer & 1 << 23 != 0,
        })?;
        pmu.set(words, "retstack", 1)?;
    }
    let ranges = filter.range_count();
    let room = |cpu| pmu.comparator_pairs.get(&cpu).map_or(0, |&pairs| pairs as usize).min(MOST_RANGES);
    let (option, comparators) = match ranges {
        0 | 1 => ("filter=", "address comparators".into()),
        _ => ("filter=, or with fewer names", format!("the comparators for {ranges} address ranges")),
    };
    require(option, &comparators, &|cpu, _| room(cpu) >= ranges)
}

/// Describes for the user what the options do to the trace.
pub fn describe(options: &TraceOptions, cpus: &Cpus) -> Vec<String> {
    let notes = [
        (options.scope == Scope::Cpu).then(|| {
            let others = "To see other processes, use `record save` and then `etmdb replay --pid`.";
            format!("Scope: all that runs on {}. {others}", cpus.named())
        }),
        options.kernel.then(|| "The kernel is traced too. There is a gap wherever tracing stops inside it.".into()),
        options.cycles.then(|| "Cycle counts are in `maint btrace packet-history`.".into()),
        options.return_stack.then(|| "The tracer's return stack is on.".into()),
        (!options.filter.is_empty()).then(|| format!("Filter: {}. All else is a gap.", options.filter.join(", "))),
    ];
    notes.into_iter().flatten().collect()
}
