//! What the user asks of a recording, and what the recording gets.

use etmdb_core::ThreadId;

use crate::cpus::Cpus;

/// What the user asks of a recording.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TraceOptions {
    /// The name of the sink. `None` leaves the choice to the kernel.
    pub sink: Option<String>,
    /// The size of the buffer, in bytes. `None` is [`Self::DEFAULT_BUFFER_SIZE`], or less if that much memory cannot be
    /// locked.
    pub buffer_size: Option<u64>,
    /// How threads run. `None` is parallel where that is sound, and otherwise allows only one thread.
    pub mode: Option<Mode>,
    /// The CPUs to keep the process to.
    pub cpus: Option<Cpus>,
    /// Whether the trace has timestamps. `None` has them once there are threads to order.
    pub timestamps: Option<bool>,
    /// Whose execution is traced.
    pub scope: Scope,
    /// Whether to trace the kernel as well as user code.
    pub kernel: bool,
    /// Whether the trace has cycle counts.
    pub cycles: bool,
    /// Whether the tracer leaves out the return addresses that its return stack predicts.
    pub return_stack: bool,
    /// The functions and libraries to trace, or none for all code.
    pub filter: Vec<String>,
    /// Whether to record the path alone, with no snapshots and no log of system calls.
    pub values_off: bool,
}

/// Whose execution is traced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    /// The threads of the process, wherever they run.
    #[default]
    Thread,
    /// Whatever the CPUs run.
    Cpu,
}

/// How threads run while they are traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// They run on any of the CPUs that are traced, at the same time.
    Parallel,
    /// They take turns on one CPU.
    Exact,
}

impl TraceOptions {
    /// The size of the buffer, in bytes, if the user names none.
    pub const DEFAULT_BUFFER_SIZE: u64 = 4 << 20;
}

/// What a recording was given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceSetup {
    /// What produces the trace, in words for `info record`.
    pub source: String,
    /// The name of the sink.
    pub sink: String,
    /// The size of the buffer, in bytes.
    pub buffer_size: u64,
    /// How to keep more history than a wrap has left, as a sentence.
    pub wrap_advice: String,
    /// How threads are traced and what that costs, in words for `info record`.
    pub mode: Option<String>,
    /// What the other options do to the trace, in lines for `info record`.
    pub notes: Vec<String>,
    /// The threads that are traced, or `None` for all of them.
    pub threads: Option<Vec<ThreadId>>,
    /// Whether the kernel's work is logged, and the process pauses by itself for snapshots.
    pub has_epochs: bool,
    /// What past values cost the process, or why there are few, in a line for the start of a recording.
    pub cost: Option<String>,
    /// The size of a board's memory, in bytes. The history and its snapshots must leave room there for the process.
    pub board_memory: Option<u64>,
}

impl TraceSetup {
    /// Whether the recording covers `thread`.
    pub fn traces(&self, thread: ThreadId) -> bool {
        self.threads.as_ref().is_none_or(|all| all.contains(&thread))
    }
}
