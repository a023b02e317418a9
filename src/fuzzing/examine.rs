//! Does to a decoded input what the commands do, and checks what must hold of any input.

use std::convert::Infallible;
use std::fmt::Display;
use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use etmdb_capture::Capture;
use etmdb_core::ThreadId;
use etmdb_history::{Cursor, Direction, Histories, History};
use etmdb_replay::Replayer;
use gdbstub_target::{Resume, Target};

use crate::cli::{Input, Opened};
use crate::gdb::Frontend;
use crate::inferior::{Inferior, RecordedProcess};
use crate::report::{self, CallStyle, InstructionStyle, Json, Report, Sources, Summary, Timeline, Window};

/// Listings are as long as the history, so only this many instructions of each are made.
const LISTED: u64 = 24;
/// Recovering values is too slow to do for every input that has more instructions than this.
const MOST_TO_REPLAY: u64 = 2000;

/// How far an input is taken. Listings and replay take many times as long as parsing, so they are for one
/// input in a few.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Index,
    Everything,
}

impl Depth {
    pub fn of(input: &[u8]) -> Self {
        if crc32fast::hash(input).is_multiple_of(8) { Self::Everything } else { Self::Index }
    }
}

#[track_caller]
pub fn assert_plain(text: &str) {
    let obeyed = text.chars().find(|letter| letter.is_control() && !matches!(letter, '\n' | '\t'));
    assert_eq!(obeyed, None, "a terminal would obey {text:?}");
}

#[track_caller]
pub fn plain_listing(list: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> String {
    let mut bytes = Vec::new();
    list(&mut bytes).unwrap();
    let text = String::from_utf8(bytes).unwrap();
    assert_plain(&text);
    text
}

pub fn input(path: PathBuf) -> Input {
    Input { path, jobs: Some(NonZeroUsize::MIN), ..Input::default() }
}

pub fn open(input: &Input) -> Option<Opened> {
    Opened::telling(input, |line: &dyn Display| assert_plain(&line.to_string())).ok()
}

/// Does what `info`, `decode`, `report` and `replay` do. Returns whether there were any instructions.
pub fn file(input: &Input, depth: Depth) -> bool {
    let Some(opened) = open(input) else { return false };
    let instructions = opened.summary().instructions();
    decoded(&opened.capture, opened.histories, depth);
    if depth == Depth::Everything && (1..=MOST_TO_REPLAY).contains(&instructions) {
        let mut opened = open(input).expect("it has been opened once");
        let crashed = Report::crashed_thread(&opened.summary());
        let Ok(thread) = opened.choose_for_replay() else { return true };
        let thread_to_report = crashed.filter(|&id| opened.histories.get(id).is_some()).unwrap_or(thread);
        let report = opened.report(Path::new("input"), thread_to_report, 4, &mut Sources::default());
        plain_listing(|out| report.write_text(out, false));
        let mut opened = open(input).expect("it has been opened once");
        let thread = opened.choose_for_replay().expect("a thread has been chosen once");
        replay(&mut frontend(opened, thread), thread);
    }
    instructions > 0
}

/// Does what `info` and `decode` do. Returns whether there were any instructions.
pub fn decoded(capture: &Capture, histories: Histories, depth: Depth) -> bool {
    let summary = Summary { capture, histories: &histories, thread: None };
    assert_plain(&format!("{summary}{}", Json(summary.json())));
    assert!(summary.instructions() > 0 || !summary.problems().is_empty(), "nothing says why it is empty");
    let threads: Vec<ThreadId> = summary.threads().take(4).map(|(thread, _)| thread).collect();
    for (_, thread) in summary.threads().take(4) {
        history(thread);
    }
    if depth == Depth::Everything {
        listings(capture, histories, &threads);
    }
    !threads.is_empty()
}

fn listings(capture: &Capture, histories: Histories, threads: &[ThreadId]) {
    let first = threads.first().copied().unwrap_or(ThreadId(1));
    let mut inferior = Inferior::of_file(RecordedProcess::new(capture, &histories, first));
    let mut replayer = Replayer::new(histories, first);
    let view = &mut replayer.view(&mut inferior);
    let summary = Summary { capture, histories: view.histories(), thread: None };
    let timeline = Timeline::new(&summary, view, Window::Last(LISTED), true);
    plain_listing(|out| timeline.write_perfetto(out).and(timeline.write_svg(out)));
    for &thread in threads {
        let history = summary.histories.get(thread).expect("the thread has been listed");
        let last = history.first().max(history.end() - LISTED)..history.end();
        let style = InstructionStyle { source: true, raw_opcodes: true, ..InstructionStyle::default() };
        plain_listing(|out| report::list_instructions(out, view, thread, last, style));
        let style = CallStyle { lines: true, instructions: true, indent: true };
        plain_listing(|out| report::list_calls(out, view, thread, 1..LISTED, style));
    }
}

/// Checks that the index, and the windows that are decoded again from its checkpoints, tell the same story.
fn history(history: &History) {
    let (cursor, first, end) = (&mut Cursor::default(), history.first(), history.end());
    let mut next = first;
    let Ok(()) = cursor.runs_in(history, first..end, |visit| {
        assert_eq!(visit.position, next);
        next = next + u64::from(visit.run.count);
        Ok::<(), Infallible>(())
    });
    assert_eq!(next, end);

    let middle = first + history.instructions() / 2;
    let pc = cursor.pc(history, middle).expect("an instruction has an address");
    assert!(cursor.stack(history, middle).is_some());
    assert_eq!(cursor.search(history, middle + 1, Direction::Backward, &[pc]), Ok(middle));
}

pub fn frontend(opened: Opened, thread: ThreadId) -> Frontend {
    Frontend::replay(&opened.capture, opened.histories, thread)
}

/// Asks what GDB does when it connects, and then as it steps back.
fn replay(frontend: &mut Frontend, thread: ThreadId) {
    assert!(frontend.process_id() != 0 && frontend.threads().iter().all(|thread| thread.id.0 != 0));
    let _ = (frontend.auxv(), frontend.libraries(), frontend.signal_info(thread));
    let _ = frontend.executable().map(|path| frontend.open_symbol_file(&path));
    let _ = frontend.open_file(Path::new(&format!("/proc/{}/maps", frontend.process_id())));
    for _ in 0..2 {
        stop(frontend, thread);
        if frontend.resume(Resume::ReverseStep(thread)).is_ok() {
            while let Ok(None) = frontend.wait(Duration::from_secs(1)) {}
        }
    }
    assert_plain(&frontend.monitor(&thread.into(), "info record").unwrap());
}

/// Reads what GDB does at a stop.
pub fn stop(frontend: &mut Frontend, thread: ThreadId) {
    let pc = frontend.architecture().pc();
    if let Some(pc) = frontend.read_registers(thread).ok().and_then(|registers| registers.get_u64(pc)) {
        frontend.read_memory(thread, pc, &mut [0; 16]);
    }
    assert_plain(&frontend.take_console_output());
}
