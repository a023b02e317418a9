//! What the debugger needs from a live process, wherever it runs.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use etmdb_capture::{Entry, SyscallLog, UnstableMemory};
use etmdb_core::{
    Action, Address, Architecture, Breakpoint, LibraryList, OpenFile, Register, Registers, Signal, Stop, Thread,
    ThreadId,
};
use etmdb_image::{AddressSpace, Area};

use super::Cpus;
use crate::{Error, Result};

/// What the user asks of a recording.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TraceOptions {
    /// `None` leaves the choice to the kernel.
    pub sink: Option<String>,
    /// In bytes. `None` is [`Self::DEFAULT_BUFFER_SIZE`], or less if that much memory cannot be locked.
    pub buffer_size: Option<u64>,
    /// `None` is parallel where that is sound, and otherwise allows only one thread.
    pub mode: Option<Mode>,
    /// The CPUs to keep the process to.
    pub cpus: Option<Cpus>,
    /// `None` has them once there are threads to order.
    pub timestamps: Option<bool>,
    pub scope: Scope,
    /// Whether to trace the kernel as well as user code.
    pub kernel: bool,
    pub cycles: bool,
    pub return_stack: bool,
    /// The functions and libraries to trace, or none for all code.
    pub filter: Vec<String>,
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
    Parallel,
    /// They take turns on one CPU.
    Exact,
}

impl TraceOptions {
    pub const DEFAULT_BUFFER_SIZE: u64 = 4 << 20;
}

/// What a recording was given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceSetup {
    /// What produces the trace, in words for `info record`.
    pub source: String,
    pub sink: String,
    pub buffer_size: u64,
    /// How to keep more history than a wrap has left, as a sentence.
    pub wrap_advice: String,
    /// How threads are traced and what that costs, in words for `info record`.
    pub mode: Option<String>,
    /// What the other options do to the trace, in lines for `info record`.
    pub notes: Vec<String>,
    /// The threads that are traced, or `None` for all of them.
    pub threads: Option<Vec<ThreadId>>,
}

impl TraceSetup {
    pub fn traces(&self, thread: ThreadId) -> bool {
        self.threads.as_ref().is_none_or(|all| all.contains(&thread))
    }
}

/// The latest threads to have exited, each with its last name.
#[derive(Default)]
pub struct Departed(Vec<Thread>);

impl Departed {
    /// A server may start and end threads for months.
    const MOST: usize = 1 << 16;

    pub fn push(&mut self, thread: Thread) {
        if self.0.len() == Self::MOST {
            self.0.drain(..Self::MOST / 2);
        }
        self.0.push(thread);
    }

    pub fn threads(&self) -> &[Thread] {
        &self.0
    }
}

/// A process under all-stop control. Except for `wait` and `interrupt`, methods are called while it is stopped.
///
/// Dropping it lets an attached process go on unharmed, and kills one that we started.
pub trait Process {
    fn id(&self) -> u32;

    fn architecture(&self) -> Architecture;

    /// Whether it was running before we came.
    fn is_attached(&self) -> bool;

    /// The main thread first.
    fn threads(&mut self) -> Vec<Thread>;

    /// Threads that exited while they were traced, with the names that they had then.
    fn departed_threads(&self) -> &[Thread];

    fn registers(&mut self, thread: ThreadId) -> Result<Registers>;

    fn write_register(&mut self, thread: ThreadId, register: Register, value: u128) -> Result<()>;

    /// Fills the start of `buffer`, with the program's own bytes where there are breakpoints. Returns how many.
    fn read_memory(&mut self, address: Address, buffer: &mut [u8]) -> usize;

    /// Its memory, in address order, with what a core needs of each part.
    fn areas(&mut self) -> Vec<Area>;

    fn write_memory(&mut self, address: Address, bytes: &[u8]) -> Result<()>;

    fn insert_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()>;

    fn remove_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()>;

    fn resume(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) -> Result<()>;

    /// Returns `None` if it is still running after `timeout`.
    fn wait(&mut self, timeout: Duration) -> Result<Option<Stop>>;

    fn interrupt(&mut self) -> Result<()>;

    /// Names the signals to deliver without a stop.
    fn pass_signals(&mut self, signals: &[Signal]);

    /// Whether to stop at a fork or a vfork, and hold the child. An exec is a stop in any case, where it can be seen.
    fn report_events(&mut self, _wanted: bool) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// Becomes the child that is held, with no breakpoints and no tracing, and lets the parent go.
    fn follow_child(&mut self, _child: u32) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// Lets go of a child that is held or of a vfork's parent, or kills it.
    fn release_relative(&mut self, _process: u32, _kills: bool) -> Result<()> {
        Err(Error::Unsupported)
    }

    fn signal_info(&mut self, thread: ThreadId) -> Result<Vec<u8>>;

    fn thread_local_address(&mut self, thread: ThreadId, link_map: Address, offset: u64) -> Result<Address>;

    fn executable(&mut self) -> Option<PathBuf>;

    fn auxv(&mut self) -> Result<Vec<u8>>;

    /// The dynamic linker's own list.
    fn libraries(&mut self) -> Result<LibraryList>;

    /// Opens a file by the name that the process knows it by.
    fn open_file(&mut self, path: &Path) -> Result<Box<dyn OpenFile>>;

    fn read_link(&mut self, path: &Path) -> Result<PathBuf>;

    /// Its code as it is now. The same space is returned until the code changes.
    fn code(&mut self) -> Arc<AddressSpace>;

    /// The names that [`TraceOptions::sink`] accepts.
    fn sinks(&self) -> Vec<String>;

    /// Starts tracing, or moves it to other options. After a failure, a trace under way goes on.
    fn start_trace(&mut self, options: &TraceOptions) -> Result<TraceSetup>;

    /// Returns the setup of the trace under way, if that can have changed since it started.
    fn trace_setup(&self) -> Option<TraceSetup> {
        None
    }

    fn stop_trace(&mut self);

    /// The trace since the last call, oldest first. To be called at each stop, before any write to memory.
    fn take_trace(&mut self) -> Vec<Entry>;

    /// What its system calls did while it was traced, if that can be known without stopping it.
    fn syscall_log(&self) -> Option<Rc<RefCell<SyscallLog>>> {
        None
    }

    /// Returns the memory that can change unseen, if every system call has been followed.
    fn unstable_memory(&self) -> Option<UnstableMemory> {
        None
    }

    /// Things that the user should be told, a sentence or two each.
    fn take_warnings(&mut self) -> Vec<String>;

    /// Lets it go on, without breakpoints or tracing.
    fn detach(&mut self) -> Result<()>;

    fn kill(&mut self) -> Result<()>;
}
