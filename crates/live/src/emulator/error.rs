//! Why a request to an emulated process failed.

use etmdb_core::ThreadId;

/// Why a request to an emulated process failed.
#[derive(Debug, thiserror::Error)]
pub enum EmulatorError {
    /// The program has ended, has called exec, or has been detached.
    #[error("the program is no longer running")]
    NotRunning,
    /// The stub does not know this thread.
    #[error("there is no thread {0}")]
    NoSuchThread(ThreadId),
    /// The last stop was not a signal of the thread that was asked about.
    #[error("the thread is not stopped at a signal")]
    NotAtSignal,
    /// This thread is in a system call of its own, whose return would undo a write to its registers.
    #[error(
        "thread {0} is in a system call, where the emulator cannot change its registers; use \"stepi\" to bring it out"
    )]
    InSystemCall(ThreadId),
    /// The stub's target description lacks the register.
    #[error("QEMU has no such register")]
    NoSuchRegister,
    /// The stub accepted a write to a system register, and ignored it.
    #[error("QEMU cannot change this register")]
    ReadOnlyRegister,
    /// The stub's general registers are too few for the program's architecture.
    #[error("this QEMU does not emulate the program's architecture")]
    WrongArchitecture,
    /// The plugin has not found the parts of QEMU that watchpoints need.
    #[error("the emulator cannot set watchpoints in this version of QEMU")]
    CannotWatch,
    /// The stub sent this in place of the reply that was due.
    #[error("QEMU's GDB stub answered {0:?}")]
    UnexpectedReply(String),
    /// The ring of events held something that the plugin never writes.
    #[error("it has overwritten the emulator's own memory")]
    CorruptRing,
    /// The model has no sink of the name that was asked for.
    #[error("there is no sink \"{name}\"; the sinks are {} and {}", sinks[0], sinks[1])]
    NoSuchSink {
        /// The name that was asked for.
        name: String,
        /// The names that the model has.
        sinks: [&'static str; 2],
    },
    /// A recording option needs real hardware.
    #[error("{option} needs a board: the emulator {reason}. Record without it")]
    NeedsBoard {
        /// The option, as the user writes it.
        option: &'static str,
        /// What the emulator lacks, as the rest of a sentence about it.
        reason: &'static str,
    },
}
