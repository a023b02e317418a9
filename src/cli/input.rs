//! Opens and decodes an input, and keeps the process and thread that the options choose.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, bail};
use etmdb_capture::{Capture, ContradictedFile, Order};
use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, Gap, TraceId};
use etmdb_history::{Attribution, Histories};
use etmdb_replay::{Replayer, View};

use super::arguments::Input;
use crate::inferior::{Inferior, RecordedProcess};
use crate::report::{Plain, Report, Sources, Summary, doubts};

/// Where the lines go that are for the user, and not part of the output.
type Tell = fn(&dyn Display);

pub const STANDARD_ERROR: Tell = |line| super::messages::tell(line);

/// An input, decoded.
pub struct Opened {
    pub capture: Capture,
    pub histories: Histories,
    /// The capture's chunks with all their code, even that of a wrong build.
    pub chunks_as_given: Vec<Chunk>,
    thread: Option<ThreadId>,
    tell: Tell,
}

impl Opened {
    /// Opens an input, and tells the user of the choices made and of anything missing.
    pub fn new(input: &Input) -> anyhow::Result<Self> {
        Self::telling(input, STANDARD_ERROR)
    }

    /// Does the same, with the lines for the user going to `tell`.
    pub fn telling(input: &Input, tell: Tell) -> anyhow::Result<Self> {
        Self::index(input, Self::read(input, tell)?, tell)
    }

    /// Replays the input as a debugger would, with the process of `thread`, and lends the view of that.
    pub fn examine<T>(self, thread: ThreadId, ask: impl for<'a> FnOnce(&Summary<'a>, View<'a>) -> T) -> T {
        let mut inferior = Inferior::of_file(RecordedProcess::new(&self.capture, &self.histories, thread));
        let mut replayer = Replayer::new(self.histories, thread);
        let view = replayer.view(&mut inferior);
        ask(&Summary { capture: &self.capture, histories: view.histories(), thread: self.thread }, view)
    }

    /// Does the same for a listing of every thread.
    pub fn list<T>(self, ask: impl for<'a> FnOnce(&Summary<'a>, View<'a>) -> T) -> T {
        let first =
            self.capture.recorded_process.map(ThreadId).or(self.histories.iter().next().map(|(thread, _)| thread));
        self.examine(first.unwrap_or(ThreadId(1)), ask)
    }

    /// Makes a crash report on a thread, with its last `count` calls.
    pub fn report(self, path: &Path, thread: ThreadId, count: usize, sources: &mut Sources) -> Report {
        self.examine(thread, |summary, view| Report::new(path, summary, view, thread, count, sources))
    }

    /// Reads the files. This is the first half of opening, and decodes nothing.
    pub(super) fn read(input: &Input, tell: Tell) -> anyhow::Result<Capture> {
        log::info!("reading {}", input.path.display());
        let mut capture = etmdb_capture::open(&input.path, &input.options())?;
        log::info!("decoding {} chunks of {}", capture.chunks.len(), capture.description);
        for note in &capture.notes {
            tell(&Plain(note));
        }
        if let Some(id) = input.trace_id {
            let known: BTreeSet<_> =
                capture.chunks.iter().flat_map(|chunk| chunk.tracers.iter().map(|tracer| tracer.id)).collect();
            if !known.contains(&id) {
                bail!("no source that can be decoded has the trace ID {id}: there are {}", joined(known));
            }
            match &mut capture.source_threads {
                Some(threads) => threads.retain(|&source, _| source == id),
                None => count_sources_as_threads(&mut capture, BTreeMap::from([(id, ThreadId(1))])),
            }
        }
        Ok(capture)
    }

    /// Decodes a capture into histories, which is the second half of opening.
    pub(super) fn index(input: &Input, mut capture: Capture, tell: Tell) -> anyhow::Result<Self> {
        let pid = choose_process(input, &capture)?;
        let chosen = pid.or(input.thread.and_then(|thread| capture.processes.get(&ThreadId(thread)).copied()));
        if let Order::Journal(journal) = &mut capture.order
            && chosen.is_some_and(|chosen| Some(chosen) != capture.recorded_process)
        {
            // They are the values of the recorded process alone.
            journal.drop_values();
        }
        let mut histories = decode_all(&capture, pid, input.jobs());
        if capture.guests.as_ref().is_some_and(|guests| guests.were_met()) {
            histories = decode_all(&capture, pid, input.jobs());
        }
        if histories.unattributed() > 0
            && pid.is_none()
            && histories.iter().all(|(_, history)| history.instructions() == 0)
        {
            tell(&"Nothing says which threads ran, so each trace source is shown as one thread.");
            let sources = present_sources(&capture).into_iter().zip((1..).map(ThreadId));
            count_sources_as_threads(&mut capture, sources.collect());
            histories = decode_all(&capture, None, input.jobs());
        }
        let chunks_as_given = capture.chunks.clone();
        let is_partial = pid.is_some() || input.trace_id.is_some() || histories.unattributed() > 0;
        capture.contradicted = contradicted_files(&capture, &histories, is_partial, input.jobs());
        if !capture.wrong_builds().is_empty() {
            capture.withhold_wrong_builds();
            histories = decode_all(&capture, pid, input.jobs());
        }
        if let Some(recorded) = capture.recorded_process
            && capture.source_threads.is_none()
        {
            // A recording need not list the threads of its own process that have exited.
            for (thread, _) in histories.iter() {
                capture.processes.entry(thread).or_insert(recorded);
            }
            let process = |thread| capture.processes.get(&thread).copied();
            histories.retain(|thread| pid.is_none() || process(thread) == pid);
            if chosen.is_some_and(|chosen| chosen != recorded) {
                capture.core = None;
                capture.end = None;
                capture.recorded_process = None;
            }
        }
        for doubt in doubts(&capture) {
            tell(&doubt);
        }

        let mut opened = Self { capture, histories, chunks_as_given, thread: input.thread.map(ThreadId), tell };
        if let Some(core) = &input.core {
            opened.end_at_core().with_context(|| format!("{} does not belong to this trace", core.display()))?;
        }
        opened.end_at_halt();
        if log::log_enabled!(log::Level::Info) {
            for line in opened.summary().to_string().lines() {
                log::info!("{line}");
            }
        }
        for problem in opened.summary().problems() {
            tell(&problem);
        }
        if let Some(thread) = opened.thread
            && opened.summary().threads().next().is_none()
        {
            let all = Summary { thread: None, ..opened.summary() };
            bail!(
                "thread {thread} executed nothing in this trace: there are {}",
                joined(all.threads().map(|(id, _)| all.thread_label(id)))
            );
        }
        Ok(opened)
    }

    /// Ends each thread's history at its pc in the core.
    fn end_at_core(&mut self) -> anyhow::Result<()> {
        let Some(core) = &self.capture.core else { return Ok(()) };
        for &(thread, _) in &core.threads {
            let code = self.histories.get(thread).and_then(|history| history.space_at(history.end())).cloned();
            let Some((code, pc)) = code.zip(core.pc(thread)) else { continue };
            if let Some(reason) = core.contradiction(&code) {
                bail!("{reason}. {SAME_RUN}");
            }
            let history = self.histories.thread(thread);
            let traced_pc = history.end_pc();
            history.stop_at(pc, &code);
            if history.gaps().last() != Some((history.end(), &[Gap::StopMismatch])) {
                continue;
            }
            let elsewhere = traced_pc.map_or("elsewhere".into(), |pc| format!("at {pc}"));
            let reason = format!("thread {thread} is at {pc} in the core, and its trace ends {elsewhere}");
            // Unless the trace runs to the thread's death, the core may simply be from later on.
            if self.capture.exited.contains(&thread) && thread == core.threads[0].0 {
                bail!("{reason}. {SAME_RUN}");
            }
            (self.tell)(&format_args!("There is a gap at the end: {reason}."));
        }
        Ok(())
    }

    /// Makes the state of a snapshot's halted cores the end of history, for those whose trace ends at their pc.
    fn end_at_halt(&mut self) {
        let Some(halted) = self.capture.halted.take() else { return };
        self.capture.core = halted.with_threads(|thread, pc| {
            if self.histories.get(thread).is_none_or(|history| history.instructions() == 0) {
                return false;
            }
            let is_end = self.histories.thread(thread).halt_at(pc);
            if !is_end {
                (self.tell)(&format_args!(
                    "The registers of thread {thread} are not used: it halted at {pc}, and its trace does not end there."
                ));
            }
            is_end
        });
    }

    /// Leaves only the process of the thread that a replay starts in, and returns that thread.
    pub fn choose_for_replay(&mut self) -> anyhow::Result<ThreadId> {
        if let Some(recorded) = self.capture.recorded_process {
            self.histories.retain(|thread| self.capture.processes.get(&thread).is_none_or(|&pid| pid == recorded));
        }
        let summary = self.summary();
        let Some((busiest, _)) = summary.threads().max_by_key(|(_, history)| history.instructions()) else {
            bail!("there is nothing to replay");
        };
        let can_show = |&id: &ThreadId| self.capture.core.is_some() || summary.threads().any(|(ran, _)| ran == id);
        let signalled =
            if self.thread.is_none() { self.capture.end.map(|stop| stop.thread).filter(can_show) } else { None };
        let thread = signalled.unwrap_or(busiest);
        let process = |thread| self.capture.processes.get(&thread);
        if signalled.is_none() && summary.threads().count() > 1 {
            let option = if summary.threads().all(|(id, _)| process(id) == process(thread)) { "" } else { " or --pid" };
            let label = summary.thread_label(thread);
            (self.tell)(&format_args!(
                "Selecting thread {label}, which ran the most. Choose another with --thread{option}."
            ));
        }
        if self.capture.core.is_none() {
            self.histories.retain(|other| process(other) == process(thread));
        }
        Ok(thread)
    }

    pub fn summary(&self) -> Summary<'_> {
        Summary { capture: &self.capture, histories: &self.histories, thread: self.thread }
    }
}

/// Decodes every chunk. For concurrent trace, only the threads of `pid` are kept, if it is given.
fn decode_all(capture: &Capture, pid: Option<u32>, jobs: NonZeroUsize) -> Histories {
    let mut histories =
        Histories::new(capture.source_threads.clone().map_or(Attribution::ByContext, Attribution::BySource))
            .with_jobs(jobs);
    match (&capture.order, &capture.source_threads) {
        (Order::Concurrent(periods), None) => {
            let wanted = |thread| pid.is_none_or(|pid| capture.processes.get(&thread) == Some(&pid));
            histories.append_concurrent(&capture.chunks, periods, wanted);
        }
        (Order::Journal(journal), None) => histories.replay(journal),
        _ => histories.append(&capture.chunks),
    }
    histories
}

/// Judges each file by the whole trace. `histories` holds all of that unless it `is_partial`.
fn contradicted_files(
    capture: &Capture,
    histories: &Histories,
    is_partial: bool,
    jobs: NonZeroUsize,
) -> Vec<ContradictedFile> {
    if !is_partial || !histories.has_contradictions() {
        return histories.contradicted_files(capture);
    }
    let sources = present_sources(capture).into_iter().zip((1..).map(ThreadId));
    let mut whole = Histories::new(Attribution::BySource(sources.collect())).with_jobs(jobs);
    whole.append(&capture.chunks);
    whole.contradicted_files(capture)
}

/// Shows each of these trace sources as one thread, whatever ran on it.
fn count_sources_as_threads(capture: &mut Capture, sources: BTreeMap<TraceId, ThreadId>) {
    capture.thread_names = sources.iter().map(|(id, &thread)| (thread, format!("trace ID {id}"))).collect();
    capture.processes.clear();
    capture.core = None;
    capture.end = None;
    capture.source_threads = Some(sources);
}

/// Returns the sources that have any trace.
pub fn present_sources(capture: &Capture) -> BTreeSet<TraceId> {
    let present = capture.chunks.iter().flat_map(|chunk| {
        etmdb_decode::sources_in(chunk).into_keys().filter(|&id| chunk.tracers.iter().any(|tracer| tracer.id == id))
    });
    present.collect()
}

const SAME_RUN: &str = "Give --core the core of the run that was traced.";

/// Returns the one process to decode, if the options name one.
fn choose_process(input: &Input, capture: &Capture) -> anyhow::Result<Option<u32>> {
    let known: BTreeSet<u32> = capture.processes.values().copied().collect();
    let listed = || joined(known.iter().take(20)) + if known.len() > 20 { " and more" } else { "" };
    match (input.core.as_ref().zip(capture.core.as_ref()), input.pid) {
        (Some((path, core)), _) if !known.contains(&core.pid) => bail!(
            "{} does not belong to this trace: it is of process {} ({}), and the trace is of {}. {SAME_RUN}",
            path.display(),
            core.pid,
            core.name,
            listed()
        ),
        (Some((_, core)), Some(pid)) if pid != core.pid => bail!("the core is of process {}, not {pid}", core.pid),
        (Some((_, core)), _) => Ok(Some(core.pid)),
        (None, Some(pid)) if !known.contains(&pid) => bail!("this trace has no process {pid}: it has {}", listed()),
        (None, pid) => Ok(pid),
    }
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}
