//! What the server asks of the thing being debugged.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use etmdb_core::{
    Action, Architecture, Breakpoint, CaughtCalls, LibraryList, OpenFile, Register, Registers, Signal, Stop, Thread,
    ThreadId,
};

use crate::{Conditions, Selection};

/// Why a request failed. None of these ends the connection.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The target has no such feature, so GDB should use its fallback.
    #[error("not supported")]
    Unsupported,
    /// The request failed, for a reason that the user can read.
    #[error("{0}")]
    Failed(String),
    /// The operating system refused.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// The result of a request to a [`Target`].
pub type Result<T> = std::result::Result<T, Error>;

/// The program at the other end of the connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClientKind {
    /// GDB.
    Gdb,
    /// LLDB, which refuses to go backwards while it holds a signal. So a signal that [is a crash](Signal::is_crash) is
    /// only described to it, and the target must deliver that by itself.
    Lldb,
    /// Any other, or one that has yet to show what it is.
    #[default]
    Other,
}

/// A request to move.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resume {
    /// Go forward.
    Forward {
        /// The threads that GDB named.
        actions: Vec<(ThreadId, Action)>,
        /// Whether the other threads continue too.
        others_continue: bool,
    },
    /// Go back one instruction in this thread.
    ReverseStep(ThreadId),
    /// Go back to a breakpoint. The thread is the one that GDB has selected.
    ReverseContinue(ThreadId),
}

impl Resume {
    /// Whether any thread is to step.
    pub fn has_step(&self) -> bool {
        match self {
            Self::Forward { actions, .. } => actions.iter().any(|(_, action)| !matches!(action, Action::Continue(_))),
            Self::ReverseStep(_) => true,
            Self::ReverseContinue(_) => false,
        }
    }
}

/// A process or a recording, in all-stop mode.
pub trait Target {
    /// Returns the register layout. It may change only with the process, or at a stop for an exec.
    fn architecture(&self) -> Architecture;

    /// Returns the process number that GDB shows, which is never zero.
    fn process_id(&self) -> u32;

    /// Returns whether GDB should detach, rather than kill, when it quits.
    fn is_attached(&self) -> bool;

    /// Returns the threads, in the order in which GDB is to number them.
    fn threads(&mut self) -> Vec<Thread>;

    /// Returns what `info threads` is to say of a thread after its name, if anything.
    fn thread_state(&mut self, _thread: ThreadId) -> Option<String> {
        None
    }

    /// Tells the target that the client is listing the threads, as it does whenever it goes back to its prompt.
    fn note_prompt(&mut self) {}

    /// Tells the target that the client has dropped the registers that it had cached, and is reading them again.
    fn note_flush(&mut self) {}

    /// Returns the thread that a client finds selected when it connects.
    fn current_thread(&self) -> ThreadId;

    /// Hands a client that has just connected the signal that this thread is about to take, if there is one.
    fn take_pending_signal(&mut self) -> Option<Signal> {
        None
    }

    /// Tells the target what the client has turned out to be.
    fn note_client_kind(&mut self, _kind: ClientKind) {}

    /// Tells the target that the client is GDB 15 or later, whose unwinders differ from those of earlier versions.
    fn note_gdb_15(&mut self) {}

    /// Returns the registers that are known.
    fn read_registers(&mut self, thread: ThreadId) -> Result<Registers>;

    /// Returns the registers to send with a stop, if GDB must get an error for any other until it has decided whether
    /// to go on. GDB takes an unavailable register for zero when it reads a function's result, which it does then.
    fn guard_registers(&mut self, _stop: Stop) -> Option<Registers> {
        None
    }

    /// Changes one register.
    fn write_register(&mut self, thread: ThreadId, register: Register, value: u128) -> Result<()>;

    /// Fills the start of `buffer` with the bytes that are known, and returns how many there were.
    fn read_memory(&mut self, thread: ThreadId, address: u64, buffer: &mut [u8]) -> usize;

    /// Changes memory, while this thread is selected.
    fn write_memory(&mut self, thread: ThreadId, address: u64, bytes: &[u8]) -> Result<()>;

    /// Adds a breakpoint, or replaces its conditions if it is there already. The target may stop whatever they say.
    fn insert_breakpoint(&mut self, breakpoint: Breakpoint, conditions: Option<Conditions>) -> Result<()>;

    /// Removes a breakpoint.
    fn remove_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()>;

    /// Starts to move. The server then calls [`Target::wait`] until it returns a stop.
    fn resume(&mut self, resume: Resume) -> Result<()>;

    /// Waits for the stop, for about `timeout` at most, so that the server can look for an interrupt.
    fn wait(&mut self, timeout: Duration) -> Result<Option<Stop>>;

    /// Makes a moving target stop soon, with [`Signal::INT`] unless something else stops it first.
    fn interrupt(&mut self) -> Result<()>;

    /// Starts a program in place of a process that is gone, for `run` under `target extended-remote`. With no
    /// `program`, it is the same one again.
    fn run(&mut self, _program: Option<&Path>, _args: &[OsString]) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// Attaches to a process in place of one that is gone, for `attach` under `target extended-remote`.
    fn attach(&mut self, _process: u32) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// Lets the process go. From then on there are no threads.
    fn detach(&mut self) -> Result<()>;

    /// Kills the process. From then on there are no threads.
    fn kill(&mut self) -> Result<()>;

    /// Asks for a stop at each fork, vfork and exec, until the connection ends. There must be none otherwise.
    fn report_events(&mut self) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// Becomes the child that was last reported, with the same breakpoints, and lets the parent go. The parent of a
    /// vfork is held for as long as they share their memory.
    fn follow_child(&mut self, _child: u32) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// Lets go of the child that was last reported, or of the parent of a vfork whose child was followed.
    fn detach_relative(&mut self, _process: u32) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// Kills a process that [`Target::detach_relative`] could let go.
    fn kill_relative(&mut self, _process: u32) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// Names the signals to deliver without a stop. A target may still report them.
    fn pass_signals(&mut self, _signals: &[Signal]) {}

    /// Names the system calls at whose entry and return to stop.
    fn catch_calls(&mut self, _calls: CaughtCalls) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// Returns text for GDB's console. The server asks while the target moves and just before it reports a stop.
    fn take_console_output(&mut self) -> String {
        String::new()
    }

    /// Runs a `monitor` command and returns its output. An error becomes an error in GDB, after its text.
    fn monitor(&mut self, selection: &Selection, command: &str) -> Result<String>;

    /// Tells the target that this thread may have been selected during the `monitor` command that has just ended. If
    /// that was taken to be for another, the target should undo it and fail, which makes the command fail in GDB.
    fn retract_monitor(&mut self, _selected: ThreadId) -> Result<()> {
        Ok(())
    }

    /// Answers the packet `qetmdb.REQUEST`, which a script in the client can send. GDB waits only seconds for that.
    fn query(&mut self, _request: &str) -> Result<String> {
        Err(Error::Unsupported)
    }

    /// Returns the name of the program, to give [`Target::open_file`].
    fn executable(&mut self) -> Option<PathBuf>;

    /// Returns the auxiliary vector, as the kernel lays it out.
    fn auxv(&mut self) -> Result<Vec<u8>>;

    /// Returns the loaded shared libraries.
    fn libraries(&mut self) -> Result<LibraryList>;

    /// Opens a file for GDB to read.
    fn open_file(&mut self, path: &Path) -> Result<Box<dyn OpenFile>>;

    /// Opens a file from which GDB will read symbols. The target may add to it what GDB would miss.
    fn open_symbol_file(&mut self, path: &Path) -> Result<Box<dyn OpenFile>> {
        self.open_file(path)
    }

    /// Returns the target of a symbolic link, for `info proc`.
    fn read_link(&mut self, _path: &Path) -> Result<PathBuf> {
        Err(Error::Unsupported)
    }

    /// Returns the `siginfo_t` of the signal at which the thread is stopped.
    fn signal_info(&mut self, _thread: ThreadId) -> Result<Vec<u8>> {
        Err(Error::Unsupported)
    }

    /// Returns the address of a thread-local variable, given its offset in the module with this `link_map`.
    fn thread_local_address(&mut self, _thread: ThreadId, _link_map: u64, _offset: u64) -> Result<u64> {
        Err(Error::Unsupported)
    }
}
