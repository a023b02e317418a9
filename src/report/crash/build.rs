//! Puts the sections of a crash report together.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use etmdb_core::ThreadId;
use etmdb_history::{Cursor, Histories, History};
use etmdb_replay::View;

use super::arguments::arguments;
use super::backtrace::{backtrace, entries};
use super::cause::find_cause;
use super::ending::{self, fault};
use super::locals::locals;
use super::model::{CauseKind, Fault, Frame, Gap, Report, Thread, VERSION};
use super::past::Past;
use super::pointer::BadPointer;
use super::raise::Raise;
use super::recent::{last_calls, last_lines};
use super::signature::{signature, signature_of_raise};
use crate::report::levels::{FrameSource, Level, few_places, levels_at};
use crate::report::place::is_own_code;
use crate::report::{Causes, Sources, Summary, doubts};

/// How many stack levels a report lists from the inner end, and at most from the outer end.
const MAX_LEVELS: usize = 64;
const MAX_GAPS: usize = 20;
/// How many of the program's own levels have their variables shown.
const LEVELS_WITH_LOCALS: usize = 3;

impl Report {
    /// Examines `thread` through a view of the summary's histories. The report has its last `count` calls and source
    /// lines. If another thread has panicked, it is on that one, unless the user has chosen the thread.
    pub fn new<'a>(
        input: &Path,
        summary: &Summary<'a>,
        view: View<'a>,
        thread: ThreadId,
        count: usize,
        sources: &mut Sources,
    ) -> Self {
        let Summary { capture, histories, .. } = *summary;
        let mut past = Past::new(capture, view);
        let raise = Raise::find(&mut past, thread).filter(|raise| summary.thread.is_none() || raise.thread == thread);
        let thread = raise.as_ref().map_or(thread, |raise| raise.thread);
        let history = past.history(thread);
        let signal = ending::signal(capture, thread);
        let fault = fault(summary, past.cursor(), thread);
        // The frames of any other failure are all still there at the end.
        let unwinds = |raise: &&Raise| matches!(raise.kind, CauseKind::Panic | CauseKind::UncaughtException);
        let raised = raise.as_ref().filter(unwinds).zip(history);
        let levels = match raised {
            Some((raise, history)) => levels_at(past.cursor(), history, raise.position, FrameSource::Stop),
            None => backtrace(&mut past, thread, fault.is_some_and(Fault::is_jump)),
        };
        let signature = match (raised, fault) {
            (Some((Raise { kind: CauseKind::Panic, .. }, _)), _) => Some(signature_of_raise("panic", &levels)),
            (Some(_), _) => Some(signature_of_raise("uncaught-exception", &levels)),
            // A wild pc gives SIGBUS or SIGSEGV, by its low bits.
            (None, Some(Fault::WildJump)) => Some(signature("wild-jump", &levels)),
            (None, Some(Fault::WildReturn)) => Some(signature("wild-return", &levels)),
            (None, _) => signal.as_ref().map(|signal| signature(&signal.name, &levels)),
        };
        let end = history.map(|history| (history, raised.map_or(history.last(), |(raise, _)| raise.position)));
        let pid = capture.core.as_ref().map(|core| core.pid).or(capture.processes.get(&thread).copied());
        let program = pid.and_then(|pid| capture.programs.get(&pid));
        let program = program.or(capture.program.as_ref().map(|module| &module.image.path));
        let (inner, omitted) = levels.split_at(levels.len().min(MAX_LEVELS));
        let outer = outermost(omitted);
        let threads = threads(summary, &mut past, thread);
        let mut gaps = gaps(histories, thread, &threads);
        let omitted_gaps = gaps.len().saturating_sub(MAX_GAPS);
        gaps.truncate(MAX_GAPS);
        let mut backtrace = frames(&mut past, history, inner);
        let mut outer_frames = frames(&mut past, history, outer);
        let mut calls = end.map(|(history, last)| last_calls(&mut past, history, last, count)).unwrap_or_default();
        add_locals(&mut past, thread, inner, &mut backtrace);
        let pointer = fault.and_then(|fault| BadPointer::find(&mut past, thread, fault));
        let cause = find_cause(&mut past, thread, signal.as_ref(), raise.as_ref(), pointer.as_ref());
        // Oldest first, because values are found by going forward from a known state.
        let frames = backtrace.iter_mut().chain(&mut outer_frames).rev();
        let frames = frames.filter_map(|frame| Some((frame.entered_at?, &mut frame.arguments)));
        for (entry, slot) in frames.chain(calls.iter_mut().map(|call| (call.instruction, &mut call.arguments))) {
            *slot = arguments(&mut past, thread, entry);
        }
        let mut report = Self {
            version: VERSION,
            input: input.to_string_lossy().into_owned(),
            description: capture.description.clone(),
            program: program.map(|path| path.to_string_lossy().into_owned()),
            pid,
            thread: thread.0,
            signature,
            cause,
            signal,
            exit_status: ending::exit_status(capture),
            fault,
            backtrace,
            omitted_frames: count_frames(omitted),
            outer_frames,
            pointer: pointer.map(|pointer| pointer.describe(&mut past)),
            calls,
            lines: end.map(|(history, last)| last_lines(&mut past, history, last, count)).unwrap_or_default(),
            threads,
            omitted_gaps,
            gaps,
            warnings: summary.warnings(),
            doubts: doubts(capture),
        };
        report.quote_sources(sources);
        report
    }

    /// Returns the thread whose trace ends in a fault. If the input records no signal, only a wild jump or return
    /// shows one.
    pub fn crashed_thread(summary: &Summary<'_>) -> Option<ThreadId> {
        let mut cursor = Cursor::default();
        summary.threads().map(|(thread, _)| thread).find(|&thread| fault(summary, &mut cursor, thread).is_some())
    }

    /// Fills in the text of the source line of every place.
    fn quote_sources(&mut self, sources: &mut Sources) {
        let trail = self.pointer.iter_mut().flat_map(|pointer| {
            let stores = pointer.stores.iter_mut().chain(&mut pointer.other_threads);
            stores.map(|store| &mut store.step).chain(&mut pointer.origin)
        });
        let events = self.cause.iter_mut().flat_map(|cause| &mut cause.events).map(|event| &mut event.step);
        let steps = self.lines.iter_mut().chain(trail).chain(events).map(|step| &mut step.place);
        let frames = self.backtrace.iter_mut().chain(&mut self.outer_frames);
        for place in steps.chain(frames.map(|frame| &mut frame.place)) {
            place.source = place.source_line().and_then(|line| Some(sources.text(&line)?.trim().to_owned()));
        }
    }
}

/// Returns a frame for each of these levels, and for each function that is inlined there.
fn frames(past: &mut Past<'_>, history: Option<&History>, levels: &[Level]) -> Vec<Frame> {
    let entries = history.map_or(vec![None; levels.len()], |history| entries(past, history, levels));
    let frames = levels.iter().zip(entries).flat_map(|(level, entry)| {
        let places = level.places();
        (0..places.len()).rev().zip(places).map(move |(outer, place)| {
            let inlined = outer > 0;
            let entered_at = if inlined { None } else { entry };
            Frame { place, inlined, from: level.source, entered_at, arguments: None, locals: None }
        })
    });
    frames.collect()
}

/// Gives the program's own innermost frames their variables. `frames` are those of `levels`.
fn add_locals(past: &mut Past<'_>, thread: ThreadId, levels: &[Level], mut frames: &mut [Frame]) {
    let mut left = LEVELS_WITH_LOCALS;
    for level in levels {
        let Some(own) = frames.split_off_mut(..level.places().len()).filter(|_| left > 0) else { return };
        if level.site().is_some_and(|site| is_own_code(&level.space, site)) {
            left -= 1;
            let found = own.iter_mut().zip(locals(past, thread, level).unwrap_or_default());
            for (frame, locals) in found.filter(|(frame, _)| !frame.place.is_in_system()) {
                frame.locals = Some(locals);
            }
        }
    }
}

/// Describes the threads of the same process as `own`.
fn threads(summary: &Summary<'_>, past: &mut Past<'_>, own: ThreadId) -> Vec<Thread> {
    let process = |thread| past.capture.processes.get(&thread);
    let ran = past.histories.iter().filter(|(id, history)| history.instructions() > 0 && process(*id) == process(own));
    let ran = ran.map(|(id, _)| id);
    let in_core = past.capture.core.iter().flat_map(|core| &core.threads).map(|(id, _)| *id);
    let describe = |id| {
        let jumped = fault(summary, past.cursor(), id).is_some_and(Fault::is_jump);
        Thread {
            id: id.0,
            name: past.capture.thread_names.get(&id).cloned(),
            instructions: past.history(id).map_or(0, History::instructions),
            instruction: past.history(id).map(History::last),
            frames: few_places(&backtrace(past, id, jumped), |_| true),
        }
    };
    ran.chain(in_core).collect::<BTreeSet<_>>().into_iter().map(describe).collect()
}

/// Returns the outermost levels, as far in as the first round of any recursion.
fn outermost(levels: &[Level]) -> &[Level] {
    let mut sites = HashSet::new();
    let count = levels.iter().rev().take(MAX_LEVELS).take_while(|level| sites.insert(level.site())).count();
    &levels[levels.len() - count..]
}

/// Returns how many frames these levels have, with their inlined functions.
fn count_frames(levels: &[Level]) -> usize {
    let mut by_site = HashMap::new();
    levels.iter().map(|level| *by_site.entry(level.site()).or_insert_with(|| level.places().len())).sum()
}

/// Returns the gaps of `first`, and then of the other threads, newest first. What was lost at either end counts too.
fn gaps(histories: &Histories, first: ThreadId, threads: &[Thread]) -> Vec<Gap> {
    let mut threads: Vec<_> =
        histories.iter().filter(|(id, _)| threads.iter().any(|thread| thread.id == id.0)).collect();
    threads.sort_by_key(|(id, _)| *id != first);
    let gaps = threads.into_iter().flat_map(|(id, history)| {
        let inner = history.gaps_between(history.first(), history.end()).rev();
        let all = [(history.end(), history.lost_after())].into_iter().chain(inner);
        all.chain([(history.first(), history.lost_before())]).filter(|(_, causes)| !causes.is_empty()).map(
            move |(instruction, causes)| Gap {
                thread: id.0,
                instruction,
                causes: causes.iter().map(etmdb_decode::Gap::kind).collect(),
                description: Causes(causes).to_string(),
            },
        )
    });
    gaps.collect()
}
