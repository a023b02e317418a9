//! What a crash report holds. These are the fields of its JSON, which docs/report.md describes: only add to them.

use etmdb_core::Address;
use etmdb_history::Position;
use etmdb_image::{AddressSpace, SourceLine};
use serde::Serialize;

/// The version of the JSON.
pub const VERSION: u32 = 1;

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

/// A place in the code, with what is known of its source.
#[derive(Clone, Default, Serialize)]
pub struct Place {
    pub address: Option<Address>,
    pub function: Option<String>,
    pub image: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub source: Option<String>,
}

impl Place {
    /// Returns the places of the instruction at `site`, innermost function first where some are inlined.
    pub fn all(space: &AddressSpace, site: Address) -> impl Iterator<Item = Self> {
        space.scopes(site).into_iter().map(move |scope| Self {
            address: Some(site),
            function: scope.inlined.or_else(|| space.function(site).map(|function| function.name().into_owned())),
            image: space.module(site).map(|module| module.image.path.to_string_lossy().into_owned()),
            line: scope.line.as_ref().map(|line| line.line),
            file: scope.line.map(|line| line.file),
            source: None,
        })
    }

    /// Returns the innermost place of the instruction at `site`.
    pub fn new(space: &AddressSpace, site: Address) -> Self {
        Self::all(space, site).next().unwrap_or_default()
    }

    pub fn source_line(&self) -> Option<SourceLine> {
        Some(SourceLine { file: self.file.clone()?, line: self.line? })
    }
}

#[derive(Serialize)]
pub struct Frame {
    #[serde(flatten)]
    pub place: Place,
    pub inlined: bool,
    pub from: FrameSource,
    pub entered_at: Option<Position>,
    pub arguments: Option<Vec<Argument>>,
}

/// What shows that a frame is on the stack.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum FrameSource {
    /// The thread stopped in it.
    Stop,
    /// The trace has the call that made it.
    Trace,
    /// It left by a return that did not go to its caller, and led to the frames inside it.
    StrayReturn,
    /// The core's stack has it, beyond the frames that the trace shows.
    Core,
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
