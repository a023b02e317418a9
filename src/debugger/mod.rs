//! What GDB talks to: a live process or a file, with a past that it can move through.

mod commands;
mod file;
mod libraries;
mod motion;
mod options;
mod present;
mod target;

use std::collections::{BTreeMap, HashSet};

use gdbstub_target::{Breakpoint, Error, Result, ThreadId};

use crate::history::{Cursor, Histories, History, Position};
use crate::image::Module;
use crate::live::TraceOptions;

pub use file::Recorded;
pub use options::{parse_sink, parse_size};
pub use present::Live;

/// Where the history comes from, and what lies at its end.
pub enum Subject {
    Live(Live),
    File(Recorded),
}

pub struct Debugger {
    subject: Subject,
    histories: Histories,
    cursor: Cursor,
    /// The threads that are in the past, and where. The others are at the end of their histories.
    positions: BTreeMap<ThreadId, Position>,
    /// The thread that moved or stopped last.
    current: ThreadId,
    motion: motion::Motion,
    breakpoints: HashSet<Breakpoint>,
    /// Every address at which GDB has ever had a breakpoint.
    breakpoint_sites: HashSet<u64>,
    /// Libraries that are loaded only in the past, and that GDB has been told of for that reason.
    past_libraries: Vec<Module>,
    /// What `record btrace etm` uses where it is given no argument.
    settings: TraceOptions,
    console: String,
}

impl Debugger {
    /// GDB finds `current` selected when it connects.
    pub fn new(subject: Subject, histories: Histories, current: ThreadId, settings: TraceOptions) -> Self {
        Self {
            subject,
            histories,
            cursor: Cursor::default(),
            positions: BTreeMap::new(),
            current,
            motion: motion::Motion::Idle,
            breakpoints: HashSet::new(),
            breakpoint_sites: HashSet::new(),
            past_libraries: Vec::new(),
            settings,
            console: String::new(),
        }
    }

    /// Forgets what belonged to a GDB that has gone. The history stays.
    pub fn disconnected(&mut self) {
        self.breakpoints.clear();
        self.past_libraries.clear();
        self.positions.clear();
        self.plant_breakpoints();
    }

    pub fn detach(&mut self) -> Result<()> {
        if let Subject::Live(live) = &mut self.subject { live.process.detach() } else { Ok(()) }
    }

    pub fn kill(&mut self) -> Result<()> {
        if let Subject::Live(live) = &mut self.subject { live.process.kill() } else { Ok(()) }
    }

    /// The thread's history, unless it is empty.
    fn history(&self, thread: ThreadId) -> Option<&History> {
        self.histories.get(thread).filter(|history| history.instructions() > 0)
    }

    /// Where in its history the thread is, unless a live process can speak for it.
    fn past(&self, thread: ThreadId) -> Option<Position> {
        let at_end = || self.history(thread).filter(|_| matches!(self.subject, Subject::File(_))).map(History::last);
        self.positions.get(&thread).copied().or_else(at_end)
    }

    /// The live process, if it may be changed.
    fn writable(&mut self) -> Result<&mut Live> {
        match &mut self.subject {
            Subject::Live(live) if self.positions.is_empty() => Ok(live),
            _ => Err(failure("The past cannot be changed.")),
        }
    }

    /// Adds a line to what GDB will print at the next stop.
    fn say(&mut self, line: impl std::fmt::Display) {
        self.console += &format!("{line}\n");
    }
}

fn failure(message: impl Into<String>) -> Error {
    Error::Failed(message.into())
}
