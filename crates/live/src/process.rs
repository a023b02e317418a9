//! What the debugger needs from a live process, wherever it runs.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use etmdb_capture::{DontDumpMarks, Entry, LogState, UnstableMemory};
use etmdb_core::{
    Action, Address, Architecture, Breakpoint, CaughtCalls, LibraryList, OpenFile, Register, Registers, Signal, Stop,
    Thread, ThreadId,
};
use etmdb_image::{AddressSpace, Area};

use crate::states::WriteTracker;
use crate::trace_options::{TraceOptions, TraceSetup};
use crate::{Error, Result};

/// A process under all-stop control. Except for `wait` and `interrupt`, methods are called while it is stopped.
///
/// Dropping it lets an attached process go on unharmed, and kills one that we started.
pub trait Process: ProcessInfo + Control + Tracing {}

impl<T: ProcessInfo + Control + Tracing> Process for T {}

/// Reads the state of a stopped process, and the files that it sees.
pub trait ProcessInfo {
    /// Returns the process ID.
    fn id(&self) -> u32;

    /// Returns the architecture, which gives the layout of the registers.
    fn architecture(&self) -> Architecture;

    /// Whether the process was attached to, and not started by us.
    fn is_attached(&self) -> bool;

    /// Returns the living threads, the main one first.
    fn threads(&mut self) -> Vec<Thread>;

    /// Reads a thread's registers.
    fn registers(&mut self, thread: ThreadId) -> Result<Registers>;

    /// Reads the low 64 bits of one register, which may be quicker. Returns `None` if it cannot be read.
    fn register(&mut self, thread: ThreadId, register: Register) -> Option<u64> {
        self.registers(thread).ok()?.get_u64(register)
    }

    /// Fills the start of `buffer`, with the program's own bytes where there are breakpoints. Returns how many.
    fn read_memory(&mut self, address: Address, buffer: &mut [u8]) -> usize;

    /// Returns its memory, in address order, with what a core needs of each part.
    fn areas(&mut self) -> Vec<Area>;

    /// Does the same, but also with the contents of the parts that it cannot read just now.
    fn areas_of_any_protection(&mut self) -> Vec<Area> {
        self.areas()
    }

    /// Returns the address of each breakpoint that is in its memory, with the program's own bytes.
    fn under_breakpoints(&mut self) -> Vec<(u64, Vec<u8>)> {
        Vec::new()
    }

    /// Returns the addresses that it is known to have marked `MADV_DONTDUMP` at any time. On a board, those are the
    /// marks that [`Self::areas`] or the log has met.
    fn kept_from_cores(&self) -> DontDumpMarks {
        DontDumpMarks::default()
    }

    /// Returns the `siginfo_t` of the signal that has stopped `thread`, as the process would see it.
    fn signal_info(&mut self, thread: ThreadId) -> Result<Vec<u8>>;

    /// Returns the address of the variable at `offset` in the thread-local storage of the module with this `link_map`.
    fn thread_local_address(&mut self, thread: ThreadId, link_map: Address, offset: u64) -> Result<Address>;

    /// Returns a path that leads to the program's file.
    fn executable(&mut self) -> Option<PathBuf>;

    /// Returns the bytes of the auxiliary vector.
    fn auxv(&mut self) -> Result<Vec<u8>>;

    /// Returns the dynamic linker's own list of libraries.
    fn libraries(&mut self) -> Result<LibraryList>;

    /// Opens a file by the name that the process knows it by.
    fn open_file(&mut self, path: &Path) -> Result<Box<dyn OpenFile>>;

    /// Reads a symbolic link, by the name that the process knows it by.
    fn read_link(&mut self, path: &Path) -> Result<PathBuf>;

    /// Returns its code as it is now. The same space is returned until the code changes.
    fn code(&mut self) -> Arc<AddressSpace>;
}

/// Runs, stops and changes a process.
pub trait Control {
    /// Changes one register of a thread.
    fn write_register(&mut self, thread: ThreadId, register: Register, value: u128) -> Result<()>;

    /// Changes memory, even if it is read-only. Breakpoints there stay.
    fn write_memory(&mut self, address: Address, bytes: &[u8]) -> Result<()>;

    /// Inserts a breakpoint or a watchpoint, for every thread.
    fn insert_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()>;

    /// Removes a breakpoint or a watchpoint.
    fn remove_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()>;

    /// Sets the threads in `actions` moving. The rest continue if `others_continue`, and otherwise stay stopped.
    fn resume(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) -> Result<()>;

    /// Waits for the next stop. Returns `None` if it is still running after `timeout`, or sooner if it
    /// [is between epochs](Tracing::is_between_epochs).
    fn wait(&mut self, timeout: Duration) -> Result<Option<Stop>>;

    /// Asks the running process to stop. [`Self::wait`] reports that as a SIGINT.
    fn interrupt(&mut self) -> Result<()>;

    /// Names the signals to deliver without a stop.
    fn pass_signals(&mut self, signals: &[Signal]);

    /// Names the system calls at whose entry and return a 64-bit process is to stop.
    fn catch_calls(&mut self, _calls: &CaughtCalls) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// Sets whether to stop at a fork or a vfork, and hold the child. An exec is a stop in any case, where it can be
    /// seen.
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

    /// Takes the things that the user should be told, a sentence or two each.
    fn take_warnings(&mut self) -> Vec<String>;

    /// Lets it go on, without breakpoints or tracing.
    fn detach(&mut self) -> Result<()>;

    /// Kills the process, and waits for its end.
    fn kill(&mut self) -> Result<()>;
}

/// When an epoch ends: once it has both the instructions and the duration, or else the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EpochLength {
    /// The instructions of all threads together.
    pub instructions: u64,
    /// The time since it began.
    pub duration: Duration,
    /// The size of the trace and the system calls that wait to be taken.
    pub bytes: u64,
}

impl EpochLength {
    /// How many instructions an ordinary epoch has.
    pub const INSTRUCTIONS: u64 = 20_000_000;
}

/// Records the trace of a process.
pub trait Tracing {
    /// Returns the names that [`TraceOptions::sink`] accepts.
    fn sinks(&self) -> Vec<String>;

    /// Starts tracing, or moves it to other options. After a failure, a trace under way goes on.
    fn start_trace(&mut self, options: &TraceOptions) -> Result<TraceSetup>;

    /// Returns the setup of the trace under way, if that can have changed since it started.
    fn trace_setup(&self) -> Option<TraceSetup> {
        None
    }

    /// Stops tracing.
    fn stop_trace(&mut self);

    /// Takes the trace since the last call, oldest first. It must be called at each stop, before any write to memory.
    fn take_trace(&mut self) -> Vec<Entry>;

    /// Whether the trace may instead be left to run on through a stop at which only breakpoints are changed.
    fn traces_through_stops(&self) -> bool {
        false
    }

    /// Completes the registers that a snapshot has of a thread whose call then ended the program.
    fn registers_at_exit(&self, _thread: ThreadId, at_call: Registers) -> Registers {
        at_call
    }

    /// Returns the threads that exited while they were traced, with the names that they had then.
    fn exited_threads(&self) -> &[Thread];

    /// Notes that a snapshot has been taken. If the recording [has epochs](TraceSetup::has_epochs), the process will
    /// pause for the next after about `length`, and just before it ends.
    fn begin_epoch(&mut self, _length: EpochLength) {}

    /// Whether the last wait returned for such a pause. The process can then be read as at a stop, and its trace taken.
    /// It goes on at the next wait, and neither it nor the debugger sees anything of this.
    fn is_between_epochs(&self) -> bool {
        false
    }

    /// Returns an entry for each system call that has returned since the last call, if those are being logged.
    fn take_syscalls(&mut self) -> Vec<Entry> {
        Vec::new()
    }

    /// Returns where the log of system calls and signals stands, if there is one.
    fn log_state(&self) -> Option<LogState> {
        None
    }

    /// Returns the kernel's record of the pages that the process writes. With none, a snapshot reads them all.
    fn write_tracker(&mut self) -> Option<&mut WriteTracker> {
        None
    }

    /// Returns what MRS reads from the system registers that never change, as far as that is known.
    fn system_registers(&mut self) -> std::collections::BTreeMap<u32, u64> {
        Default::default()
    }

    /// Returns the memory that can change unseen, if every system call has been followed.
    fn unstable_memory(&self) -> Option<UnstableMemory> {
        None
    }
}
