//! How to get a live process.

use std::ffi::OsString;
use std::path::Path;

use etmdb_live::{BoardStartError, EmulatorStartError, Process};

/// Which process to debug.
pub enum Start<'a> {
    /// A new one, with this program and these arguments.
    Run(&'a [OsString]),
    /// The one with this ID.
    Attach(u32),
}

/// Why there is no process to debug.
#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("no program to run")]
    NoProgram,
    #[error("cannot attach to process {0}: attaching needs an Arm Linux machine")]
    CannotAttachHere(u32),
    #[error(transparent)]
    Board(#[from] BoardStartError),
    #[error(transparent)]
    Emulator(#[from] EmulatorStartError),
    #[error("cannot record: {0}\nTo debug without history, add --no-record.")]
    CannotRecord(Box<dyn std::error::Error + Send + Sync>),
}

type StartProcess = dyn Fn(Start<'_>) -> Result<Box<dyn Process>, LaunchError>;

/// How to get a process, at first and whenever the client asks for another.
pub struct Launcher {
    pub start: Box<StartProcess>,
    /// Tells the server's user why a later start has failed, since a client may not.
    pub report: fn(&str),
    /// Whether to record from the start.
    pub records: bool,
    /// The program and arguments that were run last.
    pub command: Vec<OsString>,
}

impl Launcher {
    /// Returns the command to run next. What the client leaves out is as it was the last time.
    pub fn next_command(&self, program: Option<&Path>, args: &[OsString]) -> Vec<OsString> {
        match program {
            Some(program) => [&[program.into()], args].concat(),
            None if args.is_empty() => self.command.clone(),
            None => self.command.iter().take(1).chain(args).cloned().collect(),
        }
    }
}
