//! What a crash report holds. These are the fields of its JSON, which docs/report.md describes: only add to them.

use etmdb_core::Address;
use etmdb_history::Position;
use serde::Serialize;

use crate::report::levels::FrameSource;
use crate::report::place::Place;

/// The version of the JSON.
pub const VERSION: u32 = 2;

/// The crash report on one thread of an input.
#[derive(Serialize)]
pub struct Report {
    pub version: u32,
    pub input: String,
    pub description: String,
    pub program: Option<String>,
    pub pid: Option<u32>,
    pub thread: u32,
    pub signal: Option<FatalSignal>,
    pub exit_status: Option<u8>,
    pub fault: Option<Fault>,
    pub signature: Option<String>,
    pub cause: Option<Cause>,
    pub backtrace: Vec<Frame>,
    /// How many frames there are beyond `backtrace`, counting those in `outer_frames`.
    pub omitted_frames: usize,
    /// The last of the omitted frames, which show how the program came into a deep recursion.
    pub outer_frames: Vec<Frame>,
    pub pointer: Option<Pointer>,
    pub calls: Vec<Call>,
    pub lines: Vec<Step>,
    pub threads: Vec<Thread>,
    pub gaps: Vec<Gap>,
    pub omitted_gaps: usize,
    pub warnings: Vec<String>,
    /// The warnings that are about the build, which the text starts with.
    #[serde(skip)]
    pub doubts: Vec<String>,
}

#[derive(Serialize)]
pub struct FatalSignal {
    pub name: String,
    pub number: i32,
    /// The address that faulted.
    pub address: Option<Address>,
}

/// The kind of mistake that the end of a thread's trace shows.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    WildJump,
    WildReturn,
    BadAccess,
}

#[derive(Serialize)]
pub struct Frame {
    #[serde(flatten)]
    pub place: Place,
    pub inlined: bool,
    pub from: FrameSource,
    pub entered_at: Option<Position>,
    pub arguments: Option<Vec<Argument>>,
    /// Its variables where it stands, if it is one of the program's innermost frames.
    pub locals: Option<Vec<Argument>>,
}

/// What went wrong, and the events that show it.
#[derive(Serialize)]
pub struct Cause {
    pub kind: CauseKind,
    /// Whether all that it says is proven.
    pub certain: bool,
    /// What happened, in a sentence.
    pub summary: String,
    /// What the program wrote to standard error as it failed.
    pub message: Option<String>,
    /// The condition of an assertion.
    pub condition: Option<String>,
    pub block: Option<HeapBlock>,
    pub events: Vec<Event>,
    pub waits: Vec<Wait>,
}

impl Cause {
    pub fn new(kind: CauseKind, certain: bool, summary: String, events: Vec<Event>) -> Self {
        Self { kind, certain, summary, message: None, condition: None, block: None, events, waits: Vec::new() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CauseKind {
    UseAfterFree,
    DoubleFree,
    /// A pointer that the allocator did not give was freed.
    InvalidFree,
    /// A block was read before anything had been written to it.
    Uninitialised,
    Overflow,
    StackSmash,
    /// The allocator has failed, and nothing shows why.
    HeapCorruption,
    NullPointer,
    WildPointer,
    WildIndex,
    Assertion,
    Panic,
    UncaughtException,
    Abort,
    Deadlock,
    Hang,
}

#[derive(Serialize)]
pub struct HeapBlock {
    pub address: Address,
    pub size: Option<u64>,
}

/// Something that the program did, at the line of its own that did it.
#[derive(Serialize)]
pub struct Event {
    pub role: Role,
    pub thread: u32,
    #[serde(flatten)]
    pub step: Step,
    /// The library's function that did it for that line.
    pub by: Option<String>,
    pub certain: bool,
    pub callers: Vec<Place>,
}

/// The part that an event has in a cause.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Allocated,
    Freed,
    /// It allocated the freed block's memory again.
    Reused,
    /// It accessed the block through a stale pointer.
    Used,
    FreedAgain,
    /// It accessed memory outside the block.
    Overflowed,
    /// It stored the value that was wrong, or one that this was copied from.
    Stored,
    /// It made that value.
    Made,
    /// It raised the panic, the exception or the failure of the assertion.
    Raised,
    /// It took the lock that a thread waits for.
    Locked,
    Waits,
}

/// A thread that is in a system call at the end.
#[derive(Serialize)]
pub struct Wait {
    pub thread: u32,
    /// `mutex`, `thread`, `condition`, `futex`, or else the system call.
    pub kind: String,
    /// The address of the futex, and the variable that holds it.
    pub address: Option<Address>,
    pub variable: Option<String>,
    /// The thread that has the mutex, or that is waited for.
    pub holder: Option<u32>,
}

#[derive(Serialize)]
pub struct Argument {
    pub name: String,
    pub value: Option<String>,
    pub text: Option<String>,
}

#[derive(Serialize)]
pub struct Call {
    pub instruction: Position,
    pub depth: usize,
    #[serde(flatten)]
    pub place: Place,
    pub returned: bool,
    pub arguments: Option<Vec<Argument>>,
}

/// One execution of an instruction.
#[derive(Serialize)]
pub struct Step {
    pub instruction: Position,
    #[serde(flatten)]
    pub place: Place,
}

/// Where a bad pointer came from.
#[derive(Default, Serialize)]
pub struct Pointer {
    pub value: Option<Address>,
    /// The last store to the pointer, then the last store to what that copied, and so on.
    pub stores: Vec<Store>,
    /// The instruction that made the value, if the trail leads to one.
    pub origin: Option<Step>,
    /// The other threads' last stores to those places, which may have come earlier or later.
    pub other_threads: Vec<Store>,
    /// What is in doubt, and why the trail ends.
    pub notes: Vec<String>,
}

/// An instruction that stored the pointer.
#[derive(Serialize)]
pub struct Store {
    pub thread: u32,
    #[serde(flatten)]
    pub step: Step,
    /// Where the pointer was, unless the real address of that stack frame is not known.
    pub target: Option<Address>,
    /// Whether it is proven that nothing wrote there afterwards.
    pub certain: bool,
    pub callers: Vec<Place>,
}

#[derive(Serialize)]
pub struct Thread {
    pub id: u32,
    pub name: Option<String>,
    pub instructions: u64,
    /// The number of its last position.
    pub instruction: Option<Position>,
    pub frames: Vec<Place>,
}

#[derive(Serialize)]
pub struct Gap {
    pub thread: u32,
    /// The instruction just after the gap.
    pub instruction: Position,
    pub causes: Vec<&'static str>,
    pub description: String,
}
