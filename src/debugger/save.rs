//! From a stopped process to the entries of a journal, and from those to a recording.

use std::path::Path;

use gdbstub_target::{Architecture, Result, Stop, StopReason, ThreadId};

use super::{Debugger, Subject, failure};
use crate::capture::{CoreSource, Destination, Entry, Journal, Recording};
use crate::image::Address;
use crate::live::{Process, TraceSetup};
use crate::report::Plain;

/// The trace since the last stop, and where each traced thread is now.
pub fn take_entries(process: &mut dyn Process, setup: Option<&TraceSetup>) -> Vec<Entry> {
    let mut entries = process.take_trace();
    let Some(setup) = setup else { return entries };
    let (code, pc) = (process.code(), process.architecture().pc());
    for thread in process.threads().into_iter().map(|thread| thread.id).filter(|&id| setup.traces(id)) {
        let pc = process.registers(thread).ok().and_then(|registers| registers.get_u64(pc));
        entries.extend(pc.map(|pc| Entry::Stop { thread, pc: Address(pc), code: code.clone() }));
    }
    entries
}

/// `stop` is why the process is stopped, or how it ended. Returns whether a core was saved too.
pub fn save(
    process: &mut dyn Process,
    setup: &TraceSetup,
    journal: &Journal,
    stop: Stop,
    destination: &Destination,
    with_core: bool,
) -> anyhow::Result<bool> {
    let mut threads = process.threads();
    threads.sort_by_key(|thread| thread.id != stop.thread);
    let named = process.departed_threads().iter().chain(&threads);
    let thread_names = named.map(|thread| (thread.id, thread.name.clone())).collect();
    let recording = Recording {
        journal,
        source: &setup.source,
        pid: process.id(),
        program: process.executable(),
        thread_names,
        libraries: process.libraries().unwrap_or_default().libraries,
        end: Some(stop),
    };
    let name = recording.thread_names.get(&ThreadId(recording.pid)).cloned().unwrap_or_default();
    let threads = threads.iter().filter(|_| with_core);
    let threads: Vec<_> = threads.filter_map(|thread| Some((thread.id, process.registers(thread.id).ok()?))).collect();
    if threads.is_empty() {
        return recording.save(destination, None).map(|()| false);
    }
    let signal = if let StopReason::Signal(signal) = stop.reason { Some(signal) } else { None };
    let core = CoreSource {
        is_32_bit: process.architecture() == Architecture::Arm,
        pid: recording.pid,
        name,
        threads,
        signal,
        signal_info: signal.and_then(|_| process.signal_info(stop.thread).ok()),
        auxv: process.auxv().unwrap_or_default(),
        areas: process.areas(),
        read: &mut |address, buffer| process.read_memory(address, buffer),
    };
    recording.save(destination, Some(core)).map(|()| true)
}

impl Debugger {
    pub(super) fn record_save(&mut self, thread: ThreadId, file: &str) -> Result<String> {
        let (live, end) = match (&mut self.subject, &mut self.ended) {
            (Subject::Live(live), _) => (live, None),
            (_, Some((live, end))) => (live, Some(*end)),
            _ => return Err(failure("This is a replay of a file: there is no live recording to save.")),
        };
        let setup = live.recording.as_ref().ok_or_else(|| failure("No recording is currently active."))?;
        let file = file.strip_prefix('"').and_then(|file| file.strip_suffix('"')).unwrap_or(file);
        if file.is_empty() {
            return Err(failure("Name the file: record save FILE. It is written where the server runs."));
        }
        let in_home = file.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        let stop = match live.signal {
            Some((thread, signal, _)) => Stop { thread, reason: StopReason::Signal(signal) },
            None => Stop { thread, reason: StopReason::Stepped },
        };
        let saved = Destination::new(in_home.as_deref().unwrap_or(Path::new(file))).and_then(|destination| {
            let journal = self.histories.journal();
            let has_core = save(&mut *live.process, setup, journal, end.unwrap_or(stop), &destination, end.is_none())?;
            Ok((destination.path, if has_core { " and a core" } else { "" }))
        });
        let host = nix::unistd::gethostname().unwrap_or_default();
        match saved {
            Ok((path, core)) => Ok(format!(
                "Saved the history{core} to {} on {}, where the server runs. Open it with `etmdb replay`.\n",
                Plain(path.display()),
                Plain(host.display())
            )),
            Err(error) => {
                Err(failure(format!("On {}, where the server runs: {}", Plain(host.display()), Plain(error))))
            }
        }
    }
}
