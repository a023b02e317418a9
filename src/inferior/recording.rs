//! From a stopped process to the entries of a journal, and from those to a recording.

use std::collections::BTreeMap;

use etmdb_capture::{Entry, Journal, ProcessFacts, Recording};
use etmdb_core::{Address, Stop, StopReason, ThreadId};
use etmdb_live::{Process, TraceSetup};

use super::final_core;

/// Returns the trace and the system calls that have not been taken, and where each traced thread is now. It also brings
/// `setup` up to date.
pub fn take_entries(process: &mut dyn Process, setup: Option<&mut TraceSetup>) -> Vec<Entry> {
    let mut entries = process.take_trace();
    entries.extend(process.take_syscalls());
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

/// Returns how many bytes the history of a recording may take, given the size that the user has `chosen`.
pub fn history_limit(chosen: Option<u64>, setup: Option<&TraceSetup>) -> u64 {
    const DEFAULT: u64 = 256 << 20;
    /// This is enough for some billions of instructions.
    const DEFAULT_WITH_EPOCHS: u64 = 1 << 30;
    let default = match setup {
        Some(TraceSetup { has_epochs: true, board_memory, .. }) => {
            board_memory.map_or(DEFAULT_WITH_EPOCHS, |memory| DEFAULT_WITH_EPOCHS.min(memory / 4))
        }
        _ => DEFAULT,
    };
    chosen.unwrap_or(default.max(setup.map_or(0, |setup| setup.buffer_size.saturating_mul(4))))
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

/// Returns all of a recording but the core's memory. `stop` is why the process is stopped, or how it ended.
///
/// Unless it is to be `with_values`, it has none of the process's registers and memory, past or present.
pub fn recording_of(
    process: &mut dyn Process,
    setup: &TraceSetup,
    journal: &Journal,
    stop: Stop,
    with_values: bool,
) -> Recording {
    let threads = process.threads();
    let named = process.exited_threads().iter().chain(&threads);
    let thread_names: BTreeMap<_, _> = named.map(|thread| (thread.id, thread.name.clone())).collect();
    let pid = process.id();
    let mut journal = journal.clone();
    update_facts(process, &mut journal.facts);

    let name = thread_names.get(&ThreadId(pid)).cloned().unwrap_or_default();
    let core = if !with_values {
        journal.drop_values();
        None
    } else if matches!(stop.reason, StopReason::Exited(_) | StopReason::Killed(_)) {
        final_core::before_exit(process, &journal, name)
    } else {
        final_core::at_stop(process, &journal, stop, name)
    };
    let (core, core_memory) = core.unzip();
    Recording {
        journal,
        source: setup.source.clone(),
        pid,
        program: process.executable(),
        thread_names,
        libraries: process.libraries().unwrap_or_default().libraries,
        end: Some(stop),
        core,
        core_memory,
        kept_from_cores: process.kept_from_cores(),
    }
}
