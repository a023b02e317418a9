//! From a stopped process to the entries of a journal, and from those to a recording.

use std::collections::BTreeMap;

use etmdb_capture::{Class, CoreSource, Entry, Journal, ProcessFacts, Recording};
use etmdb_core::{Address, Stop, StopReason, ThreadId};
use etmdb_live::{Process, TraceSetup};

/// Returns the trace since the last stop, and where each traced thread is now. It also brings `setup` up to date.
pub fn take_entries(process: &mut dyn Process, setup: Option<&mut TraceSetup>) -> Vec<Entry> {
    let mut entries = process.take_trace();
    let Some(setup) = setup else { return entries };
    if let Some(current) = process.trace_setup() {
        *setup = current;
    }
    let (code, pc) = (process.code(), process.architecture().pc());
    for thread in process.threads().into_iter().map(|thread| thread.id).filter(|&id| setup.traces(id)) {
        let pc = process.registers(thread).ok().and_then(|registers| registers.get_u64(pc));
        entries.extend(pc.map(|pc| Entry::Stop { thread, pc: Address(pc), code: code.clone() }));
    }
    entries
}

/// Brings `facts` up to date. What a process that has ended can no longer say stays as it was.
pub fn update_facts(process: &mut dyn Process, facts: &mut ProcessFacts) {
    if let Ok(auxv) = process.auxv()
        && !auxv.is_empty()
    {
        facts.auxv = auxv;
    }
    facts.system_registers.extend(process.system_registers());
    facts.unstable = process.unstable_memory();
}

/// Returns all of a recording but the memory. `stop` is why the process is stopped, or how it ended.
pub fn recording_of(
    process: &mut dyn Process,
    setup: &TraceSetup,
    journal: &Journal,
    stop: Stop,
    with_core: bool,
) -> Recording {
    let mut threads = process.threads();
    threads.sort_by_key(|thread| thread.id != stop.thread);
    let named = process.exited_threads().iter().chain(&threads);
    let thread_names: BTreeMap<_, _> = named.map(|thread| (thread.id, thread.name.clone())).collect();
    let pid = process.id();

    if !with_core {
        threads.clear();
    }
    let class = Class::of(process.architecture());
    let threads = threads.iter().filter_map(|thread| Some((thread.id, process.registers(thread.id).ok()?)));
    let threads: Vec<_> = threads.filter(|(_, registers)| CoreSource::can_hold(class, registers)).collect();
    let signal = match (stop.reason, threads.first()) {
        (StopReason::Signal(signal), Some((first, _))) if *first == stop.thread => Some(signal),
        _ => None,
    };
    let core = (!threads.is_empty()).then(|| CoreSource {
        class,
        pid,
        name: thread_names.get(&ThreadId(pid)).cloned().unwrap_or_default(),
        threads,
        signal,
        signal_info: signal.and_then(|_| process.signal_info(stop.thread).ok()),
        auxv: process.auxv().unwrap_or_default(),
        areas: process.areas(),
    });
    let mut journal = journal.clone();
    update_facts(process, &mut journal.facts);
    Recording {
        journal,
        source: setup.source.clone(),
        pid,
        program: process.executable(),
        thread_names,
        libraries: process.libraries().unwrap_or_default().libraries,
        end: Some(stop),
        core,
        unstable: process.unstable_memory(),
    }
}
