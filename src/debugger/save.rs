//! From a stopped process to the entries of a journal, and from those to a recording.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;

use etmdb_capture::{CoreSource, Destination, Entry, Journal, Recording};
use etmdb_core::progress::Progress;
use etmdb_core::{Address, Architecture, Stop, StopReason, ThreadId};
use etmdb_live::{Process, TraceSetup};
use gdbstub_target::{Error, Result};

use super::saving::Saving;
use super::{Debugger, Subject, failure};
use crate::report::Plain;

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

/// All of a recording but the memory. `stop` is why the process is stopped, or how it ended.
pub fn recording_of(
    process: &mut dyn Process,
    setup: &TraceSetup,
    journal: &Journal,
    stop: Stop,
    with_core: bool,
) -> Recording {
    let mut threads = process.threads();
    threads.sort_by_key(|thread| thread.id != stop.thread);
    let named = process.departed_threads().iter().chain(&threads);
    let thread_names: BTreeMap<_, _> = named.map(|thread| (thread.id, thread.name.clone())).collect();
    let pid = process.id();

    let threads = threads.iter().filter(|_| with_core);
    let is_32_bit = process.architecture() == Architecture::Arm;
    let threads = threads.filter_map(|thread| Some((thread.id, process.registers(thread.id).ok()?)));
    let threads: Vec<_> = threads.filter(|(_, registers)| CoreSource::can_hold(is_32_bit, registers)).collect();
    let signal = if let StopReason::Signal(signal) = stop.reason { Some(signal) } else { None };
    let signal = signal.filter(|_| threads.first().is_some_and(|(first, _)| *first == stop.thread));
    let core = (!threads.is_empty()).then(|| CoreSource {
        is_32_bit,
        pid,
        name: thread_names.get(&ThreadId(pid)).cloned().unwrap_or_default(),
        threads,
        signal,
        signal_info: signal.and_then(|_| process.signal_info(stop.thread).ok()),
        auxv: process.auxv().unwrap_or_default(),
        areas: process.areas(),
    });
    Recording {
        journal: journal.clone(),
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

impl Debugger {
    pub(super) fn record_save(&mut self, thread: ThreadId, file: &str) -> Result<String> {
        self.begin_save(thread, file)?;
        let mut progress = Progress::new("Saving", None);
        loop {
            match self.save_some()? {
                Saved::Part(bytes) => progress.advance(bytes),
                Saved::All(message) => return Ok(message),
            }
        }
    }

    pub(super) fn begin_save(&mut self, thread: ThreadId, file: &str) -> Result<()> {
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
        let stop = end.unwrap_or(match live.signal.get() {
            Some((thread, signal)) => Stop { thread, reason: StopReason::Signal(signal) },
            None => Stop { thread, reason: StopReason::Stepped },
        });
        let destination = Destination::new(in_home.as_deref().unwrap_or(Path::new(file))).map_err(on_this_host)?;
        let recording = recording_of(&mut *live.process, setup, self.histories.journal(), stop, end.is_none());
        let message = format!(
            "Saved the history{} to {} on {}, where the server runs. Open it with `etmdb replay`.\n",
            if recording.core.is_some() { " and a core" } else { "" },
            Plain(destination.path.display()),
            host()
        );
        self.client.saving = Some((Saving::start(recording, destination)?, message));
        Ok(())
    }

    /// Goes on for a moment with the save that was begun.
    pub(super) fn save_some(&mut self) -> Result<Saved> {
        let (saving, message) = self.client.saving.take().ok_or_else(|| failure("Nothing is being saved."))?;
        match saving.go_on(&mut |address, buffer| self.subject.read_memory(address, buffer)) {
            ControlFlow::Continue((saving, bytes)) => {
                self.client.saving = Some((saving, message));
                Ok(Saved::Part(bytes))
            }
            ControlFlow::Break(result) => result.map(|()| Saved::All(message)).map_err(on_this_host),
        }
    }

    /// Says what became of the file, which may have been finished just in time.
    pub(super) fn abandon_save(&mut self) -> String {
        match self.client.saving.take() {
            Some((mut saving, message)) => match saving.end() {
                Ok(()) => message,
                Err(_) => "Nothing was saved, and no file was changed.\n".into(),
            },
            None => String::new(),
        }
    }
}

pub(super) enum Saved {
    /// This many more bytes.
    Part(u64),
    /// With what to tell the user.
    All(String),
}

fn host() -> String {
    Plain(nix::unistd::gethostname().unwrap_or_default().display()).to_string()
}

fn on_this_host(error: anyhow::Error) -> Error {
    failure(format!("On {}, where the server runs: {}", host(), Plain(error)))
}
