//! What led to a crash, from the trace and the core, with no debugger.

mod arguments;
mod backtrace;
mod ending;
mod model;
mod past;
mod pointer;
mod recent;
mod signature;
mod text;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use etmdb_capture::Capture;
use etmdb_core::ThreadId;
use etmdb_history::{Cursor, Histories, History};
use etmdb_values::{Evidence, Values};

use self::backtrace::Level;
use self::model::{Fault, Frame, Gap, Place, Thread};
pub use self::model::{Report, VERSION};
use super::{Causes, Sources, Summary, doubts};

const MOST_FRAMES: usize = 64;
const MOST_GAPS: usize = 20;
/// How many frames to name for each thread, and for each store.
const FEW_FRAMES: usize = 8;

/// An input, while it is being looked into.
struct Subject<'a> {
    capture: &'a Capture,
    histories: &'a Histories,
    cursor: Cursor,
    values: Values,
}

impl Report {
    /// The report is on `thread`, and has its last `count` calls and source lines.
    pub fn new(input: &Path, summary: &Summary<'_>, thread: ThreadId, count: usize, sources: &mut Sources) -> Self {
        let Summary { capture, histories, .. } = *summary;
        let mut subject = Subject::new(summary, Evidence::of_file(capture, histories, thread));
        let history = subject.history(thread);
        let (signal, fault) = (ending::signal(capture, thread), subject.fault(thread));
        let levels = subject.backtrace(thread, fault.is_some_and(Fault::is_jump));
        // A wild pc gives SIGBUS or SIGSEGV, by its low bits.
        let kind = match fault {
            Some(Fault::WildJump) => Some("wild-jump"),
            Some(Fault::WildReturn) => Some("wild-return"),
            _ => signal.as_ref().map(|signal| signal.name.as_str()),
        };
        let pid = capture.core.as_ref().map(|core| core.pid).or(capture.processes.get(&thread).copied());
        let program = pid.and_then(|pid| capture.programs.get(&pid));
        let program = program.or(capture.program.as_ref().map(|module| &module.image.path));
        let (inner, omitted) = levels.split_at(levels.len().min(MOST_FRAMES));
        let outer = outermost(omitted);
        let threads = subject.threads(thread);
        let mut gaps = gaps(histories, thread, &threads);
        let mut report = Self {
            version: VERSION,
            input: input.to_string_lossy().into_owned(),
            description: capture.description.clone(),
            program: program.map(|path| path.to_string_lossy().into_owned()),
            pid,
            thread: thread.0,
            signature: kind.map(|kind| signature::signature(kind, &levels)),
            signal,
            exit_status: ending::exit_status(capture),
            fault,
            backtrace: subject.frames(history, inner),
            omitted_frames: count_frames(omitted),
            outer_frames: subject.frames(history, outer),
            pointer: fault.and_then(|fault| subject.pointer(thread, fault)),
            calls: history.map(|history| subject.last_calls(history, count)).unwrap_or_default(),
            lines: history.map(|history| subject.last_lines(history, count)).unwrap_or_default(),
            threads,
            omitted_gaps: gaps.drain(MOST_GAPS.min(gaps.len())..).count(),
            gaps,
            warnings: summary.warnings(),
            doubts: doubts(capture),
        };
        // Oldest first, because values are found by going forward from a known state.
        let frames = report.backtrace.iter_mut().chain(&mut report.outer_frames).rev();
        let frames = frames.filter_map(|frame| Some((frame.entered_at?, &mut frame.arguments)));
        for (entry, arguments) in
            frames.chain(report.calls.iter_mut().map(|call| (call.instruction, &mut call.arguments)))
        {
            *arguments = subject.arguments(thread, entry);
        }
        report.quote(sources);
        report
    }

    /// The thread whose trace ends in a fault. If the input records no signal, only a wild jump or return shows one.
    pub fn crashed_thread(summary: &Summary<'_>) -> Option<ThreadId> {
        let mut subject = Subject::new(summary, Evidence::default());
        summary.threads().map(|(thread, _)| thread).find(|&thread| subject.fault(thread).is_some())
    }

    fn quote(&mut self, sources: &mut Sources) {
        let trail = self.pointer.iter_mut().flat_map(|pointer| {
            let stores = pointer.stores.iter_mut().chain(&mut pointer.other_threads);
            stores.map(|store| &mut store.step).chain(&mut pointer.origin)
        });
        let steps = self.lines.iter_mut().chain(trail).map(|step| &mut step.place);
        let frames = self.backtrace.iter_mut().chain(&mut self.outer_frames);
        for place in steps.chain(frames.map(|frame| &mut frame.place)) {
            place.source = place.source_line().and_then(|line| Some(sources.text(&line)?.trim().to_owned()));
        }
    }
}

impl<'a> Subject<'a> {
    fn new(summary: &Summary<'a>, evidence: Evidence) -> Self {
        let Summary { capture, histories, .. } = *summary;
        Self { capture, histories, cursor: Cursor::default(), values: Values::new(histories, evidence) }
    }

    /// Unless it is empty.
    fn history(&self, thread: ThreadId) -> Option<&'a History> {
        self.histories.get(thread).filter(|history| history.instructions() > 0)
    }

    fn frames(&mut self, history: Option<&History>, levels: &[Level]) -> Vec<Frame> {
        let entries = history.map_or(vec![None; levels.len()], |history| self.entries(history, levels));
        let frames = levels.iter().zip(entries).flat_map(|(level, entry)| {
            let places = level.places();
            (0..places.len()).rev().zip(places).map(move |(outer, place)| {
                let (inlined, from) = (outer > 0, level.evidence);
                Frame { place, inlined, from, entered_at: entry.filter(|_| !inlined), arguments: None }
            })
        });
        frames.collect()
    }

    /// Those of the same process as `own`.
    fn threads(&mut self, own: ThreadId) -> Vec<Thread> {
        let process = |thread| self.capture.processes.get(&thread);
        let ran =
            self.histories.iter().filter(|(id, history)| history.instructions() > 0 && process(*id) == process(own));
        let ran = ran.map(|(id, _)| id);
        let in_core = self.capture.core.iter().flat_map(|core| &core.threads).map(|(id, _)| *id);
        let describe = |id| {
            let jumped = self.fault(id).is_some_and(Fault::is_jump);
            Thread {
                id: id.0,
                name: self.capture.thread_names.get(&id).cloned(),
                instructions: self.history(id).map_or(0, History::instructions),
                instruction: self.history(id).map(History::last),
                frames: few_places(&self.backtrace(id, jumped)),
            }
        };
        ran.chain(in_core).collect::<BTreeSet<_>>().into_iter().map(describe).collect()
    }
}

/// Returns the outermost levels, as far in as the first round of any recursion.
fn outermost(levels: &[Level]) -> &[Level] {
    let mut sites = HashSet::new();
    let count = levels.iter().rev().take(MOST_FRAMES).take_while(|level| sites.insert(level.site())).count();
    &levels[levels.len() - count..]
}

/// Returns how many frames these levels have, with their inlined functions.
fn count_frames(levels: &[Level]) -> usize {
    let mut by_site = HashMap::new();
    levels.iter().map(|level| *by_site.entry(level.site()).or_insert_with(|| level.places().len())).sum()
}

/// The innermost, and none outside `main`.
fn few_places(levels: &[Level]) -> Vec<Place> {
    let mut places: Vec<_> = levels.iter().flat_map(Level::places).take(FEW_FRAMES).collect();
    let main = places.iter().position(|place| place.function.as_deref() == Some("main"));
    places.truncate(main.map_or(FEW_FRAMES, |index| index + 1));
    places
}

/// Those of `first`, and then of the other threads, newest first. What was lost at either end counts too.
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
