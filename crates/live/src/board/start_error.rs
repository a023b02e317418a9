//! Why a process could not be started on a board, or attached to.

use std::ffi::{NulError, OsString};
use std::io;
use std::num::ParseIntError;

use etmdb_core::{Signal, ThreadId};
use nix::errno::Errno;

use crate::error::Error;

/// Why a process could not be started on a board, or attached to.
#[derive(Debug, thiserror::Error)]
pub enum BoardStartError {
    /// This program could not be started.
    #[error("cannot run {program}: {1}", program = .0.display())]
    CannotRun(OsString, Obstacle),
    /// The process with this ID could not be seized.
    #[error("cannot attach to process {0}: {1}")]
    CannotAttach(u32, Obstacle),
    /// This process ended before its first stop.
    #[error("process {0} has exited")]
    Exited(ThreadId),
    /// The program's name or an argument holds a zero byte.
    #[error(transparent)]
    NulInArgument(#[from] NulError),
    /// A first request to the process failed.
    #[error(transparent)]
    Request(#[from] Error),
    /// A file, pipe or socket could not be used.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A system call such as `fork` or `ptrace` failed.
    #[error(transparent)]
    SystemCall(#[from] Errno),
}

/// What stands in the way of running a program under ptrace, or of attaching to a process.
#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    /// No directory in `PATH` has a program of this name.
    #[error("it is not in PATH. For a program in this directory, write ./{}", .0.display())]
    NotInPath(OsString),
    /// The program's file cannot be reached or executed.
    #[error("{}", .0.desc())]
    BadFile(Errno),
    /// The program is 64-bit, and this build is 32-bit.
    #[error("it is an AArch64 program, and this etmdb is built for 32-bit Arm. Use the AArch64 build")]
    NeedsAArch64Build,
    /// The program is an ELF file, but not for little-endian Arm.
    #[error("it is not an AArch64 program, nor a 32-bit Arm one")]
    NotArm,
    /// The exec failed with `ENOENT`, although the program's own file is there.
    #[error("its dynamic linker or interpreter is missing")]
    NoInterpreter,
    /// The exec failed with `ENOEXEC`.
    #[error("it is not a program that this machine can run")]
    UnknownFormat,
    /// This signal killed the child before its exec.
    #[error("it was killed by signal {}", .0.0)]
    Killed(Signal),
    /// The process does not exist.
    #[error("there is no such process")]
    NoSuchProcess,
    /// The debugger with this ID holds the process.
    #[error("process {0} is already tracing it. Detach that debugger first")]
    AlreadyTraced(ThreadId),
    /// The main thread is a zombie, which ptrace cannot seize.
    #[error("its main thread has exited")]
    MainThreadExited,
    /// The process is this one, or has no user memory.
    #[error("it is etmdb itself or a kernel thread")]
    SelfOrKernelThread,
    /// The process has another owner.
    #[error("it belongs to another user. Run etmdb as that user or as root")]
    OtherUser,
    /// Yama allows ptrace to nobody.
    #[error("Yama forbids ptrace until the next boot (kernel.yama.ptrace_scope is 3)")]
    YamaForbidsAll,
    /// Yama, with this `ptrace_scope`, allows it only to a privileged user.
    #[error(
        "Yama forbids it (kernel.yama.ptrace_scope is {0}). Run etmdb as root, or allow it with \
         `sysctl kernel.yama.ptrace_scope=0`"
    )]
    YamaRestricts(u8),
    /// The kernel refused ptrace, and nothing shows why.
    #[error("ptrace was refused ({}). Run etmdb as root, or with CAP_SYS_PTRACE in a container", .0.desc())]
    PtraceRefused(Errno),
    /// An entry of `/proc/PID/task` is not a number.
    #[error(transparent)]
    BadThreadId(#[from] ParseIntError),
    /// The process's files in `/proc` cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
}
