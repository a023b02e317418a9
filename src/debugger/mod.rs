//! What GDB talks to: a live process or a file, with a past that it can move through.

mod anchoring;
mod backlog;
mod backtrace;
mod births;
mod commands;
mod data;
mod file;
mod finish;
mod landmarks;
mod libraries;
mod lifetime;
mod listings;
mod motion;
mod nameless;
mod old_values;
mod options;
mod paging;
mod past;
mod past_memory;
mod pending;
mod places;
mod present;
mod replay;
mod save;
mod saving;
mod script;
mod search;
mod settings;
mod stack_cache;
mod stand_ins;
mod standpoint;
mod status;
mod succession;
mod symbol_files;
mod target;
mod ticker;
mod times;
mod watching;

use std::collections::{BTreeMap, HashSet};

pub use commands::{COMMANDS, describe};
use etmdb_core::{Address, Breakpoint, Stop, ThreadId};
use etmdb_frames::{Anchors, Frames, Layouts};
use etmdb_history::{Cursor, Functions, Histories, History, Position};
use etmdb_image::Module;
use etmdb_live::TraceOptions;
use etmdb_values::Values;
pub use file::Recorded;
use gdbstub_target::{ClientKind, Error, Result, Resume};
pub use lifetime::{Launcher, Start};
pub use options::{parse_filter, parse_mode, parse_scope, parse_sink, parse_size, parse_switch};
pub use present::Live;
pub use save::{recording_of, take_entries};
pub use settings::SETTINGS;

/// Where the history comes from, and what lies at its end.
#[allow(clippy::large_enum_variant, reason = "there is only ever one")]
pub enum Subject {
    Live(Live),
    File(Box<Recorded>),
}

impl Subject {
    /// Memory as it is at the end of history.
    fn read_memory(&mut self, address: Address, buffer: &mut [u8]) -> usize {
        match self {
            Self::Live(live) => live.process.read_memory(address, buffer),
            Self::File(file) => file.read_memory(address, buffer),
        }
    }
}

/// What has been worked out about one thread's history.
#[derive(Default)]
struct ThreadState {
    anchors: Anchors,
    /// The end of the history when the real stack was last looked at.
    anchored_at: Option<Position>,
    functions: Functions,
}

/// What belongs to one connection of GDB.
#[derive(Default)]
struct Client {
    kind: ClientKind,
    /// Whether it is GDB 15 or later.
    is_recent_gdb: bool,
    breakpoints: HashSet<Breakpoint>,
    /// Whether its last move in the past was forward.
    went_forward: bool,
    /// Whether the last stop that it was told of is at a breakpoint, or at a watchpoint.
    is_at_breakpoint: bool,
    is_at_watchpoint: bool,
    /// The libraries that it was last told of.
    libraries: Vec<Module>,
    /// Libraries that are loaded only in the past, and that it has been told of for that reason.
    past_libraries: Vec<Module>,
    /// Whether it has loaded gdb/etmdb.py.
    has_script: bool,
    /// Whether the script has found that GDB prints to a terminal.
    has_terminal: bool,
    ticker: ticker::Ticker,
    /// Whether it is told of forks and execs.
    hears_of_events: bool,
    /// The script's way to make GDB notice a jump: the next step reports a stop without moving.
    hold_next_step: bool,
    /// The pc before that jump.
    jumped_from: Option<Address>,
    /// The place that it still shows, after a jump by a bare `monitor` command.
    shown: Option<standpoint::Standpoint>,
    /// Its last `monitor` command, if that did not name the thread that it was about.
    inference: Option<standpoint::Inference>,
    /// Whether it has been back to its prompt since it last resumed.
    was_at_prompt: bool,
    finish: finish::FinishDetector,
    /// The answer to the script's last request, until it has been fetched.
    answer: Option<String>,
    /// The threads that were moved to keep up with another, and so may stand on a breakpoint that they have not hit.
    bystanders: HashSet<ThreadId>,
    knows_threads_are_unordered: bool,
    /// Whether it has been told of any doubts about the build.
    knows_doubts: bool,
    /// Whether it has been told that the frames are at artificial addresses, since it was last at its prompt with real ones.
    knows_stack_is_artificial: bool,
    /// What it has been told of artificial registers, and that still held at the last place that it may have shown.
    stand_ins: Vec<String>,
    offers: Vec<symbol_files::Offer>,
    stack_cache: stack_cache::StackCache,
    /// Whether steps have taken one thread past what another did, and whether that was so at its last prompt.
    has_drifted: bool,
    had_drifted: bool,
    /// Whether it has moved in the past since the process last ran.
    has_gone_back: bool,
    /// What it has asked for, while the process makes a step of our own first.
    after_step: Option<Resume>,
    /// Whether it has been warned of stores with unknown addresses since it was last at its prompt.
    knows_of_suspects: bool,
    old_values: old_values::OldValues,
    /// The store at which it was last stopped, until it has shown that to the user or has run on.
    store: Option<watching::Store>,
    /// What it has had worked out of the past. That ends when the process runs or is changed.
    values: Option<Values>,
    births: Option<births::Births>,
    /// Whether its last live resume was of one thread alone, as a step over a breakpoint is.
    holds_other_threads: bool,
    /// For instructions, function calls and packets.
    pagers: [paging::Pager; 3],
    /// The rest of one that the script is taking in pieces.
    listing: Option<listings::Listing>,
    /// A `record save` under way, and what to say when it is done.
    saving: Option<(saving::Saving, String)>,
}

pub struct Debugger {
    subject: Subject,
    /// For a live process.
    launcher: Option<Launcher>,
    /// A process that has ended, with its end, which GDB has not been told of. Its remains are the subject.
    ended: Option<(Live, Stop)>,
    /// Whether GDB has let the process go, or knows that it has ended.
    is_gone: bool,
    histories: backlog::Backlog,
    /// Whether the last run has yet to be counted against the bound on history.
    is_untrimmed: bool,
    cursor: Cursor,
    /// The threads that are in the past, and where. The others are at the end of their histories.
    positions: BTreeMap<ThreadId, Position>,
    threads: BTreeMap<ThreadId, ThreadState>,
    /// The histories that began at a fork or an exec, and at what position.
    origins: BTreeMap<ThreadId, (Position, succession::Origin)>,
    /// The thread that moved or stopped last.
    current: ThreadId,
    /// The thread whose place gives the time, if a jump has made that another than the current one.
    lead: Option<ThreadId>,
    motion: motion::Motion,
    layouts: Layouts,
    link_map_entries: libraries::LinkMapEntries,
    landmarks: landmarks::Landmarks,
    /// The frames that GDB asked about last.
    frames: Option<((ThreadId, Position), Frames)>,
    /// The pointer authentication masks for data and code, once they have been read.
    signature_masks: Option<[Option<u128>; 2]>,
    bookmarks: Vec<places::Bookmark>,
    bookmarks_made: u64,
    settings: settings::Settings,
    client: Client,
    console: String,
}

impl Debugger {
    /// GDB finds `current` selected when it connects.
    pub fn new(mut subject: Subject, histories: Histories, current: ThreadId, options: TraceOptions) -> Self {
        // The thread of interest is thread 1, as it is when GDB opens a core.
        if let Subject::File(file) = &mut subject {
            file.threads.sort_by_key(|thread| thread.id != current);
        }
        let mut debugger = Self {
            subject,
            launcher: None,
            ended: None,
            is_gone: false,
            histories: histories.into(),
            is_untrimmed: false,
            cursor: Cursor::default(),
            positions: BTreeMap::new(),
            threads: BTreeMap::new(),
            origins: BTreeMap::new(),
            current,
            lead: None,
            motion: motion::Motion::Idle,
            layouts: Layouts::default(),
            link_map_entries: Default::default(),
            landmarks: Default::default(),
            frames: None,
            signature_masks: None,
            bookmarks: Vec::new(),
            bookmarks_made: 0,
            settings: settings::Settings::new(options),
            client: Client::default(),
            console: String::new(),
        };
        debugger.drop_displaced_programs();
        debugger
    }

    /// The thread's history, unless it is empty.
    fn history(&self, thread: ThreadId) -> Option<&History> {
        recorded(&self.histories, thread).ok()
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

fn recorded(histories: &Histories, thread: ThreadId) -> Result<&History> {
    histories.get(thread).filter(|history| history.instructions() > 0).ok_or_else(|| failure("No trace."))
}

fn failure(message: impl Into<String>) -> Error {
    Error::Failed(message.into())
}

/// Returns what GDB is told of a live process's failure.
fn refused(error: etmdb_live::Error) -> Error {
    match error {
        etmdb_live::Error::Unsupported => Error::Unsupported,
        etmdb_live::Error::Io(error) => Error::Io(error),
        other => failure(other.to_string()),
    }
}
