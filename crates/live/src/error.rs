//! Why a request to a process failed.

use etmdb_core::Address;

use crate::board::{BoardError, TraceError};
use crate::emulator::EmulatorError;
use crate::link_map::LinkMapError;

/// Why a request to a process failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// This kind of process has no such feature.
    #[error("not supported")]
    Unsupported,
    /// The operating system refused.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The memory at this address cannot be written. Any bytes before it have been.
    #[error("cannot write to memory at {0}")]
    UnwritableMemory(Address),
    /// The dynamic linker's data did not give an answer.
    #[error(transparent)]
    LinkMap(#[from] LinkMapError),
    /// A process on a board could not be controlled as asked.
    #[error(transparent)]
    Board(#[from] BoardError),
    /// The trace hardware of a board could not be set up as asked.
    #[error(transparent)]
    Trace(#[from] TraceError),
    /// An emulated process could not be controlled or traced as asked.
    #[error(transparent)]
    Emulator(#[from] EmulatorError),
}

/// The result of a request to a process.
pub type Result<T, E = Error> = std::result::Result<T, E>;
